package keyspace

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// unlockTimeout is how long a batch waits for its range to be unlocked. Then the leader asks the coordinator for the
	// round's outcome, and refuses the batch, so that the writers look the range up again: it may have been merged away.
	unlockTimeout = 100 * time.Millisecond
	// deposedGrace is how long a write still waits for an answer from a leader that has been replaced.
	// After a leadership transfer the answer comes at once, but a node that hangs never sends one.
	deposedGrace = time.Second
)

// leaderClient takes proposals to one range's leader of one term. It proposes them
// if this node is that leader, and forwards them if not. A nil leaderClient stands
// for an unknown leader: submit, apply, commit and ask treat it as a refusal.
type leaderClient struct {
	rangeID wire.RangeID
	store   wire.StoreID
	term    uint64
	// replica is nil unless this node is the leader.
	replica Replica

	node   *node
	sender *sender
	oracle *oracleClient
	first  *rangeLeader

	// ordered batches the entries that need a stamp from the oracle, and unordered the rest. Those must
	// not queue behind ordered entries: one may be the outcome that unlocks the range.
	ordered, unordered batcher
	// locks batches the coordinator's locks for a remote leader. They are forwarded at once, to join the writes that wait there.
	locks batcher
	// resolving is set while resolveLock has a call in flight.
	resolving atomic.Bool

	// ctx ends when another leader, or none, is known.
	ctx    context.Context
	cancel context.CancelFunc
}

// leaderClientFactory holds what all leaderClients share.
type leaderClientFactory struct {
	node   *node
	oracle *oracleClient
	first  *rangeLeader
	// keyBudget and recordBudget bound the queues of all ranges together. They are
	// separate so that a flood of puts cannot keep leases from being renewed.
	keyBudget, recordBudget quota.Pool
	senders                 sync.Map // wire.StoreID to *sender
}

// open returns a client for store as the range's leader in term. It returns nil if store is this node, and its replica is gone.
func (f *leaderClientFactory) open(id wire.RangeID, store wire.StoreID, term uint64) *leaderClient {
	s, _ := f.senders.LoadOrStore(store, &sender{store: store, node: f.node, oracle: f.oracle})
	l := &leaderClient{rangeID: id, store: store, term: term, node: f.node, sender: s.(*sender), oracle: f.oracle, first: f.first}
	if store == f.node.id {
		if l.replica = f.node.replicas.Replica(id); l.replica == nil {
			return nil
		}
	}
	l.ordered.budget, l.unordered.budget, l.locks.budget = &f.keyBudget, &f.recordBudget, &f.recordBudget
	l.ctx, l.cancel = context.WithCancel(f.node.ctx)
	return l
}

func (l *leaderClient) close() {
	l.cancel()
	l.ordered.close()
	l.unordered.close()
	l.locks.close()
}

func (l *leaderClient) isLocal() bool { return l != nil && l.replica != nil }

// stillServes reports whether the local replica still serves as leader in l's term.
// If so, no repair has replaced its state with an older one.
func (l *leaderClient) stillServes() bool {
	return l.isLocal() && l.replica.Leadership() == raftstore.Leadership{Term: l.term, Leader: l.store, Serving: true}
}

// apply is like submit, but returns a refusal as an error.
func (l *leaderClient) apply(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	reply, err := l.submit(ctx, commands, control)
	if err != nil {
		return nil, err
	}
	return reply, refusalError(reply.Refusal)
}

// submit has the leader log commands, a control, or an empty entry if both are nil.
// After a refusal nothing was done. After an error the outcome is unknown.
func (l *leaderClient) submit(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	var q *batcher
	switch {
	case l == nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	case l.isLocal() && checkValues(ctx, l.replica, commands, control) != nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, ctx.Err()
	case !l.isLocal() && control.GetLock() != nil:
		q = &l.locks
	case statemachine.Ordered(&wire.Entry{Commands: commands, Control: control}):
		q = &l.ordered
	default:
		q = &l.unordered
	}
	// Only the leader stages a large ingest, of which a batch has at most one (I6).
	if i := slices.IndexFunc(commands, raftstore.NeedsChunk); i >= 0 && l.isLocal() {
		unpin := l.replica.Stage(commands[i])
		defer unpin()
	}
	p := newProposal(ctx, commands, control)
	l.dispatch(q, q.add(p))
	return p.wait()
}

