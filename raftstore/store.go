package raftstore

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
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
	// Room returns whether a store has reported that it is full, and its write window: the bytes that may be in flight to it.
	Room(wire.StoreID) (full bool, window int64)
	Fence(ctx context.Context, to wire.StoreID, req *wire.FenceRequest) (*wire.FenceResponse, error)
	// FetchChunk calls another store's ServeChunk.
	FetchChunk(ctx context.Context, from wire.StoreID, req *wire.ChunkRequest) (*wire.ChunkResponse, error)
}

// Puller fetches another replica's state for a follower that is behind the log.
type Puller interface {
	// Pull copies the state of the replica on store from into a sealed stage, which the caller installs in target.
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

	// ctx ends when the store closes.
	ctx    context.Context
	tasks  *wait.Tasks
	failed chan error
	// pulls is a semaphore that limits how many replicas catch up by a pull at once.
	pulls chan struct{}
	// fetches does the same for chunks.
	fetches chan struct{}

	scheduler *scheduler
	// locks maps the ID of each locked range to its *rangeLock.
	locks     sync.Map
	changes   rangeChanges
	watermark Watermark

	mu       sync.RWMutex
	replicas map[wire.RangeID]*Replica
}

const maxPulls = 4

// New returns a store with no replica running. Start runs them. The log that they
// keep for followers may take logBytes of memory, and their unapplied log as much again.
func New(disk *storage.Engine, peers Peers, logBytes int64, log *slog.Logger) *Store {
	s := &Store{
		id:       wire.StoreID(disk.Identity().StoreId),
		disk:     disk,
		peers:    peers,
		log:      log,
		failed:   make(chan error, 1),
		pulls:    make(chan struct{}, maxPulls),
		fetches:  make(chan struct{}, maxFetches),
		changes:  rangeChanges{ranges: map[wire.RangeID]struct{}{}},
		replicas: map[wire.RangeID]*Replica{},
	}
	s.tasks, s.ctx = wait.NewTasks(context.Background())
	s.scheduler = newScheduler(s, uint64(logBytes))
	return s
}

// Start runs every replica that storage holds. Messages received earlier wait in the scheduler's mailbox.
func (s *Store) Start(puller Puller) {
	s.puller = puller
	for _, stored := range s.disk.Replicas() {
		s.startGroup(stored, nil)
	}
	s.tasks.Go(s.scheduler.run)
}

// Close stops every replica, and fails whatever waits on one.
func (s *Store) Close() {
	s.tasks.Stop()
	s.scheduler.shutDown()
	for _, r := range s.Replicas() {
		r.unload()
	}
}

// Failed delivers the error after which the store must not go on, such as ErrLostWrites.
func (s *Store) Failed() <-chan error { return s.failed }

func (s *Store) fail(err error) {
	select {
	case s.failed <- err:
	default:
	}
}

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
func (s *Store) LeaderChanges() <-chan struct{} { return s.changes.signal.Next() }

// TakeChanged returns the ranges that have signalled LeaderChanges, and clears that list. So it can have only one consumer.
func (s *Store) TakeChanged() []wire.RangeID { return s.changes.take() }

// rangeChanges collects the ranges whose routing has changed.
type rangeChanges struct {
	signal wait.Signal
	mu     sync.Mutex
	ranges map[wire.RangeID]struct{}
}

func (c *rangeChanges) add(id wire.RangeID) {
	c.mu.Lock()
	c.ranges[id] = struct{}{}
	c.mu.Unlock()
	c.signal.Raise()
}

func (c *rangeChanges) take() []wire.RangeID {
	c.mu.Lock()
	defer c.mu.Unlock()
	ids := slices.Collect(maps.Keys(c.ranges))
	c.ranges = map[wire.RangeID]struct{}{} // A cleared map would still cost its old size to iterate.
	return ids
}

// ask runs call on the scheduler's goroutine, and returns its result.
func ask[T any](ctx context.Context, s *Store, call func() T) (T, error) {
	answer := make(chan T, 1)
	s.scheduler.post(func() { answer <- call() })
	return await(ctx, s, answer)
}

// await receives from answer, unless ctx ends or the store closes first.
func await[T any](ctx context.Context, s *Store, answer <-chan T) (value T, err error) {
	select {
	case value = <-answer:
	case <-ctx.Done():
		err = ctx.Err()
	case <-s.ctx.Done():
		err = ErrUnavailable
	}
	return value, err
}
