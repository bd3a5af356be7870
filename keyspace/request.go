package keyspace

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxWaitingRequests = 8192
	// A round waits this long for its locks, and a little more for each range.
	lockTimeout         = 500 * time.Millisecond
	lockTimeoutPerRange = 4 * time.Millisecond
)

// request is a command, or a merge, that waits for a round.
type request struct {
	ctx     context.Context
	command *wire.Command
	merge   []*wire.Descriptor
	bytes   int

	done chan struct{}
	// result is nil, when done is closed, if the outcome is unknown.
	result *wire.Result
}

func (r *request) finish(result *wire.Result) {
	r.result = result
	close(r.done)
}

func failAll(requests []*request, why wire.Failure) {
	for _, r := range requests {
		r.finish(&wire.Result{Failure: why})
	}
}

func (f *office) requestCommands(ctx context.Context, commands []*wire.Command) (*wire.Results, error) {
	first, err := f.log.replica.State()
	if err != nil {
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	requests, bytes := make([]*request, len(commands)), 0
	for i, c := range commands {
		requests[i] = &request{ctx: ctx, command: c, bytes: proto.Size(c), done: make(chan struct{})}
		bytes += requests[i].bytes + commandOverhead
	}
	account := quota.Writes(ctx)
	if !f.k.keyBudget.Take(account, int64(bytes)) {
		return &wire.Results{Refusal: wire.Failure_OVERLOADED}, nil
	}
	defer f.k.keyBudget.Give(account, int64(bytes))
	dead := f.probe(ctx, f.needed(requests, first))
	for _, r := range requests {
		if len(dead) > 0 && slices.ContainsFunc(f.needed([]*request{r}, first), func(needed *route) bool { return dead[needed.id] }) {
			r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
		} else {
			enqueue(f.requests, r)
		}
	}
	return f.results(ctx, requests)
}

func (f *office) requestMerge(ctx context.Context, ranges []*wire.Descriptor) (*wire.Results, error) {
	r := &request{ctx: ctx, merge: ranges, done: make(chan struct{})}
	enqueue(f.merges, r)
	return f.results(ctx, []*request{r})
}

func enqueue(queue chan<- *request, r *request) {
	select {
	case queue <- r:
	default:
		r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
	}
}

func (f *office) results(ctx context.Context, requests []*request) (*wire.Results, error) {
	reply := &wire.Results{}
	for _, r := range requests {
		select {
		case <-r.done:
		case <-f.vacated:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		result := &wire.Result{Failure: wire.Failure_ABORTED}
		select {
		case <-r.done:
			if result = r.result; result == nil {
				return nil, rpctypes.ErrGRPCLeaderChanged
			}
		default:
		}
		reply.Results = append(reply.Results, result)
	}
	return reply, nil
}

// needed returns the ranges that requests need, as far as the routes tell.
func (f *office) needed(requests []*request, first *statemachine.State) []*route {
	needed := map[wire.RangeID]*route{}
	for _, r := range requests {
		for _, span := range commit.Needs(r.command, first) {
			routes, gap, covered := f.k.routes.over(span)
			if !covered {
				f.k.routes.discover(gap)
			}
			for _, route := range routes {
				needed[route.id] = route
			}
		}
	}
	return slices.Collect(maps.Values(needed))
}

// probe returns those of the ranges that failed to lock before and still take
// no entry. It waits on the request's time, so that the rounds need not.
func (f *office) probe(ctx context.Context, ranges []*route) map[wire.RangeID]bool {
	f.mu.Lock()
	ranges = slices.DeleteFunc(ranges, func(r *route) bool { return !f.missing[r.id] })
	f.mu.Unlock()
	dead := map[wire.RangeID]bool{}
	f.toEach(ctx, ranges, nil, func(r *route, reply *wire.Results) {
		if reply == nil {
			dead[r.id] = true
		} else {
			delete(f.missing, r.id)
		}
	})
	return dead
}

// toEach logs a control, or an empty entry, in the ranges side by side. It calls
// done under the office's lock, with no reply for a range that took too long.
func (f *office) toEach(ctx context.Context, ranges []*route, control *wire.Control, done func(*route, *wire.Results)) {
	if len(ranges) == 0 {
		return
	}
	limit := lockTimeout + time.Duration(len(ranges))*lockTimeoutPerRange
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var all sync.WaitGroup
	for _, r := range ranges {
		all.Go(func() {
			var reply *wire.Results
			err := f.k.persist(ctx, r.desc.Start, limit, func(ctx context.Context) (err error) {
				if now := f.k.routes.find(r.desc.Start); now != nil && now.id != r.id {
					return errMergedAway
				}
				reply, err = f.k.routes.outletOf(r.id).try(ctx, nil, control)
				return err
			})
			if err != nil {
				reply = nil
			}
			f.mu.Lock()
			defer f.mu.Unlock()
			done(r, reply)
		})
	}
	all.Wait()
}

var errMergedAway = errors.New("the range has been merged away")
