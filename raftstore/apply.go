package raftstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// applyRetry is the pause after an apply has failed, as when it needs a damaged record.
const applyRetry = 200 * time.Millisecond

// applier turns one group's committed entries into state, on its own goroutine.
// While it is paused, entries stay in its queue.
type applier struct {
	group   *group
	replica *Replica
	work    wait.Bell
	// lastError says why the last attempt failed. It is nil after a success.
	lastError atomic.Pointer[string]

	// Only the holder of the range lock uses cancel and paused.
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
	if !a.replica.store.tasks.Go(func() { defer close(paused); a.run(ctx) }) {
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
		err := a.drain(ctx)
		if err == nil || ctx.Err() != nil {
			a.lastError.Store(nil)
			select {
			case <-a.work:
			case <-ctx.Done():
			}
			continue
		}
		if err.Error() != reported && !a.replica.quarantined() {
			reported = err.Error()
			a.replica.log.Warn("cannot apply yet", "error", err)
		}
		a.lastError.Store(new(strings.ToValidUTF8(err.Error(), "?")))
		wait.Sleep(ctx, applyRetry)
	}
}

// drain applies all that is queued.
func (a *applier) drain(ctx context.Context) error {
	r := a.replica
	if r.quarantined() {
		return ErrUnavailable
	}
	if err := a.openState(ctx); err != nil {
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
	// Skip the entries that an earlier call applied before it failed or was paused.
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
	a.group.post(func() { a.group.ackApplied(state, messages) })
	return nil
}

// openState loads the state machine from storage, unless it is loaded or the replica is uninitialized.
func (a *applier) openState(ctx context.Context) error {
	r := a.replica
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
	r.announce()
	return nil
}

// applyBatch applies a prefix of entries as one batch, and returns the prefix's length.
// On an error it has applied nothing, and returns the position of the entry that failed.
func (a *applier) applyBatch(ctx context.Context, entries []*pb.Entry) (int, error) {
	r := a.replica
	before := r.state.Load()
	batch := r.stored.Begin()
	machine := before.Begin(batch, a.mergeSource)
	var applied []*logEntry
	for i, raw := range entries {
		e, err := decodeEntry(raw, &r.proposals)
		if err != nil {
			return i, err
		}
		if e.needsOwnBatch() && i > 0 {
			break
		}
		batch.Advance(e.GetIndex(), e.GetTerm())
		machine.SkipRevisionsIfDue()
		e.outcome.index = e.GetIndex()
		if e.chunk.Exists() {
			if err := a.loadChunk(ctx, batch, e); err != nil {
				return i, err
			}
		}
		switch e.kind {
		case kindCommands:
			r.store.watermark.noteAccessEpoch(e.commands.GetStamp().GetAccessEpoch())
			if e.outcome.results, err = machine.Apply(ctx, e.GetTerm(), e.commands, e.proposal != nil); err != nil {
				return i, err
			}
		case kindChange:
			e.outcome.err = applyChange(batch, before, e.change)
		case kindSkip:
			machine.SkipRevisions()
		}
		if applied = append(applied, e); e.needsOwnBatch() {
			break
		}
	}
	machine.Close()
	last := applied[len(applied)-1]
	if last.kind == kindChange {
		// Sync the commit index first. Once the change is visible, a removed replica may be deleted. If a crash then
		// set the commit index back, this replica would wait for ever for the deleted replica's vote.
		if err := r.stored.SyncCommit(ctx, last.GetIndex()); err != nil {
			return 0, err
		}
	}
	view, err := a.commit(ctx, batch, machine)
	if err != nil {
		return 0, err
	}

	if last.kind == kindCheck {
		r.addCheck(view)
	} else if last.kind == kindChange && last.outcome.err == nil {
		a.group.post(func() {
			a.group.log.desc = view.State().Desc
			a.group.node.ApplyConfChange(last.conf)
		})
	}
	state := machine.State(view)
	r.state.Store(state)
	r.store.watermark.NoteState(state)
	r.changed.Raise()
	if view.State().Desc != before.Desc() {
		r.store.changes.add(r.RangeID())
	}
	for _, e := range applied {
		if e.proposal != nil {
			r.proposals.finish(e.proposal, e.outcome)
		}
	}
	r.proposals.rejectBefore(last.GetTerm())
	return len(applied), nil
}

// applyChange changes the descriptor, or returns why not. It is deterministic. A nil change leaves a joint configuration.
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

// commit commits an apply batch. A split or a merge also changes the range on
// the right, whose group must be stopped meanwhile (L7, L8).
func (a *applier) commit(ctx context.Context, batch *storage.Batch, machine *statemachine.Applier) (view *storage.View, err error) {
	splitOff := machine.SplitOff()
	right := max(splitOff.ID(), machine.Absorbed())
	if right == 0 {
		return batch.Commit(ctx)
	}
	s := a.replica.store
	err = s.lockAndRestart(ctx, right, preemptHolder, func() (err error) {
		view, err = batch.Commit(ctx)
		if absorbed := s.Replica(machine.Absorbed()); err == nil && absorbed != nil {
			state := absorbed.state.Load()
			absorbed.proposals.merged.Store(state != nil && state.Locked())
		}
		return err
	})
	if err == nil && splitOff != nil {
		// The left range's leader campaigns at once, so that the new range need not wait for an election
		// timeout. The others campaign a little later, since leadership may have moved during the split.
		leads := a.replica.Leadership().Leader == s.id
		s.scheduler.post(func() {
			if g := s.scheduler.groups[right]; g != nil && leads {
				g.campaignAfter(0, campaignStagger, campaignRounds)
			} else if g != nil {
				g.campaignStaggered(2*campaignStagger, 0)
			}
		})
	}
	return view, err
}

// mergeSource returns the state of the local replica that a merge is about to absorb. If that replica is missing or
// quarantined, this one quarantines itself too, so that it pulls the merged range from a peer.
func (a *applier) mergeSource(ctx context.Context, id wire.RangeID) (*statemachine.State, error) {
	right := a.replica.store.Replica(id)
	if right != nil && right.stored.Suspended() != nil {
		return nil, ErrUnavailable // Retry without a quarantine: the read error that suspended right may be transient.
	}
	if right == nil || right.stored.View() == nil || right.quarantined() {
		reason := fmt.Sprintf("range %d, which it must absorb, is missing or quarantined on this node", id)
		return nil, errors.Join(errors.New(reason), a.replica.stored.Quarantine(reason))
	}
	if state := right.state.Load(); state != nil {
		return state, nil
	}
	return statemachine.Open(ctx, right.stored.View())
}
