// Package machinetest runs one range's state machine on real storage, without
// Raft, for tests.
package machinetest

import (
	"context"
	"log/slog"
	"sync"
	"testing"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Range is a cluster's first range. It is safe for concurrent use.
type Range struct {
	t       testing.TB
	dir     string
	store   *storage.Engine
	replica *storage.Replica

	mu    sync.Mutex
	state *statemachine.State
}

// New returns the range of a new cluster.
func New(t testing.TB) *Range {
	return Load(t, func(*storage.Loader) []byte { return statemachine.Genesis() })
}

// Load returns a range with the records that fill adds, and the header that it returns.
func Load(t testing.TB, fill func(*storage.Loader) []byte) *Range {
	r := &Range{t: t, dir: t.TempDir()}
	loader, err := storage.NewLoader(r.dir)
	r.check(err)
	r.check(loader.Finish(nil, 1, &wire.RangeState{
		Desc: wire.FirstDescriptor(loader.StoreID()), AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm, Machine: fill(loader),
	}))
	r.open(0)
	t.Cleanup(func() { r.check(r.store.Close()) })
	return r
}

func (r *Range) open(cacheBytes int64) {
	store, err := storage.Open(r.dir, storage.Options{Log: slog.New(slog.DiscardHandler), CacheBytes: cacheBytes})
	r.check(err)
	r.store, r.replica = store, store.Replica(wire.FirstRange)
	r.Reopen()
}

// Restart closes the store, and opens it with a cache of the given size. No other call may be under way.
func (r *Range) Restart(cacheBytes int64) {
	r.check(r.store.Close())
	r.open(cacheBytes)
}

// Store returns the range's store.
func (r *Range) Store() *storage.Engine { return r.store }

// State returns the newest state.
func (r *Range) State() *statemachine.State {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state
}

// Reopen rebuilds the state from storage, as after a restart or a snapshot.
func (r *Range) Reopen() {
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	r.state, err = statemachine.Open(context.Background(), r.replica.View())
	r.check(err)
}

// Apply applies one entry of the given term.
func (r *Range) Apply(term uint64, e *wire.Entry, wantResults bool) *wire.Results {
	r.mu.Lock()
	defer r.mu.Unlock()
	batch := r.replica.Begin()
	applier := r.state.Begin(batch, nil)
	batch.Advance(batch.State().AppliedIndex+1, term)
	results, err := applier.Apply(context.Background(), term, e, wantResults)
	r.check(err)
	applier.Close()
	view, err := batch.Commit(context.Background())
	r.check(err)
	r.state = applier.State(view)
	return results
}

// Do applies one command in the first term.
func (r *Range) Do(c *wire.Command) *wire.Result {
	return r.Apply(wire.InitialTerm, &wire.Entry{Commands: []*wire.Command{c}}, true).Results[0]
}

func (r *Range) check(err error) {
	if err != nil {
		r.t.Helper()
		r.t.Fatal(err)
	}
}
