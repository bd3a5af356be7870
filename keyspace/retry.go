package keyspace

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// requestTimeout is etcd's, at its default election timeout.
	requestTimeout = 7 * time.Second
	// News of a leader ends a pause early. The pauses matter only where no news comes.
	firstPause = 2 * time.Millisecond
	maxPause   = 50 * time.Millisecond
)

// errAgain ends an attempt that did nothing, and may go better later or elsewhere.
var errAgain = errors.New("try again")

// persist calls try until it returns anything but errAgain, for at most limit.
// In between it looks for the range that owns key, and for that range's leader.
func (k *Keyspace) persist(ctx context.Context, key []byte, limit time.Duration, try func(context.Context) error) error {
	began, news := time.Now(), k.routes.news.Next()
	err := try(ctx)
	if !errors.Is(err, errAgain) {
		return err
	}
	limited, cancel := context.WithDeadline(ctx, began.Add(limit))
	defer cancel()
	for pause := firstPause; errors.Is(err, errAgain); pause = min(2*pause, maxPause) {
		k.routes.discover(key)
		select {
		case <-news:
		case <-time.After(pause):
		case <-k.ctx.Done():
			return rpctypes.ErrGRPCStopped
		}
		if limited.Err() != nil {
			break
		}
		news = k.routes.news.Next()
		err = try(limited)
	}
	refused := errors.Is(err, errAgain)
	switch {
	case !refused && !errors.Is(err, context.DeadlineExceeded):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case refused && k.routes.find(key).leader() == nil:
		return rpctypes.ErrGRPCNoLeader
	}
	return rpctypes.ErrGRPCTimeout
}

// gaveUp reports whether err only says that a range did not answer in time.
func gaveUp(err error) bool {
	return errors.Is(err, rpctypes.ErrGRPCNoLeader) || errors.Is(err, rpctypes.ErrGRPCTimeout) || errors.Is(err, context.DeadlineExceeded)
}

// refusalError turns a refusal into errAgain, or into the error to give up with.
func refusalError(refusal wire.Failure) error {
	switch refusal {
	case wire.Failure_NO_FAILURE:
		return nil
	case wire.Failure_WRONG_RANGE, wire.Failure_STALE_BLOCK, wire.Failure_LOCKED,
		wire.Failure_NOT_LEADER, wire.Failure_BEHIND, wire.Failure_ABORTED:
		return errAgain
	case wire.Failure_OVERLOADED:
		return rpctypes.ErrGRPCRequestTooManyRequests
	case wire.Failure_LARGE_REPLY:
		return errLargeReply
	}
	return statemachine.Err(&wire.Result{Failure: refusal})
}

// ask makes one call, which must be safe to repeat, to the leader behind o.
func ask[Request any, Reply interface{ GetRefusal() wire.Failure }](
	ctx context.Context, o *outlet, method func(Peer, context.Context, Request) (Reply, error), request Request,
) (reply Reply, _ error) {
	if o == nil {
		return reply, errAgain
	}
	peer, err := o.k.peer(o.leader)
	if err != nil {
		return reply, errAgain
	}
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer context.AfterFunc(o.ctx, cancel)()
	reply, err = method(peer, limited, request)
	switch {
	case err == nil:
		return reply, refusalError(reply.GetRefusal())
	case ctx.Err() != nil:
		return reply, ctx.Err()
	case limited.Err() != nil || unanswered(err):
		return reply, errAgain
	}
	return reply, err
}

func unanswered(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.Canceled || code == codes.DeadlineExceeded
}

// await waits for the replica to have a state that is ready, and returns nil if none comes in time.
func await(ctx context.Context, replica Replica, limit time.Duration, ready func(*statemachine.State) bool) *statemachine.State {
	timeout := time.NewTimer(limit)
	defer timeout.Stop()
	for {
		changed := replica.Changed()
		state, err := replica.State()
		if err != nil {
			return nil
		}
		if ready(state) {
			return state
		}
		select {
		case <-changed:
		case <-timeout.C:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}
