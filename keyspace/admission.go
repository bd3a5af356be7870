package keyspace

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/semaphore"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// recordOverhead is roughly what a record takes besides its key and value.
	recordOverhead = 128
	// windowPoll is how often a waiting write checks whether the write window has grown.
	windowPoll = 10 * time.Millisecond
)

// Room says whether a store is full and, if not, its write window: how many bytes of new data one node may have in flight to it.
type Room func(wire.StoreID) (full bool, window int64)

// admission limits the new data in flight, so that a store can report being full before writes use up its reserve of disk (K2).
type admission struct {
	router *router
	room   Room
	// inFlight counts the bytes of admitted writes that have not finished, and waiting those of writes not yet admitted.
	inFlight, waiting atomic.Int64
	// turn is held by the write that has waited longest, and released wakes that write.
	turn     *semaphore.Weighted
	released wait.Bell
	// progressed is when a waiting write was last admitted. Only the holder of turn uses it.
	progressed time.Time
}

func newAdmission(router *router, room Room) *admission {
	return &admission{router: router, room: room, turn: semaphore.NewWeighted(1), released: wait.NewBell()}
}

// admit waits until there is room for commands. It returns their size, which the caller must pass to release.
func (a *admission) admit(ctx context.Context, commands []*wire.Command) (int64, error) {
	bytes, window, full := a.measure(commands)
	switch {
	case full:
		return 0, rpctypes.ErrGRPCNoSpace
	case bytes == 0 || a.take(bytes, window-a.waiting.Load()):
		return bytes, nil
	}
	a.waiting.Add(bytes)
	defer a.waiting.Add(-bytes)
	arrived := time.Now()
	if err := a.turn.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer a.turn.Release(1)
	for {
		if _, window, full = a.measure(commands); full {
			return 0, rpctypes.ErrGRPCNoSpace
		}
		if a.take(bytes, window) {
			a.progressed = time.Now()
			return bytes, nil
		}
		// Time out only if the whole queue is stuck: success or NOSPACE tells the client more than a timeout would.
		if min(time.Since(arrived), time.Since(a.progressed)) > requestTimeout {
			return 0, rpctypes.ErrGRPCRequestTooManyRequests
		}
		if !wait.AtMost(ctx, windowPoll, a.released) {
			return 0, ctx.Err()
		}
	}
}

// take admits a write of any size as long as the window is not yet full.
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

// measure returns how much data commands add, and the smallest window among the stores that receive it.
func (a *admission) measure(commands []*wire.Command) (bytes, window int64, full bool) {
	window = math.MaxInt64
	add := func(key, value []byte) {
		bytes += int64(recordOverhead + len(key) + len(value))
		if r := a.router.find(key); r != nil {
			for _, replica := range r.desc.Replicas {
				isFull, itsWindow := a.room(replica.Store())
				full, window = full || isFull, min(window, itsWindow)
			}
		}
	}
	for _, c := range commands {
		if txn := c.GetTxn(); txn != nil {
			statemachine.AnyPut(txn, func(put *pb.PutRequest) bool { add(put.Key, put.Value); return false })
		} else if c.GetIngest() != nil {
			for key, value := range statemachine.IngestedPuts(c).All {
				bytes += int64(recordOverhead + len(key) + len(value))
			}
			add(statemachine.FirstKey(c), nil) // One range takes them all.
		} else if c.GetPut() != nil || c.GetGrantLease() != nil {
			add(statemachine.FirstKey(c), c.GetPut().GetValue())
		}
	}
	return bytes, window, full
}
