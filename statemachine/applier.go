package statemachine

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Applier applies log entries to one storage batch. It is for one goroutine.
type Applier struct {
	// state is the next State in the making. Its view is still the old one, so
	// the applier reads keys and values from the batch.
	state     State
	batch     *storage.Batch
	desc      *wire.Descriptor
	neighbour func(context.Context, wire.RangeID) (*State, error)

	// now is the revision that the current command reads at and shows if it
	// changes nothing, and next the one that its changes take.
	now, next int64
	// undone is true if a command that may have been acknowledged has failed on an operator's word.
	undone bool

	splitOff *wire.Descriptor
	absorbed wire.RangeID
}

// Begin starts on the entries that follow s, in a batch begun at s's view.
// neighbour returns this node's state of the range that a merge absorbs.
// Calls on one State must not be concurrent.
func (s *State) Begin(b *storage.Batch, neighbour func(context.Context, wire.RangeID) (*State, error)) *Applier {
	a := &Applier{state: *s, batch: b, desc: s.view.State().Desc, neighbour: neighbour}
	a.state.header = proto.CloneOf(s.header)
	a.state.attached.freeze()
	a.state.leases.freeze()
	return a
}

// Apply applies one entry that was logged in term. It returns results only if
// they are wanted. An error is trouble in reading this replica: the batch must
// be dropped, and the entry applied again.
func (a *Applier) Apply(ctx context.Context, term uint64, e *wire.Entry, wantResults bool) (*wire.Results, error) {
	if refusal := a.admit(e); refusal != wire.Failure_NO_FAILURE {
		return &wire.Results{Refusal: refusal}, nil
	}
	a.advanceLeaseClock(term, e.LeaderTime)
	lock := e.Control.GetLock()
	if e.Control != nil && lock == nil {
		return a.control(ctx, term, e.Control)
	}

	var reply *wire.Results
	results := make([]wire.Result, 1)
	if wantResults {
		reply = &wire.Results{Results: make([]*wire.Result, len(e.Commands))}
		results = make([]wire.Result, len(e.Commands))
	}
	prefetched := 0
	for i, c := range e.Commands {
		if i == prefetched {
			prefetched += a.prefetch(e.Commands[i:])
		}
		res := &results[i%len(results)]
		if wantResults {
			reply.Results[i] = res
		}
		a.number(e, i)
		res.Failure, res.Revision = wire.Failure_NO_FAILURE, a.now
		if c.AccessEpoch != 0 && c.AccessEpoch < a.accessEpoch(term, e, c) {
			res.Failure = wire.Failure_STALE_ACCESS
			continue
		}
		if err := a.applyCommand(ctx, term, c, wantResults, res); err != nil {
			return nil, err
		}
	}
	if lock != nil {
		a.sharding().Lock = lock
		if wantResults {
			reply.Control = &wire.ControlResult{Desc: a.desc}
		}
	}
	return reply, nil
}

// Close writes the header into the batch, which the caller then commits.
func (a *Applier) Close() {
	if a.undone && !a.state.header.Sharding.GetSharded() {
		// The writes after it have moved down a revision, so watchers must list again.
		a.SkipRevisions()
	}
	a.batch.SetMachine(encode(a.state.header))
}

// State returns the state after the applied entries, given the committed batch's view.
func (a *Applier) State(view *storage.View) *State {
	s := a.state
	s.view = view
	return &s
}

