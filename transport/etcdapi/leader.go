package etcdapi

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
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
	hasLeader func() bool
	misses    atomic.Int64

	mu  sync.Mutex
	ctx context.Context
	end context.CancelCauseFunc
}

func newLeaderMonitor(hasLeader func() bool) *leaderMonitor {
	m := &leaderMonitor{hasLeader: hasLeader}
	m.ctx, m.end = context.WithCancelCause(context.Background())
	return m
}

func (m *leaderMonitor) missing() bool {
	return m.misses.Load() >= checksToRefuse && !m.hasLeader()
}

// tenure returns a context that ends when the leader has been gone for long.
func (m *leaderMonitor) tenure() context.Context {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ctx
}

func (m *leaderMonitor) run(ctx context.Context) {
	ticker := time.NewTicker(leaderCheckInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		if m.hasLeader() {
			m.misses.Store(0)
		} else if m.misses.Add(1) >= checksToEnd {
			m.mu.Lock()
			m.end(rpctypes.ErrGRPCNoLeader)
			m.ctx, m.end = context.WithCancelCause(context.Background())
			m.mu.Unlock()
		}
	}
}
