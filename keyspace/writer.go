package keyspace

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// errCrossRange means that no single range can apply a command, so it was not proposed.
var errCrossRange = errors.New("the command needs several ranges")

// writer takes commands to the range that owns them, or to the coordinator if several do.
type writer struct {
	node      *node
	router    *router
	revisions *revisionTracker
	records   *recordCache
	admission *admission
}

// Submit applies a command with no check of permissions. A client's command,
// which is one with an access epoch, waits for the cluster to open.
// If the command fails, its result comes with the error.
func (w *writer) Submit(ctx context.Context, c *wire.Command) (*wire.Result, error) {
	results, err := w.SubmitAll(ctx, []*wire.Command{c})
	if err != nil {
		return nil, err
	}
	if c.GetCompact() != nil || c.GetAuth() != nil || c.GetAlarm() != nil {
		// Refresh the cached records, so that even a serializable request to this node sees the change. An
		// error is ignored, since the command has already succeeded.
		_, _ = w.records.Access(ctx, true)
	}
	return results[0], statemachine.Err(results[0])
}

// SubmitAll is like Submit, but leaves the commands' failures in their results. If there are several, all must belong in range 1.
func (w *writer) SubmitAll(ctx context.Context, commands []*wire.Command) ([]*wire.Result, error) {
	if len(commands) == 0 {
		return nil, nil
	}
	fromClient := commands[0].AccessEpoch != 0
	if fromClient {
		if err := w.records.WaitOpen(ctx); err != nil {
			return nil, err
		}
	}
	admitted, err := w.admission.admit(ctx, commands)
	if err != nil {
		return nil, err
	}
	defer w.admission.release(admitted)
	if fromClient && !statemachine.TouchesKeys(commands[0]) {
		if err := w.revisions.refresh(ctx); err != nil {
			return nil, err
		}
	}
	// Take the revision for the reply's header before the write: at a later revision, a renewed lease may already be revoked.
	shown := w.revisions.shown.Load()
	results, err := w.writeInRange(ctx, commands)
	if errors.Is(err, errCrossRange) && commands[0].GetIngest() == nil { // Ingest cuts its puts instead.
		results, err = make([]*wire.Result, len(commands)), nil
	}
	if err == nil && slices.ContainsFunc(results, needsCoordinator) {
		err = w.writeAcrossRanges(ctx, commands, results)
	}
	if err != nil {
		return nil, err
	}
	for i, result := range results {
		if !statemachine.TouchesKeys(commands[i]) {
			// The result has range 1's own revision, which falls behind the store's while that range is idle.
			result.Revision = max(result.Revision, shown)
		}
		w.revisions.show(result.Revision)
	}
	return results, nil
}

// writeInRange proposes commands to the range that owns the first one's keys, or returns errCrossRange.
func (w *writer) writeInRange(ctx context.Context, commands []*wire.Command) (results []*wire.Result, err error) {
	key := statemachine.FirstKey(commands[0])
	err = w.router.retry(ctx, key, requestTimeout, func(ctx context.Context) error {
		r := w.router.find(key)
		if r != nil && (!statemachine.Owns(r.desc, commands[0]) || w.isNewLease(r, commands[0].GetPut())) {
			return errCrossRange
		}
		reply, err := r.leader().apply(ctx, commands, nil)
		if err != nil {
			return err
		}
		if results = reply.Results; results[0].Failure == wire.Failure_WRONG_RANGE || results[0].Failure == wire.Failure_LOCKED {
			return errRetry
		}
		return nil
	})
	return results, err
}

// isNewLease reports whether the local replica shows that the put's lease is not
// yet registered for the range. Registering it involves range 1 too.
func (w *writer) isNewLease(r *route, put *pb.PutRequest) bool {
	if put.GetLease() == 0 || r.id == wire.FirstRange {
		return false
	}
	_, state := w.node.local(r.id)
	return state != nil && !state.Registered(put.Lease, put.Key)
}

// needsCoordinator reports whether a cross-range commit must still apply a command.
// The result is nil for a command that has not been tried.
func needsCoordinator(result *wire.Result) bool {
	switch result.GetFailure() {
	case wire.Failure_WRONG_RANGE, wire.Failure_LEASE_UNREGISTERED, wire.Failure_LEASE_SPANS_RANGES, wire.Failure_ABORTED:
		return true
	}
	return result == nil
}

// writeAcrossRanges sends the coordinator the commands that need it, and replaces their results.
func (w *writer) writeAcrossRanges(ctx context.Context, commands []*wire.Command, results []*wire.Result) error {
	return w.router.retry(ctx, nil, requestTimeout, func(ctx context.Context) error {
		request := &wire.CommitRequest{}
		var positions []int
		for i, result := range results {
			if needsCoordinator(result) {
				request.Commands, positions = append(request.Commands, commands[i]), append(positions, i)
			}
		}
		reply, err := w.router.firstLeader().commit(ctx, request)
		if err != nil {
			return err
		}
		for i, result := range reply.Results {
			results[positions[i]] = result
		}
		if slices.ContainsFunc(results, needsCoordinator) {
			return errRetry
		}
		return nil
	})
}
