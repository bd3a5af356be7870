// Package controller keeps the member list and carries out placement.
//
// On every node, an Agent reports on the local replicas and executes orders, a
// Surveyor collects the agents' reports, an AdminClient forwards admin requests
// to range 1's leader, and a Recovery revives ranges that have lost their quorum.
//
// Range 1's leader also runs the control loop, with its own settings (J3). In
// each round the observer describes the cluster, placement.Plan chooses actions,
// the executor runs them, and the cleaner removes what is no longer needed.
//
// Invariants:
//   - A leader keeps nothing in memory that the next one needs. All progress is
//     in the descriptors and the member list.
//   - Every replica change names the descriptor generation that it was planned
//     for, so a late order from a former leader is refused.
//   - A member is marked as removed only when no range has a replica on it.
//   - Reports wake no range.
package controller

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/semaphore"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// Peers is the network between the nodes.
type Peers interface {
	// Stores lists the other stores that are known, reachable or not.
	Stores() []wire.StoreID
	Up(wire.StoreID) bool
	Room(wire.StoreID) (full bool, window int64)
	Placement(wire.StoreID) (wire.PlacementClient, error)
	// Changed returns a channel that is closed when a link next comes up or goes down.
	Changed() <-chan struct{}
	Retire(store wire.StoreID, replaced bool) error
}

// Options are what a Controller works with.
type Options struct {
	Config   config.Config
	Version  string
	Store    *raftstore.Store
	Keyspace *keyspace.Keyspace
	Peers    Peers
	// Restored reports whether the cluster was founded from a snapshot.
	Restored func() bool
	// Alarms returns the alarms that this node has raised. It must not block.
	Alarms  func() []pb.AlarmType
	Repairs func() *wire.RepairReport
	// Unreadable returns the ranges in which this node cannot read a value that no other node has supplied either.
	Unreadable func() map[wire.RangeID]bool
	Condition  func() *wire.NodeCondition
	Capacity   func() *wire.Capacity
	Log        *slog.Logger
}

// Controller puts one node's parts together. Its methods work on any node, and their errors are gRPC statuses.
// It is the node's wire.PlacementServer.
type Controller struct {
	wire.UnsafePlacementServer
	*Agent
	*Surveyor
	*AdminClient
	*Recovery
	opts Options
	// handler is nil unless this node leads range 1.
	handler atomic.Pointer[adminHandler]
}

// New returns a controller that answers calls, but starts nothing until Run.
func New(opts Options) *Controller {
	c, self := &Controller{opts: opts}, opts.Store.ID()
	c.Agent = &Agent{opts: opts, activity: c.activity}
	c.Surveyor = &Surveyor{self: self, agent: c.Agent, peers: opts.Peers, keyspace: opts.Keyspace}
	c.AdminClient = &AdminClient{self: self, local: c, peers: opts.Peers, keyspace: opts.Keyspace}
	c.Recovery = &Recovery{store: opts.Store, nodes: c.Surveyor, keyspace: opts.Keyspace}
	return c
}

// Run registers this node as a member, and runs the control loop whenever it leads range 1, until ctx ends.
// After that the node reports that it is stopping, so that it is given no more work.
func (c *Controller) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer c.stopping.Store(true)
	tasks.Go(func() { c.register(ctx, memberOf(c.opts), c.opts.Log) })
	for ctx.Err() == nil {
		changes := c.opts.Store.LeaderChanges()
		if _, term, ok := c.opts.Keyspace.Leading(); ok {
			c.lead(ctx, term)
			continue
		}
		select {
		case <-changes:
		case <-time.After(idlePause): // Poll too: LeaderChanges may not fire when a leader's repair ends.
		case <-ctx.Done():
		}
	}
}

// lead runs the control loop and handles admin requests for one term of range 1.
func (c *Controller) lead(ctx context.Context, term uint64) {
	leader := &leaderState{term: term, keyspace: c.opts.Keyspace, log: c.opts.Log, wake: wait.NewBell()}
	leader.tasks, leader.ctx = wait.NewTasks(ctx)
	executor := newExecutor(leader, c.Surveyor)
	observer := &observer{nodes: c.Surveyor, executor: executor, config: c.opts.Config.Ranges, liveness: map[wire.StoreID]liveness{}}
	cleaner := &cleaner{leader: leader, nodes: c.Surveyor, removedAt: map[wire.StoreID]time.Time{}, progress: map[wire.StoreID]cleanupProgress{}}
	loop := &controlLoop{leader: leader, observer: observer, executor: executor, cleaner: cleaner, opts: c.opts, began: time.Now()}
	c.handler.Store(&adminHandler{leader: leader, nodes: c.Surveyor, observer: observer, executor: executor, membership: semaphore.NewWeighted(1)})
	defer c.handler.Store(nil)
	defer leader.tasks.Stop()
	leader.tasks.Go(loop.run)
	for changes := c.opts.Store.LeaderChanges(); leader.state() != nil; changes = c.opts.Store.LeaderChanges() {
		select {
		case <-changes:
		case <-leader.ctx.Done():
			return
		}
	}
}

// Petition carries out an admin request. The code Unavailable tells the caller to ask the next leader.
func (c *Controller) Petition(ctx context.Context, req *wire.AdminRequest) (*wire.PlacementDone, error) {
	if handler := c.handler.Load(); handler != nil {
		return &wire.PlacementDone{}, handler.handle(ctx, req)
	}
	return nil, errNotLeader
}

func (c *Controller) activity() map[uint64]string {
	if handler := c.handler.Load(); handler != nil {
		return handler.executor.activity()
	}
	return nil
}

// backoff is a pause that doubles up to a limit.
type backoff struct{ next, limit time.Duration }

// wait sleeps, and reports false if ctx ended first.
func (b *backoff) wait(ctx context.Context) bool {
	defer func() { b.next = min(2*b.next, b.limit) }()
	return wait.Sleep(ctx, b.next)
}
