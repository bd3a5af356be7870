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
	"github.com/flotilla-kv/flotilla/wire"
)

// Options configure a store. Any of them may be left out.
type Options struct {
	Log  *slog.Logger
	Disk Disk
	// JournalBytes is how much is written to one journal file between checkpoints.
	JournalBytes int64
}

// limits are constants that tests shrink.
type limits struct {
	flushDelay     time.Duration // how long an applied change may wait
	flushBytes     int           // or how much may
	unflushedBytes int           // beyond this, applying waits
	grace          time.Duration // how long a removed record stays readable without a pin
	journalFile    int64         // how much is written to one file before the other takes over
}

// gate is a mutex for waits that span I/O. Unlike one on a sync.Mutex, such a
// wait can be called off, and lets a simulated clock go on.
type gate chan struct{}

func (g gate) Lock()   { g <- struct{}{} }
func (g gate) Unlock() { <-g }

// Engine is an open data directory. It is safe for concurrent use.
//
// Locks are taken in this order: shape, flusher.mu, mu, pending.mu or raft.mu, a log's mu.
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
	recovered uint64

	journalFiles [2]fs.FileInfo // as they were opened

	alive           context.Context // ends, with the reason, when the store fails or closes
	stop            context.CancelCauseFunc
	failed          chan error
	running         sync.WaitGroup
	closing         sync.Once
	defragmentation sharedTask

	identityMu gate
	identity   atomic.Pointer[wire.Identity]

	shape gate // held through each step of a replica's life cycle, with its syncs

	mu        sync.RWMutex // never held across I/O
	replicas  map[wire.RangeID]*Replica
	stages    map[*Stage]struct{}
	pins      map[*pin]struct{}
	backlog   backlog
	unflushed int    // bytes enqueued and not yet durable
	serial    uint64 // counts additions to the backlog
	awaited   uint64 // the highest serial number that Flush has asked for
	settled   uint64 // the highest that is durable one commit ago; only the flusher writes it

	allowance atomic.Int64 // see Allowance

	pending   pending // added to under mu, so that it agrees with serial
	committed wait.Signal
}

// Open opens the store in dir, or makes one if there has never been any, and
// recovers it from whatever crash ended its last run.
// See ErrLocked, ErrNewerFormat and ErrUnreadable.
func Open(dir string, opts Options) (*Engine, error) {
	return open(dir, opts, limits{
		flushDelay: 200 * time.Millisecond, flushBytes: 8 << 20, unflushedBytes: 64 << 20,
		grace: 3 * time.Second, journalFile: cmp.Or(opts.JournalBytes, 32<<20),
	})
}

func open(dir string, opts Options, limits limits) (*Engine, error) {
	d, err := lockDirectory(dir)
	if err != nil {
		return nil, err
	}
	s := &Engine{
		log: cmp.Or(opts.Log, slog.New(slog.DiscardHandler)), disk: cmp.Or[Disk](opts.Disk, RealDisk{}),
		limits: limits, dir: d, failed: make(chan error, 1),
		identityMu: make(gate, 1), shape: make(gate, 1),
		replicas: map[wire.RangeID]*Replica{}, stages: map[*Stage]struct{}{}, pins: map[*pin]struct{}{},
	}
	s.alive, s.stop = context.WithCancelCause(context.Background())
	s.journal = &journal{store: s, wake: wait.NewBell()}
	s.flusher = &flusher{store: s, wake: wait.NewBell(), urgent: wait.NewBell(), mu: make(gate, 1)}
	s.flusher.resetTaken()
	s.salvager.store = s
	s.allowance.Store(unlimited)
	if err := s.init(); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", dir, err), s.release())
	}
	for i, name := range journalNames {
		if s.journalFiles[i], err = os.Stat(d.path(name)); err != nil {
			return nil, errors.Join(err, s.release())
		}
	}
	s.running.Go(s.flusher.run)
	return s, nil
}

// Close stores what is in memory, unless the store has failed, and releases the
// directory. Calls after the first do nothing.
func (s *Engine) Close() (err error) {
	s.closing.Do(func() {
		s.defragmentation.stop()
		// On a full disk the journal may wait for ever, and what it holds back was never acknowledged.
		patience, cancel := context.WithTimeout(context.Background(), 2*fullRetry)
		defer cancel()
		_ = s.journal.doWithin(patience)
		if s.err() == nil {
			err = s.flusher.finish()
		}
		err = errors.Join(err, s.release())
	})
	return err
}

func (s *Engine) release() (err error) {
	s.stop(ErrClosed)
	s.running.Wait()
	if s.file != nil {
		err = s.file.close()
	}
	return errors.Join(err, s.journal.close(), s.dir.unlock())
}

// fail stops all writing for good.
func (s *Engine) fail(err error) {
	if errors.Is(err, errBadPage) {
		err = fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	s.stop(err)
	if cause := s.err(); !errors.Is(cause, ErrClosed) {
		select {
		case s.failed <- cause:
		default:
		}
	}
}

func (s *Engine) err() error { return context.Cause(s.alive) }

// Failed delivers the error that stopped the store: a failed sync, which is
// never retried, or ErrUnreadable. Nothing is acknowledged after it.
func (s *Engine) Failed() <-chan error { return s.failed }

// Identity returns what the store knows of itself. The caller must not change it.
func (s *Engine) Identity() *wire.Identity { return s.identity.Load() }

// UpdateIdentity lets change edit a copy of the identity, and makes that durable.
func (s *Engine) UpdateIdentity(change func(*wire.Identity)) error { return s.updateIdentity(change) }

// updateIdentity writes ops in the same atomic step.
func (s *Engine) updateIdentity(change func(*wire.Identity), ops ...*wire.JournalOp) error {
	s.identityMu.Lock()
	defer s.identityMu.Unlock()
	identity := proto.CloneOf(s.Identity())
	change(identity)
	if _, err := proto.Marshal(identity); err != nil {
		return fmt.Errorf("encode the identity: %w", err)
	}
	if err := s.journal.do(append(ops, &wire.JournalOp{Kind: wire.JournalOp_IDENTITY, Identity: identity})...); err != nil {
		return err
	}
	s.identity.Store(identity)
	return nil
}

// Sequence returns the number of the last durable write to the journal.
func (s *Engine) Sequence() uint64 { return s.journal.durable.Load() }

// RecoveredSequence returns the Sequence that Open found, before it wrote anything.
func (s *Engine) RecoveredSequence() uint64 { return s.recovered }

// Stalled returns how long the journal's current write has taken, or 0 if there is none.
func (s *Engine) Stalled() time.Duration {
	if since := s.journal.busySince.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

// Replicas returns the replicas that are not deleted, by range ID.
func (s *Engine) Replicas() []*Replica {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.SortedFunc(maps.Values(s.replicas), func(a, b *Replica) int { return cmp.Compare(a.rangeID, b.rangeID) })
}

// Replica returns the store's replica of a range, or nil.
func (s *Engine) Replica(id wire.RangeID) *Replica {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.replicas[id]
}