// checkValues records in the commands or the control which of the values that they need are
// unreadable. All replicas then reach the same outcome, whatever each can read itself (K1).
func checkValues(ctx context.Context, leader Replica, commands []*wire.Command, control *wire.Control) error {
	if publication := control.GetPublish(); publication != nil {
		state, err := leader.State()
		if err != nil {
			return err
		}
		return state.CheckDirectory(ctx, publication)
	}
	for _, c := range commands {
		if !statemachine.NeedsValues(c) {
			continue
		}
		state, err := leader.State()
		if err == nil {
			err = state.CheckValues(ctx, c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// dispatch starts q's next batch on its way, if one is due. It does not block.
func (l *leaderClient) dispatch(q *batcher, ready readiness) {
	switch {
	case ready == notReady:
	case l.isLocal() && q == &l.ordered:
		l.dispatchOrdered(ready)
	case l.isLocal():
		l.propose(l.take(q))
	case q == &l.ordered && ready == readySmall:
		l.sender.add(l)
	default:
		if b := l.take(q); b != nil && !l.node.tasks.Go(func() { l.sender.forward([]*batch{b}) }) {
			b.refuse(wire.Failure_NOT_LEADER)
		}
	}
}

// dispatchOrdered has the local leader propose the next ordered batch, with a stamp if the store has split.
func (l *leaderClient) dispatchOrdered(ready readiness) {
	state, err := l.replica.State()
	switch {
	case err != nil:
		l.take(&l.ordered).refuse(wire.Failure_NOT_LEADER)
	case !state.Sharded():
		l.propose(l.take(&l.ordered))
	case state.Locked():
		if !l.node.tasks.Go(l.stampWhenUnlocked) {
			l.take(&l.ordered).refuse(wire.Failure_LOCKED)
		}
	case ready == readyLarge:
		l.oracle.join(l)
	default:
		l.sender.add(l)
	}
}

func (l *leaderClient) stampWhenUnlocked() {
	if awaitState(l.ctx, l.replica, unlockTimeout, func(s *statemachine.State) bool { return !s.Locked() }) == nil {
		l.resolveLock()
		l.take(&l.ordered).refuse(wire.Failure_LOCKED)
		return
	}
	l.oracle.join(l)
}

// take closes q's due batch, which may be nil, and dispatches the one after it.
func (l *leaderClient) take(q *batcher) *batch {
	b, next := q.take()
	if b != nil {
		b.to = l
	}
	l.dispatch(q, next)
	return b
}

// takeOrdered closes the ordered batch that is due at each of the clients.
func takeOrdered(clients []*leaderClient) []*batch {
	batches := make([]*batch, 0, len(clients))
	for _, l := range clients {
		if b := l.take(&l.ordered); b != nil {
			batches = append(batches, b)
		}
	}
	return batches
}

// propose hands b to the local replica's Raft group.
func (l *leaderClient) propose(b *batch) {
	if b == nil {
		return
	}
	if l.rangeID == wire.FirstRange {
		b.entry.LeaderTime = time.Since(l.node.started).Milliseconds() + 1
	}
	l.replica.Propose(l.term, b.entry, func(reply *wire.Results, err error) {
		switch {
		case err == nil:
			b.finish(reply, nil)
		case errors.Is(err, raftstore.ErrNotLeader) || errors.Is(err, raftstore.ErrBusy):
			// Raft is also busy during a leadership transfer, so refuse with NOT_LEADER, which the writers retry.
			b.refuse(wire.Failure_NOT_LEADER)
		default:
			b.finish(nil, unknownOutcome(l.ctx.Err() == nil))
		}
	})
}

// finish answers b's proposals and dispatches the next batch. Only the first call counts, and b may be nil.
func (b *batch) finish(reply *wire.Results, err error) {
	if b != nil && !b.finished.Swap(true) {
		b.to.dispatch(b.from, b.from.finish(b, reply, err))
	}
}

func (b *batch) refuse(why wire.Failure) { b.finish(&wire.Results{Refusal: why}, nil) }

func refuseAll(batches []*batch, why wire.Failure) {
	for _, b := range batches {
		b.refuse(why)
	}
}

// ask makes one call to a leader. It returns errRetry if no answer comes, so the call must be safe to repeat.
func ask[Request any, Reply interface{ GetRefusal() wire.Failure }](
	ctx context.Context, l *leaderClient, call rpc[Request, Reply], request Request,
) (reply Reply, _ error) {
	if l == nil {
		return reply, errRetry
	}
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	reply, err := call(limited, l.node, l.store, request)
	switch code := status.Code(err); {
	case err == nil:
		return reply, refusalError(reply.GetRefusal())
	case ctx.Err() != nil && !errors.Is(err, errRetry):
		return reply, ctx.Err()
	case limited.Err() != nil || code == codes.Unavailable || code == codes.Canceled || code == codes.DeadlineExceeded:
		return reply, errRetry
	}
	return reply, err
}

// commit calls the coordinator on range 1's leader. Unlike ask, it returns errRetry only after a definite refusal.
func (l *leaderClient) commit(ctx context.Context, request *wire.CommitRequest) (*wire.Results, error) {
	if l == nil {
		return nil, errRetry
	}
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer l.whenDeposed(limited, cancel)()
	reply, err := commitRPC(limited, l.node, l.store, request)
	switch {
	case err == nil:
		return reply, refusalError(reply.Refusal)
	case errors.Is(err, errRetry):
		return nil, err
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	return nil, unknownOutcome(errors.Is(limited.Err(), context.DeadlineExceeded))
}

// whenDeposed calls giveUp once the leader has been gone for deposedGrace, unless ctx ends first.
func (l *leaderClient) whenDeposed(ctx context.Context, giveUp func()) (stop func() bool) {
	return context.AfterFunc(l.ctx, func() {
		if wait.Sleep(ctx, deposedGrace) || l.node.ctx.Err() != nil {
			giveUp()
		}
	})
}

// resolveLock asks the coordinator, in the background, for the outcome of the round that has locked the range,
// and logs that outcome. After a failure the range stays locked, and resolveLock is called again later.
func (l *leaderClient) resolveLock() {
	state, err := l.replica.State()
	if err != nil || !state.Locked() || l.resolving.Swap(true) {
		return
	}
	l.node.tasks.Go(func() {
		defer l.resolving.Store(false)
		answer, err := ask(l.ctx, l.first.client.Load(), resolveRPC, &wire.ResolveRequest{Round: state.Lock(), Desc: state.Desc()})
		if err == nil && answer.Outcome != nil {
			_, _ = l.submit(l.ctx, nil, &wire.Control{Kind: &wire.Control_Outcome{Outcome: answer.Outcome}})
		}
	})
}