func (a *Applier) applyCommand(ctx context.Context, term uint64, c *wire.Command, wantReply bool, res *wire.Result) error {
	if !Owns(a.desc, c) {
		res.Failure = wire.Failure_WRONG_RANGE
		return nil
	}
	var err error
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		if p := op.Put; p.IgnoreValue || p.IgnoreLease || p.PrevKv && (wantReply || c.MaxReplyBytes > 0) {
			return a.evaluate(ctx, c, wantReply, res)
		}
		err = a.plainPut(op.Put, res)
	case *wire.Command_DeleteRange, *wire.Command_Txn:
		return a.evaluate(ctx, c, wantReply, res)
	case *wire.Command_Compact:
		err = a.compact(op.Compact.Revision)
	case *wire.Command_Sweep:
		a.sweep(op.Sweep.Target)
	case *wire.Command_MarkLost:
		a.markLost(op.MarkLost)
	case *wire.Command_GrantLease:
		a.grantLease(op.GrantLease, res)
	case *wire.Command_RenewLeases:
		a.renewLeases(op.RenewLeases.Ids, res)
	case *wire.Command_RevokeLease:
		a.revokeLease(term, op.RevokeLease, res)
	case *wire.Command_Auth:
		edit := editAccess(a.state.access, term)
		if res.Failure = edit.auth(op.Auth); res.Failure == wire.Failure_NO_FAILURE {
			res.Failure = a.saveAccess(edit)
		}
	case *wire.Command_Alarm:
		edit := editAccess(a.state.access, term)
		res.Alarm = edit.alarm(op.Alarm)
		res.Failure = a.saveAccess(edit)
	case *wire.Command_RegisterMember:
		a.registerMember(op.RegisterMember)
	case *wire.Command_SetMemberState:
		res.Failure = a.setMemberState(op.SetMemberState)
	case *wire.Command_OpenCluster:
		a.editCluster(func(c *wire.Cluster) { c.Open = true })
	case *wire.Command_DefaultReplicas:
		a.editCluster(func(c *wire.Cluster) { c.DefaultReplicas = op.DefaultReplicas })
	default:
		res.Failure = wire.Failure_UNKNOWN_COMMAND
	}
	if err != nil {
		return fail(res, err)
	}
	return nil
}

// Owns reports whether c belongs in the range.
func Owns(desc *wire.Descriptor, c *wire.Command) bool {
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		return desc.Contains(op.Put.Key)
	case *wire.Command_DeleteRange:
		return covers(desc, op.DeleteRange.Key, op.DeleteRange.RangeEnd)
	case *wire.Command_Txn:
		for key, rangeEnd := range TxnSpans(op.Txn) {
			if !covers(desc, key, rangeEnd) {
				return false
			}
		}
		return true
	case *wire.Command_MarkLost:
		return desc.Contains(op.MarkLost.Key)
	case *wire.Command_Sweep:
		return true
	}
	return desc.ID() == wire.FirstRange
}

func covers(desc *wire.Descriptor, key, rangeEnd []byte) bool {
	if len(rangeEnd) == 0 {
		return desc.Contains(key)
	}
	span := SpanOf(key, rangeEnd)
	return desc.Covers(span.Start, span.End)
}

// plainPut is what evaluate does for a put that needs nothing of the old key,
// in one descent of the tree.
func (a *Applier) plainPut(p *pb.PutRequest, res *wire.Result) error {
	if p.Lease != 0 {
		if f := a.checkLease(p.Lease, p.Key); f != wire.Failure_NO_FAILURE {
			return failureErrors[f]
		}
	}
	a.put(treeKey(p.Key), p.Value, p.Lease, a.next, 0)
	res.Revision = a.next
	return nil
}

func (a *Applier) evaluate(ctx context.Context, c *wire.Command, wantReply bool, res *wire.Result) error {
	values := &commandValues{batch: a.batch, command: c}
	changes, err := Evaluation{
		Source:     &Reader{index: a.batch.Index(), values: values, revision: a.now, compacted: a.state.Compacted()},
		Next:       a.next,
		CheckLease: a.checkLease,
		skipReply:  !wantReply,
	}.Run(ctx, c, res)
	if unlisted, ok := errors.AsType[*unlistedError](err); ok {
		return unlisted.record.Suspend(unlisted.need)
	} else if err != nil {
		return err
	}
	a.undone = a.undone || values.lossAccepted && res.Failure == wire.Failure_VALUE_LOST
	a.write(changes)
	return nil
}
