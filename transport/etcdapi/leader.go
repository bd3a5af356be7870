package etcdapi

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	leaderCheckInterval = 250 * time.Millisecond
	// New calls that require a leader are refused after this many checks in a row find none. A refusal
	// ends a clientv3 watch for good, so the delay must outlast an election, or the start of a node.
	checksToRefuse = 6
	// Open streams that require a leader are ended after this many checks in a row find none. That is 3 s, as in etcd.
	checksToEnd = 12
)

// leaderMonitor tracks how long range 1 has had no leader, for callers that ask to fail rather than wait for one.
type leaderMonitor struct {
	store  Keyspace
	misses atomic.Int64
	// lost fires at each check, once checksToEnd checks in a row have found no leader.
	lost trigger
}

func (m *leaderMonitor) missing() bool {
	return m.misses.Load() >= checksToRefuse && !m.store.HasLeader()
}

func (m *leaderMonitor) run(ctx context.Context) {
	for wait.Sleep(ctx, leaderCheckInterval) {
		if m.store.HasLeader() {
			m.misses.Store(0)
		} else if m.misses.Add(1) >= checksToEnd {
			m.lost.fire(rpctypes.ErrGRPCNoLeader)
		}
	}
}

func requiresLeader(ctx context.Context) bool {
	return slices.Contains(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}
