package raftstore

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// applyRetry is the pause after an apply has failed for want of a record.
const applyRetry = 200 * time.Millisecond

// applier turns one group's committed entries into state, on its own goroutine.
// It can be paused, and loses nothing by that.
type applier struct {
	group   *group
	replica *Replica
	work    wait.Bell
	// obstacle says why the last attempt failed, and is nil if it did not.
	obstacle atomic.Pointer[string]

	// cancel and paused belong to the holder of the range's claim.
	cancel context.CancelFunc
	paused chan struct{}

	mu sync.Mutex
	// queue is bounded by raft, at maxApplyBytes.
	queue []*pb.Message
}

func (a *applier) push(m *pb.Message) {
	a.mu.Lock()
	a.queue = append(a.queue, m)
	a.mu.Unlock()
	a.work.Ring()
}

func (a *applier) resume() {
	ctx, cancel := context.WithCancel(a.replica.store.ctx)
	paused := make(chan struct{})
	a.cancel, a.paused = cancel, paused
	if !a.replica.store.spawn(func() { defer close(paused); a.run(ctx) }) {
		close(paused)
	}
}

func (a *applier) pause() {
	a.cancel()
	<-a.paused
}

func (a *applier) run(ctx context.Context) {
	reported := ""
	for ctx.Err() == nil {
		var retry <-chan time.Time
		if err := a.drain(ctx); err != nil && ctx.Err() == nil {
			if err.Error() != reported && a.replica.sound() {
				reported = err.Error()
				a.replica.log.Warn("cannot apply yet", "error", err)
			}
			a.obstacle.Store(new(strings.ToValidUTF8(err.Error(), "?")))
			retry = time.After(applyRetry)
		} else {
			a.obstacle.Store(nil)
		}
		work := a.work
		if retry != nil {
			work = nil
		}
		select {
		case <-work:
		case <-retry:
		case <-ctx.Done():
		}
	}
}

// drain applies all that is queued.
func (a *applier) drain(ctx context.Context) error {
	r := a.replica
	if !r.sound() {
		return ErrUnavailable
	}
	if err := r.open(ctx); err != nil {
		return err
	}
	a.mu.Lock()
	messages := a.queue
	a.mu.Unlock()
	if len(messages) == 0 {
		return nil
	}
	entries := slices.Clip(messages[0].Entries)
	for _, m := range messages[1:] {
		entries = append(entries, m.Entries...)
	}
	// An earlier attempt may have got part of the way.
	entries = entries[r.stored.View().State().AppliedIndex+1-entries[0].GetIndex():]
	for len(entries) > 0 {
		count, err := a.applyBatch(ctx, entries)
		if err != nil {
			return fmt.Errorf("entry %d: %w", entries[count].GetIndex(), err)
		}
		entries = entries[count:]
	}

	a.mu.Lock()
	if a.queue = a.queue[len(messages):]; len(a.queue) == 0 {
		a.queue = nil
	}
	a.mu.Unlock()
	state := r.stored.View().State()
	a.group.post(func() { a.group.tookEffect(state, messages) })
	return nil
}

// open builds the state machine's view of storage, if that is still to do.
func (r *Replica) open(ctx context.Context) error {
	view := r.stored.View()
	if view == nil || r.state.Load() != nil {
		return nil
	}
	state, err := statemachine.Open(ctx, view)
	if err != nil {
		return fmt.Errorf("open state: %w", err)
	}
	r.state.Store(state)
	r.store.watermark.NoteState(state)
	r.changed.Raise()
	r.store.announce(r.RangeID())
	return nil
}

// tookEffect tells the RawNode that the entries of messages are applied.
func (g *group) tookEffect(state *wire.RangeState, messages []*pb.Message) {
	g.applied, g.appliedTerm, g.desc = state.AppliedIndex, state.AppliedTerm, state.Desc
	for _, m := range messages {
		for _, response := range m.Responses {
			g.step(response)
		}
		if g.reign != nil && slices.ContainsFunc(m.Entries, func(e *pb.Entry) bool { return e.GetType() == pb.EntryConfChangeV2 }) {
			g.reign.changing = g.desc.Joint()
		}
	}
}

// logEntry is a committed entry, decoded.
type logEntry struct {
	*pb.Entry
	kind entryKind
	// proposal is nil unless somebody on this node waits for the entry.
	proposal *proposal
	commands *wire.Entry
	conf     *pb.ConfChangeV2
	// change is nil in the conf change that ends a joint one.
	change  *wire.ReplicaChange
	outcome outcome
}

