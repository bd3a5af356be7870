package statemachine

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// maxReadTime is the longest that one read keeps its state pinned.
const maxReadTime = time.Hour

// State is a snapshot of a range. It is immutable and safe for concurrent use.
//
// It stays readable for a few seconds after the range has moved on, and then reads may fail
// with ErrStateGone. A read of many keys that begins in that time may take as long as it needs.
type State struct {
	view   *storage.View
	header *wire.Header
	leases leaseTable
	// lastCount caches the last count at a past revision. Later states of the range share it.
	lastCount *atomic.Pointer[pastCount]
	// backlog speeds up watchers that are far behind. Later states share it, until a split, merge or sweep.
	backlog *mst.Backlog

	// cluster and access are stored only in range 1.
	cluster *wire.Cluster
	access  *wire.Access
}

// Genesis returns the header of a new cluster's first range.
func Genesis() []byte {
	return wire.Canonical(&wire.Header{Revision: 1, Compaction: neverCompacted()})
}

func neverCompacted() *wire.Compaction { return &wire.Compaction{Point: -1, Target: -1, Swept: -1} }

// Open reads a range's state, and its table of leases. It reads no client's key (I1).
func Open(ctx context.Context, view *storage.View) (*State, error) {
	s := &State{
		view:    view,
		header:  &wire.Header{},
		cluster: &wire.Cluster{},
		access:  initialAccess(),

		lastCount: new(atomic.Pointer[pastCount]),
		backlog:   new(mst.Backlog),
	}
	if err := proto.Unmarshal(view.State().Machine, s.header); err != nil {
		return nil, fmt.Errorf("decode range header: %w", err)
	}
	if err := s.loadRecord(ctx, clusterRecord, s.cluster); err != nil {
		return nil, err
	}
	if err := s.loadRecord(ctx, accessRecord, s.access); err != nil {
		return nil, err
	}
	if err := s.loadLeases(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

// View returns the stored form of the state.
func (s *State) View() *storage.View { return s.view }

// pin keeps the state readable until release is called.
func (s *State) pin() (release func()) { return s.view.Pin(maxReadTime) }

// Revision returns the newest revision that the range has used.
func (s *State) Revision() int64 { return s.header.Revision }

// Access returns range 1's users, roles and alarms.
func (s *State) Access() *wire.Access { return s.access }

// Members returns range 1's list of nodes, removed ones included, by store ID.
func (s *State) Members() []*wire.Member { return s.cluster.Members }

// IsOpen reports whether range 1 says that the cluster serves clients.
func (s *State) IsOpen() bool { return s.cluster.Open }

// Desc returns the range's descriptor.
func (s *State) Desc() *wire.Descriptor { return s.view.State().Desc }

// Sharded reports whether the store has ever split. From then on revisions come
// from the revision oracle, and Revision is the end of the last block applied.
func (s *State) Sharded() bool { return s.header.Sharding.GetSharded() }

// Ceiling returns, in range 1, a revision above which the oracle has granted none.
func (s *State) Ceiling() int64 { return s.header.Sharding.GetCeiling() }

// DefaultReplicas returns the replica count that range 1 has recorded (K7), or zero.
func (s *State) DefaultReplicas() int { return int(s.cluster.DefaultReplicas) }
