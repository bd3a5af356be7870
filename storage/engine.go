package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Options configure an Engine. All are optional.
type Options struct {
	Log  *slog.Logger
	Disk Disk
	// JournalBytes is how much is written to one journal file between checkpoints.
	JournalBytes int64
	// CacheBytes is the memory for cached index pages. Changed pages take up to half as much again, until a checkpoint stores them.
	CacheBytes int64
	// UnflushedBytes is the memory for applied records that wait to be stored.
	UnflushedBytes int64
}

// limits are constants that tests shrink.
type limits struct {
	flushDelay     time.Duration // how long an applied change may wait
	flushBytes     int           // how many bytes of changes start a flush at once
	unflushedBytes int           // beyond this, applying waits
	dirtyIndex     int64         // how much memory changed index pages may take before a checkpoint
	grace          time.Duration // how long a removed record stays readable without a pin
	journalFile    int64         // how much is written to one file before the other takes over
}

// ioMutex is a mutex that may be held across I/O. A goroutine that waits for a sync.Mutex would
// stop the fake clock of testing/synctest; one that waits on a channel does not.
type ioMutex chan struct{}

func (g ioMutex) Lock()   { g <- struct{}{} }
func (g ioMutex) Unlock() { <-g }

// Engine is an open data directory. It is safe for concurrent use.
//
// Locks are taken in this order: lifecycleMu, collector.mu, flusher.mu, mu, pending.mu or raft.mu, a log's mu.
type Engine struct {
	log    *slog.Logger
	disk   Disk
	repair ReadRepair // may be nil
	limits limits

	dir       directory
	file      *file
	raft      *raftState
	journal   *journal
	flusher   *flusher
	salvager  salvager
	pages     indexPages
	cache     *mst.Cache
	collector collector
	chunks    *ChunkStore
	recovered uint64

	journalFiles [2]fs.FileInfo // as they were opened

	alive           context.Context // ends, with the reason, when the store fails or closes
	stop            context.CancelCauseFunc
	failed          chan error
	running         sync.WaitGroup
	closing         sync.Once
	defragmentation sharedTask

	identityMu ioMutex
	identity   atomic.Pointer[wire.Identity]

	lifecycleMu ioMutex // held through each step of a replica's life cycle, with its syncs

	mu            sync.RWMutex // never held across I/O
	replicas      map[wire.RangeID]*Replica
	stages        map[*Stage]struct{}
	pins          map[*pin]struct{}
	detached      map[uint64]*detachedTree
	nextTree      uint64
	backlog       backlog
	dirtiedBefore int64  // the cache's count of Dirtied at the last durable index checkpoint
	unflushed     int    // bytes enqueued and not yet durable
	serial        uint64 // counts additions to the backlog
	awaited       uint64 // the highest serial number that Flush has asked for
	settled       uint64 // the highest serial number that would survive the loss of the newest commit; the flusher writes it

	allowance atomic.Int64 // see Allowance

	scrubDue scrubDue

	pending   pending // added to under mu, so that it agrees with serial
	committed wait.Signal
}

// Open opens the store in dir, or makes one if there has never been any, and recovers it from whatever crash ended its last run. See
// ErrLocked, ErrNewerFormat and ErrUnreadable.
func Open(dir string, opts Options) (*Engine, error) {
	unflushed := int(cmp.Or(opts.UnflushedBytes, 64<<20))
	return open(dir, opts, limits{
		flushDelay: 200 * time.Millisecond, flushBytes: min(unflushed/4, 8<<20), unflushedBytes: unflushed,
		grace: 3 * time.Second, journalFile: cmp.Or(opts.JournalBytes, 32<<20),
	})
}

