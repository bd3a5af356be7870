package keyspace

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// requestTimeout is the same as etcd's with its default election timeout.
	requestTimeout = 7 * time.Second
	// A retry backs off between these limits, but starts at once if a route or a leader changes.
	firstBackoff = 2 * time.Millisecond
	maxBackoff   = 50 * time.Millisecond
)

// errRetry ends an attempt that did nothing, and may succeed later or elsewhere.
var errRetry = errors.New("try again")

// retry calls attempt until it returns anything but errRetry, for at most limit.
// In between it looks up the range that owns key, and that range's leader.
func (rt *router) retry(ctx context.Context, key []byte, limit time.Duration, attempt func(context.Context) error) error {
	began, changed := time.Now(), rt.changed.Next()
	err := attempt(ctx)
	if !errors.Is(err, errRetry) {
		return err
	}
	limited, cancel := context.WithDeadline(ctx, began.Add(limit))
	defer cancel()
	for backoff := firstBackoff; errors.Is(err, errRetry); backoff = min(2*backoff, maxBackoff) {
		rt.discover(key)
		if !wait.AtMost(rt.node.ctx, backoff, changed) {
			return rpctypes.ErrGRPCStopped
		}
		if limited.Err() != nil {
			break
		}
		changed = rt.changed.Next()
		err = attempt(limited)
	}
	refused := errors.Is(err, errRetry)
	switch {
	case !refused && !errors.Is(err, context.DeadlineExceeded):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case refused && rt.find(key).leader() == nil:
		return rpctypes.ErrGRPCNoLeader
	}
	return rpctypes.ErrGRPCTimeout
}

// timedOut reports whether err only says that a range did not answer in time.
func timedOut(err error) bool {
	return errors.Is(err, rpctypes.ErrGRPCNoLeader) || errors.Is(err, rpctypes.ErrGRPCTimeout) || errors.Is(err, context.DeadlineExceeded)
}

// refusalError turns a refusal into errRetry, or into the error to give up with.
func refusalError(refusal wire.Failure) error {
	switch refusal {
	case wire.Failure_NO_FAILURE:
		return nil
	case wire.Failure_WRONG_RANGE, wire.Failure_STALE_BLOCK, wire.Failure_LOCKED,
		wire.Failure_NOT_LEADER, wire.Failure_BEHIND, wire.Failure_ABORTED:
		return errRetry
	case wire.Failure_OVERLOADED:
		return rpctypes.ErrGRPCRequestTooManyRequests
	case wire.Failure_LARGE_REPLY:
		return errLargeReply
	}
	return statemachine.Err(&wire.Result{Failure: refusal})
}

// unknownOutcome is etcd's error for a write that may or may not be applied (R6).
func unknownOutcome(timeout bool) error {
	if timeout {
		return rpctypes.ErrGRPCTimeout
	}
	return rpctypes.ErrGRPCLeaderChanged
}
