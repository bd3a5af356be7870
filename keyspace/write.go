package keyspace

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Submit applies a command in the range or ranges that it belongs to, with no
// check of permissions. Only a client's waits for the cluster to open.
// If the command fails, its result comes with the error.
func (k *Keyspace) Submit(ctx context.Context, c *wire.Command) (*wire.Result, error) {
	results, err := k.SubmitAll(ctx, []*wire.Command{c})
	if err != nil {
		return nil, err
	}
	if c.GetCompact() != nil || c.GetAuth() != nil || c.GetAlarm() != nil {
		// So that this node's next request, even a serializable one, meets the
		// change. It has been made whether or not this works.
		_, _ = k.Access(ctx, true)
	}
	return results[0], statemachine.Err(results[0])
}

// SubmitAll is Submit for commands that all belong in range 1. Their failures stay in their results.
func (k *Keyspace) SubmitAll(ctx context.Context, commands []*wire.Command) ([]*wire.Result, error) {
	if len(commands) == 0 {
		return nil, nil
	}
	if commands[0].AccessEpoch != 0 {
		if err := k.WaitOpen(ctx); err != nil {
			return nil, err
		}
	}
	admitted, err := k.admission.admit(ctx, commands)
	if err != nil {
		return nil, err
	}
	defer k.admission.release(admitted)
	if commands[0].AccessEpoch != 0 && !statemachine.TouchesKeys(commands[0]) {
		if err := k.learnRevision(ctx); err != nil {
			return nil, err
		}
	}
	// Taken later, this could be a revision at which a renewed lease was already revoked.
	shown := k.shown.Load()
	results, err := k.write(ctx, commands)
	if err == nil {
		err = k.commitUnfinished(ctx, commands, results)
	}
	if err != nil {
		return nil, err
	}
	for i, result := range results {
		if !statemachine.TouchesKeys(commands[i]) {
			// Range 1's own revision falls behind the clock's while it is idle.
			result.Revision = max(result.Revision, shown)
		}
		k.show(result.Revision)
	}
	return results, nil
}

// write sends commands to the range that owns the first one's keys.
func (k *Keyspace) write(ctx context.Context, commands []*wire.Command) (results []*wire.Result, err error) {
	key := statemachine.FirstKey(commands[0])
	err = k.persist(ctx, key, requestTimeout, func(ctx context.Context) error {
		r := k.routes.find(key)
		if r != nil && (!statemachine.Owns(r.desc, commands[0]) || k.newLease(r, commands[0].GetPut())) {
			results = []*wire.Result{{Failure: wire.Failure_WRONG_RANGE}}
			return nil
		}
		reply, err := r.leader().try(ctx, commands, nil)
		if err != nil {
			return err
		}
		if results = reply.Results; results[0].Failure == wire.Failure_WRONG_RANGE || results[0].Failure == wire.Failure_LOCKED {
			return errAgain
		}
		return nil
	})
	return results, err
}

// newLease reports whether the local replica shows that the range would only send the put on to a round.
func (k *Keyspace) newLease(r *route, put *pb.PutRequest) bool {
	if put.GetLease() == 0 || r.id == wire.FirstRange {
		return false
	}
	_, state := k.local(r.id)
	return state != nil && !state.Registered(put.Lease, put.Key)
}

// needsRound reports whether a command is still to be done by a cross-range commit.
func needsRound(result *wire.Result) bool {
	switch result.Failure {
	case wire.Failure_WRONG_RANGE, wire.Failure_LEASE_UNREGISTERED, wire.Failure_LEASE_SPANS_RANGES, wire.Failure_ABORTED:
		return true
	}
	return false
}

// commitUnfinished has the coordinator do the commands that one range could not.
func (k *Keyspace) commitUnfinished(ctx context.Context, commands []*wire.Command, results []*wire.Result) error {
	if !slices.ContainsFunc(results, needsRound) {
		return nil
	}
	return k.persist(ctx, nil, requestTimeout, func(ctx context.Context) error {
		request := &wire.CommitRequest{}
		var places []int
		for i, result := range results {
			if needsRound(result) {
				request.Commands, places = append(request.Commands, commands[i]), append(places, i)
			}
		}
		reply, err := k.askCoordinator(ctx, request)
		if err != nil {
			return err
		}
		for i, result := range reply.Results {
			results[places[i]] = result
		}
		if slices.ContainsFunc(results, needsRound) {
			return errAgain
		}
		return nil
	})
}

// askCoordinator returns errAgain only after a definite refusal.
func (k *Keyspace) askCoordinator(ctx context.Context, request *wire.CommitRequest) (*wire.Results, error) {
	o := k.routes.first.outlet.Load()
	if o == nil {
		return nil, errAgain
	}
	peer, err := k.peer(o.leader)
	if err != nil {
		return nil, errAgain
	}
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer o.whenDeposed(limited, cancel)()
	reply, err := peer.Commit(limited, request)
	switch {
	case err == nil:
		return reply, refusalError(reply.Refusal)
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	return nil, unknownOutcome(errors.Is(limited.Err(), context.DeadlineExceeded))
}

// control logs a control, which must be safe to repeat, in the range that owns key.
func (k *Keyspace) control(ctx context.Context, key []byte, c *wire.Control) (result *wire.ControlResult, err error) {
	err = k.persist(ctx, key, requestTimeout, func(ctx context.Context) error {
		reply, err := k.routes.find(key).leader().try(ctx, nil, c)
		if errors.Is(err, rpctypes.ErrGRPCLeaderChanged) {
			return errAgain
		}
		result = reply.GetControl()
		return err
	})
	return result, err
}