func open(dir string, opts Options, limits limits) (*Engine, error) {
	d, err := lockDirectory(dir)
	if err != nil {
		return nil, err
	}
	e := &Engine{
		log: cmp.Or(opts.Log, slog.New(slog.DiscardHandler)), disk: cmp.Or[Disk](opts.Disk, RealDisk{}),
		limits: limits, dir: d, failed: make(chan error, 1),
		identityMu: make(ioMutex, 1), lifecycleMu: make(ioMutex, 1),
		replicas: map[wire.RangeID]*Replica{}, stages: map[*Stage]struct{}{}, pins: map[*pin]struct{}{},
		detached: map[uint64]*detachedTree{},
	}
	e.alive, e.stop = context.WithCancelCause(context.Background())
	e.journal = &journal{engine: e, wake: wait.NewBell()}
	e.flusher = &flusher{engine: e, wake: wait.NewBell(), urgent: wait.NewBell(), mu: make(ioMutex, 1)}
	e.flusher.taken = newTakenState()
	e.scrubDue.bell = wait.NewBell()
	e.salvager.engine, e.pages.engine = e, e
	e.collector = collector{engine: e, wake: wait.NewBell(), mu: make(ioMutex, 1)}
	cacheBytes := cmp.Or(opts.CacheBytes, 256<<20)
	e.cache, e.limits.dirtyIndex = mst.NewCache(&e.pages, cacheBytes), min(cacheBytes/4, 128<<20)
	e.chunks = newChunkStore(e)
	e.allowance.Store(unlimited)
	if err := e.init(); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", dir, err), e.release())
	}
	for i, name := range journalNames {
		if e.journalFiles[i], err = os.Stat(d.path(name)); err != nil {
			return nil, errors.Join(err, e.release())
		}
	}
	return e, nil
}

// Close stores what is in memory, unless the store has failed, and releases the directory. Later calls do nothing.
func (e *Engine) Close() (err error) {
	e.closing.Do(func() {
		e.defragmentation.stop()
		// On a full disk the journal may wait for ever. Giving up is safe: its queued writes were never acknowledged.
		ctx, cancel := context.WithTimeout(context.Background(), 2*fullRetry)
		defer cancel()
		_ = e.journal.doWithin(ctx)
		if e.err() == nil {
			err = e.flusher.finish()
		}
		err = errors.Join(err, e.release())
	})
	return err
}

func (e *Engine) release() (err error) {
	e.stop(ErrClosed)
	e.pages.repair.stop()
	e.running.Wait()
	if e.file != nil {
		err = e.file.close()
	}
	return errors.Join(err, e.journal.close(), e.dir.unlock())
}

// fail stops all writing for good.
func (e *Engine) fail(err error) {
	if errors.Is(err, errBadPage) {
		err = fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	e.stop(err)
	if cause := e.err(); !errors.Is(cause, ErrClosed) {
		select {
		case e.failed <- cause:
		default:
		}
	}
}

func (e *Engine) err() error { return context.Cause(e.alive) }

// Failed delivers the error that stopped the store: a failed sync, which is
// never retried, or ErrUnreadable. Nothing is acknowledged after it.
func (e *Engine) Failed() <-chan error { return e.failed }

// Identity returns the store's IDs and its list of peers. The caller must not change it.
func (e *Engine) Identity() *wire.Identity { return e.identity.Load() }

// UpdateIdentity lets change edit a copy of the identity, and makes that durable.
func (e *Engine) UpdateIdentity(change func(*wire.Identity)) error { return e.updateIdentity(change) }

// updateIdentity is UpdateIdentity that also writes ops, atomically with the identity.
func (e *Engine) updateIdentity(change func(*wire.Identity), ops ...*wire.JournalOp) error {
	e.identityMu.Lock()
	defer e.identityMu.Unlock()
	identity := proto.CloneOf(e.Identity())
	change(identity)
	if _, err := proto.Marshal(identity); err != nil {
		return fmt.Errorf("encode the identity: %w", err)
	}
	if err := e.journal.do(append(ops, &wire.JournalOp{Kind: wire.JournalOp_IDENTITY, Identity: identity})...); err != nil {
		return err
	}
	e.identity.Store(identity)
	return nil
}

// Sequence returns the number of the last durable write to the journal.
func (e *Engine) Sequence() uint64 { return e.journal.durable.Load() }

// RecoveredSequence returns the Sequence that Open found, before it wrote anything.
func (e *Engine) RecoveredSequence() uint64 { return e.recovered }

// Stalled returns how long the journal's current write has taken, or 0 if there is none.
func (e *Engine) Stalled() time.Duration {
	if since := e.journal.busySince.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

// Replicas returns the replicas that are not deleted, by range ID.
func (e *Engine) Replicas() []*Replica {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return slices.SortedFunc(maps.Values(e.replicas), func(a, b *Replica) int { return cmp.Compare(a.rangeID, b.rangeID) })
}

// Replica returns the store's replica of a range, or nil.
func (e *Engine) Replica(id wire.RangeID) *Replica {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.replicas[id]
}
