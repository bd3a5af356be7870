package keyspace

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// recordOverhead is roughly what a record takes besides its key and value.
	recordOverhead = 128
	// windowPoll is how soon a waiting write notices that the window has grown.
	windowPoll = 10 * time.Millisecond
)

// Room says whether a store is full, and if not, how many bytes of writes that add data to it one node may have in flight.
type Room func(wire.StoreID) (full bool, window int64)

// admission lets in the writes that add data no faster than their replicas can say that they are full (K2).
type admission struct {
	routes *routes
	// room is nil if no store is ever full.
	room Room
	// inFlight is the bytes that have been let in, and waiting those that have not.
	inFlight, waiting atomic.Int64
	// turn is held by the write that has waited longest, which released wakes.
	turn     chan struct{}
	released wait.Bell
	// moved is when a write that waited was last let in. It belongs to the holder of turn.
	moved time.Time
}

func newAdmission(routes *routes, room Room) *admission {
	return &admission{routes: routes, room: room, turn: make(chan struct{}, 1), released: wait.NewBell()}
}

// admit waits until there is room for commands. The caller must release the bytes that it returns.
func (a *admission) admit(ctx context.Context, commands []*wire.Command) (int64, error) {
	if a.room == nil {
		return 0, nil
	}
	bytes, window, full := a.weigh(commands)
	switch {
	case full:
		return 0, rpctypes.ErrGRPCNoSpace
	case bytes == 0 || a.take(bytes, window-a.waiting.Load()):
		return bytes, nil
	}
	a.waiting.Add(bytes)
	defer a.waiting.Add(-bytes)
	arrived := time.Now()
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	for {
		if _, window, full = a.weigh(commands); full {
			return 0, rpctypes.ErrGRPCNoSpace
		}
		if a.take(bytes, window) {
			a.moved = time.Now()
			return bytes, nil
		}
		// While the queue moves, it ends in room or in NOSPACE, which says more than a timeout.
		if min(time.Since(arrived), time.Since(a.moved)) > requestTimeout {
			return 0, rpctypes.ErrGRPCRequestTooManyRequests
		}
		select {
		case <-a.released:
		case <-time.After(windowPoll):
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// take lets a write of any size into a window that is not yet filled.
func (a *admission) take(bytes, window int64) bool {
	if a.inFlight.Add(bytes)-bytes < window {
		return true
	}
	a.inFlight.Add(-bytes)
	return false
}

func (a *admission) release(bytes int64) {
	if a.inFlight.Add(-bytes); a.waiting.Load() > 0 {
		a.released.Ring()
	}
}

// weigh returns how much data commands add, and the least room among the stores that they add it to.
func (a *admission) weigh(commands []*wire.Command) (bytes, window int64, full bool) {
	window = math.MaxInt64
	add := func(key, value []byte) {
		bytes += int64(recordOverhead + len(key) + len(value))
		if r := a.routes.find(key); r != nil {
			for _, on := range r.desc.Replicas {
				isFull, its := a.room(on.Store())
				full, window = full || isFull, min(window, its)
			}
		}
	}
	for _, c := range commands {
		if txn := c.GetTxn(); txn != nil {
			statemachine.AnyPut(txn, func(put *pb.PutRequest) bool { add(put.Key, put.Value); return false })
		} else if addsData(c) {
			add(statemachine.FirstKey(c), c.GetPut().GetValue())
		}
	}
	return bytes, window, full
}

func (a *admission) full(store wire.StoreID) (full bool) {
	if a.room != nil {
		full, _ = a.room(store)
	}
	return full
}
