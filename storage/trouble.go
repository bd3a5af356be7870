package storage

import "time"

const (
	// hungAfter is how long a write may take before the disk counts as hung. A
	// large commit gets more, since a disk that writes slowestDisk bytes a second is merely busy.
	hungAfter   = 2 * time.Second
	slowestDisk = 16 << 20
)

// TroubleKind is what keeps a store from writing.
type TroubleKind int

// The kinds of trouble. Each ends by itself when its cause does.
const (
	NoTrouble TroubleKind = iota
	DiskFull
	DiskHung
	// Salvaging includes waiting for free disk to salvage.
	Salvaging
)

// Trouble is why a store cannot write now (K2). The zero value means that it can.
type Trouble struct {
	Kind TroubleKind
	// Reason is for operators.
	Reason string
}

// Trouble says what keeps the store from writing. It does no I/O.
func (e *Engine) Trouble() Trouble {
	if trouble := e.flusher.trouble.Load(); trouble != nil {
		return *trouble
	}
	if e.Stalled() > hungAfter || e.flusher.overdue() && e.flushAwaited() {
		return Trouble{DiskHung, "the disk does not answer"}
	}
	return Trouble{}
}

// flushAwaited reports whether an apply, or anything else, has to wait for the flusher.
func (e *Engine) flushAwaited() bool {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.unflushed >= e.limits.unflushedBytes || !e.indexHasRoom() || e.awaited > e.settled
}

func (f *flusher) overdue() bool {
	due := f.commitDue.Load()
	return due != nil && time.Now().After(*due)
}

// commitTimeout returns how long a commit of so many bytes may take.
func commitTimeout(bytes int) time.Duration {
	return hungAfter + time.Duration(bytes)*time.Second/slowestDisk
}

func sizeOf(b batch) (bytes int) {
	_, writes := b.sorted()
	for _, w := range writes {
		bytes += len(w.key) + len(w.value)
	}
	return bytes
}
