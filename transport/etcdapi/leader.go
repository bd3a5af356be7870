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
	// New calls are refused after this many checks in a row find no leader.
	// A refusal ends a clientv3 watch for good, so one that reconnects during
	// an election, or to a node that has just started, must not meet it.
	checksToRefuse = 6
	// Open streams are ended after this many: 3 s, as in etcd.
	checksToEnd = 12
)

// leaderMonitor serves the callers that ask to fail rather than wait while there is no leader.
type leaderMonitor struct {
	store  Keyspace
	misses atomic.Int64
	// lost fires at each check from checksToEnd on.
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