func (r *Replica) decode(raw *pb.Entry) (*logEntry, error) {
	e, data := &logEntry{Entry: raw}, raw.Data
	if raw.GetType() == pb.EntryConfChangeV2 {
		e.kind, e.conf = kindChange, &pb.ConfChangeV2{}
		if err := proto.Unmarshal(data, e.conf); err != nil {
			return nil, err
		}
		data = e.conf.Context
	}
	if len(data) == 0 {
		return e, nil
	}
	kind, id, body, err := decodeEntry(data)
	if err != nil || (kind == kindChange) != (e.conf != nil) {
		return nil, errMalformedEntry
	}
	e.kind, e.proposal = kind, r.proposals.find(raw.GetTerm(), id)
	switch {
	case kind == kindChange:
		e.change = &wire.ReplicaChange{}
		err = proto.Unmarshal(body, e.change)
	case kind == kindCommands && e.proposal != nil:
		e.commands = e.proposal.commands
	case kind == kindCommands:
		e.commands = &wire.Entry{}
		err = proto.Unmarshal(body, e.commands)
	}
	return e, err
}

// solitary reports whether the entry needs a batch to itself.
func (e *logEntry) solitary() bool {
	return e.kind == kindCheck || e.kind == kindChange || e.kind == kindCommands && statemachine.Reshapes(e.commands)
}

// applyBatch applies some leading entries as one batch and returns how many.
// On an error it has applied none, and returns the position of the one at fault.
func (a *applier) applyBatch(ctx context.Context, entries []*pb.Entry) (int, error) {
	r := a.replica
	before := r.state.Load()
	batch := r.stored.Begin()
	machine := before.Begin(batch, r.neighbour)
	var applied []*logEntry
	for i, raw := range entries {
		e, err := r.decode(raw)
		if err != nil {
			return i, err
		}
		if e.solitary() && i > 0 {
			break
		}
		batch.Advance(e.GetIndex(), e.GetTerm())
		e.outcome.index = e.GetIndex()
		switch e.kind {
		case kindCommands:
			r.store.watermark.NoteAccessEpoch(e.commands.GetStamp().GetAccessEpoch())
			if e.outcome.results, err = machine.Apply(ctx, e.GetTerm(), e.commands, e.proposal != nil); err != nil {
				return i, err
			}
		case kindChange:
			e.outcome.err = applyChange(batch, before, e.change)
		case kindSkip:
			machine.SkipRevisions()
		default:
		}
		if applied = append(applied, e); e.solitary() {
			break
		}
	}
	machine.Close()
	last := applied[len(applied)-1]
	if last.kind == kindChange {
		// Once the change shows, a removed replica may be deleted. Forgetting in a
		// crash that it was committed would leave this one waiting for that vote.
		if err := r.stored.SyncCommit(ctx, last.GetIndex()); err != nil {
			return 0, err
		}
	}
	view, err := r.commit(ctx, batch, machine)
	if err != nil {
		return 0, err
	}

	if last.kind == kindCheck {
		r.checks.keep(view)
	} else if last.kind == kindChange && last.outcome.err == nil {
		a.group.post(func() {
			a.group.desc = view.State().Desc
			a.group.node.ApplyConfChange(last.conf)
		})
	}
	state := machine.State(view)
	r.state.Store(state)
	r.store.watermark.NoteState(state)
	r.changed.Raise()
	if view.State().Desc != before.Desc() {
		r.store.announce(r.RangeID())
	}
	for _, e := range applied {
		if e.proposal != nil {
			r.proposals.finish(e.proposal, e.outcome)
		}
	}
	r.proposals.outlived(last.GetTerm())
	return len(applied), nil
}

// applyChange returns the reason, the same on every replica, if it refuses the change.
func applyChange(batch *storage.Batch, before *statemachine.State, change *wire.ReplicaChange) error {
	desc := before.View().State().Desc
	if change == nil {
		if !desc.Joint() {
			return ErrChangeRefused
		}
		batch.SetDescriptor(leaveJoint(desc))
		return nil
	}
	if before.Locked() {
		return fmt.Errorf("%w: range %d is locked", ErrChangeRefused, desc.RangeId)
	}
	next, _, err := changeReplicas(desc, change)
	if err == nil {
		batch.SetDescriptor(next)
	}
	return err
}
