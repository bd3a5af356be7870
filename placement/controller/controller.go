// Package controller keeps the cluster's membership and carries out placement.
//
// Every node runs a Controller, which registers the node, reports on its replicas
// and obeys orders. The one on range 1's leader also reigns: it gathers reports,
// asks package placement what to do, and sends the orders, under its own
// settings (J3).
//
// Invariants:
//   - A reign remembers nothing that the next one needs. All progress is in the
//     descriptors and the member list.
//   - Every replica change names the generation it was decided on, so the late
//     order of an earlier reign is refused.
//   - A member is marked as removed only when no range names its store.
//   - Reports wake no range.
package controller

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Keyspace is the store as a whole.
type Keyspace interface {
	// Leading returns range 1's state and term if this node serves as its leader.
	Leading() (state *statemachine.State, term uint64, ok bool)
	// KnownAccess returns this node's copy of the users and roles, or nil.
	KnownAccess() *wire.Access
	Submit(context.Context, *wire.Command) (*wire.Result, error)
	Split(ctx context.Context, key []byte, manual bool) error
	Merge(ctx context.Context, key []byte) error
	NewRangeID(context.Context) (wire.RangeID, error)
	Directory(context.Context) ([]*wire.Descriptor, error)
	Publish(context.Context, []*wire.Descriptor) error
}

// Peers is how a controller reaches the others.
type Peers interface {
	// Stores lists the other stores that are known, reachable or not.
	Stores() []wire.StoreID
	Up(wire.StoreID) bool
	Room(wire.StoreID) (full bool, window int64)
	Placement(wire.StoreID) (wire.PlacementClient, error)
	// Changed returns a channel that is closed when a link next comes up or goes down.
	Changed() <-chan struct{}
	Fence(ctx context.Context, to wire.StoreID, req *wire.FenceRequest) (*wire.FenceResponse, error)
	Retire(store wire.StoreID, replaced bool) error
}

// Options are what a Controller works with.
type Options struct {
	Config   config.Config
	Version  string
	Store    *raftstore.Store
	Keyspace Keyspace
	Peers    Peers
	// Restored, if set, reports that the cluster was founded from a snapshot.
	Restored func() bool
	// Alarms returns the alarms that this node raises by itself. It must not block.
	Alarms  func() []pb.AlarmType
	Repairs func() *wire.RepairReport
	// Unreadable returns the ranges in which this node has a key whose value no other node has supplied.
	Unreadable func() map[wire.RangeID]bool
	Condition  func() *wire.NodeCondition
	Capacity   func() *wire.Capacity
	Log        *slog.Logger
}

// Controller is one node's part in placement. Its methods work on any node, and
// their errors are gRPC statuses.
type Controller struct {
	opts     Options
	id       wire.StoreID
	stopping atomic.Bool
	// reign is nil unless this node leads range 1.
	reign atomic.Pointer[reign]
}

// New returns a controller that answers others, but does nothing by itself until Run.
func New(opts Options) *Controller {
	return &Controller{opts: opts, id: opts.Store.ID()}
}

// Run registers this node, and reigns whenever it leads range 1, until ctx ends.
// From then on the node reports that it is stopping, and is given no more work.
func (s *Controller) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer s.stopping.Store(true)
	tasks.Go(func() { s.register(ctx) })
	for ctx.Err() == nil {
		changes := s.opts.Store.LeaderChanges()
		if _, term, ok := s.opts.Keyspace.Leading(); ok {
			s.reignFor(ctx, term)
			continue
		}
		select {
		case <-changes:
		case <-time.After(idlePause): // a leader may have been repaired
		case <-ctx.Done():
		}
	}
}

func (s *Controller) reignFor(ctx context.Context, term uint64) {
	r := newReign(ctx, s, term)
	s.reign.Store(r)
	defer s.reign.Store(nil)
	defer r.end()
	r.spawn(r.run)
	for {
		changes := s.opts.Store.LeaderChanges()
		if r.state() == nil {
			return
		}
		select {
		case <-changes:
		case <-r.ctx.Done():
			return
		}
	}
}

// self is this node's entry in the member list.
func (s *Controller) self() *wire.Member {
	c := s.opts.Config
	return &wire.Member{StoreId: uint64(s.id), Name: c.Name, PeerAddress: c.Peer.Advertise, ClientUrls: []string{c.Client.URL()}, Zone: c.Zone}
}

// backoff is a pause that doubles up to a limit.
type backoff struct{ next, limit time.Duration }

// wait reports false if ctx ended first.
func (b *backoff) wait(ctx context.Context) bool {
	defer func() { b.next = min(2*b.next, b.limit) }()
	return wait.Sleep(ctx, b.next)
}
