package storage

import (
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// scrubDue tracks whether the store has met damage that no scrub has followed. A salvage, a rebuilt
// index and a lifted quarantine all leave a store that serves, but may list records that it cannot read (H1).
type scrubDue struct {
	// met counts the times that damage was met. covered is what met was when the last complete scrub began.
	met, covered atomic.Uint64
	bell         wait.Bell
	// atStart, under Engine.mu, is stored with the range states, and makes a scrub due at the next start.
	atStart bool
}

func (d *scrubDue) note() {
	d.met.Add(1)
	d.bell.Ring()
}

// ScrubDue reports whether the store has met damage since the last complete scrub began.
func (e *Engine) ScrubDue() bool { return e.scrubDue.covered.Load() != e.scrubDue.met.Load() }

// DamageMet wakes its one receiver when a scrub becomes due.
func (e *Engine) DamageMet() <-chan struct{} { return e.scrubDue.bell }

// BeginScrub returns the function to call once Scrub has succeeded and its suspects have been reread. That is told whether any
// record is unreadable. A restart forgets which, so a scrub is then due again. Only one scrub at a time may use this.
func (e *Engine) BeginScrub() (completed func(unreadable bool)) {
	select {
	case <-e.scrubDue.bell: // This scrub covers that damage.
	default:
	}
	met := e.scrubDue.met.Load()
	if e.ScrubDue() {
		e.storeScrubDue(true)
	}
	return func(unreadable bool) {
		e.scrubDue.covered.Store(met)
		e.storeScrubDue(unreadable)
	}
}

// storeScrubDue sets scrubDue.atStart, but never clears it while a scrub is due.
func (e *Engine) storeScrubDue(due bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if due = due || e.ScrubDue(); due == e.scrubDue.atStart {
		return
	}
	e.scrubDue.atStart = due
	for _, r := range e.replicas {
		if r.latest != nil {
			e.enqueue(nil, r)
		}
	}
}
