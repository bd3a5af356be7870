package raftstore

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Peers is how a store reaches the others.
type Peers interface {
	// Send queues messages for a store. It never blocks, and may drop them.
	Send(to wire.StoreID, messages []*wire.RaftMessage)
	// Up reports whether the store has been heard from lately.
	Up(wire.StoreID) bool
	// Room returns whether a store says that it is full, and how many bytes of writes may be on their way to it.
	Room(wire.StoreID) (full bool, window int64)
	Fence(ctx context.Context, to wire.StoreID, req *wire.FenceRequest) (*wire.FenceResponse, error)
}

// Puller fetches another replica's state for a follower that is behind the log.
type Puller interface {
	// Pull returns a sealed stage that makes target equal to the replica on from.
	// It refuses a source whose term is older than the target's (F6).
	Pull(ctx context.Context, target *storage.Replica, from wire.StoreID) (*storage.Stage, error)
}

// Store is the set of replicas on this node.
type Store struct {
	id     wire.StoreID
	disk   *storage.Engine
	peers  Peers
	puller Puller
	log    *slog.Logger
	// readNonce keeps an answer to an earlier process from confirming a read of this one.
	readNonce uint64

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	failed chan error
	// pulls limits how many snapshots this store takes at once.
	pulls chan struct{}

	claims        claims
	scheduler     scheduler
	leaderChanges wait.Signal
	watermark     Watermark

	mu       sync.RWMutex
	replicas map[wire.RangeID]*Replica
	// changed holds the ranges announced since the last TakeChanged.
	changed map[wire.RangeID]struct{}
	closed  bool
}

const maxPulls = 4

// New returns a store with no replica running. Start runs them.
func New(disk *storage.Engine, peers Peers, log *slog.Logger) *Store {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Store{
		id:        wire.StoreID(disk.Identity().StoreId),
		disk:      disk,
		peers:     peers,
		log:       log,
		readNonce: rand.Uint64(),
		ctx:       ctx,
		cancel:    cancel,
		failed:    make(chan error, 1),
		pulls:     make(chan struct{}, maxPulls),
		replicas:  map[wire.RangeID]*Replica{},
		changed:   map[wire.RangeID]struct{}{},
	}
	s.claims.held = map[wire.RangeID]*claim{}
	s.scheduler.init(s)
	return s
}

// Start runs every replica that storage holds. Messages that came earlier have been waiting for it.
func (s *Store) Start(puller Puller) {
	s.puller = puller
	for _, stored := range s.disk.Replicas() {
		s.startGroup(stored, nil)
	}
	s.spawn(s.scheduler.run)
}

// Close stops every replica, and fails whatever waits on one.
func (s *Store) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.cancel()
	s.tasks.Wait()
	s.scheduler.shutDown()
	for _, r := range s.Replicas() {
		r.forget()
	}
}

// Failed delivers the error after which the store must not go on, such as ErrLostWrites.
func (s *Store) Failed() <-chan error { return s.failed }

// ID returns the store's ID.
func (s *Store) ID() wire.StoreID { return s.id }

// Replica returns this store's replica of a range, or nil.
func (s *Store) Replica(id wire.RangeID) *Replica {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.replicas[id]
}

// Replicas returns this store's replicas, by range ID.
func (s *Store) Replicas() []*Replica {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.SortedFunc(maps.Values(s.replicas), func(a, b *Replica) int {
		return cmp.Compare(a.RangeID(), b.RangeID())
	})
}

// LeaderChanges returns a channel that is closed when any replica's Leadership or
// descriptor next changes, or a replica starts or is deleted.
func (s *Store) LeaderChanges() <-chan struct{} { return s.leaderChanges.Next() }

// TakeChanged returns the ranges behind the LeaderChanges since its last call. It is for one caller.
func (s *Store) TakeChanged() []wire.RangeID {
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := slices.Collect(maps.Keys(s.changed))
	s.changed = map[wire.RangeID]struct{}{} // A cleared map would still cost its old size to read.
	return changed
}

func (s *Store) announce(id wire.RangeID) {
	s.mu.Lock()
	s.changed[id] = struct{}{}
	s.mu.Unlock()
	s.leaderChanges.Raise()
}

func (s *Store) replicaCount() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.replicas)
}

// spawn runs task in a goroutine that Close waits for, and reports whether it did.
func (s *Store) spawn(task func()) bool {
	if !s.enter() {
		return false
	}
	go func() {
		defer s.tasks.Done()
		task()
	}()
	return true
}

// enter makes Close wait for a call to s.tasks.Done, unless it has begun.
func (s *Store) enter() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if !s.closed {
		s.tasks.Add(1)
	}
	return !s.closed
}

func (s *Store) fail(err error) {
	select {
	case s.failed <- err:
	default:
	}
}
