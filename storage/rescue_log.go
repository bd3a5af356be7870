package storage

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// readDamagedFile returns a file's contents, with zeros where the disk cannot read, or nil if there is no such file.
func readDamagedFile(path string) (data []byte, whole bool, _ error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	size, err := f.Seek(0, io.SeekEnd)
	data, whole = make([]byte, size), true
	for at := int64(0); at < size; at += diskBlock {
		if _, err := f.ReadAt(data[at:min(at+diskBlock, size)], at); err != nil {
			whole = false
		}
	}
	return data, whole, errors.Join(err, f.Close())
}

// replayedLog is the Raft state that can still be read from a damaged checkpoint and journal.
type replayedLog struct {
	*raftState
	damaged damagedEntries
	// incomplete means that whole writes may be missing, of any range.
	incomplete bool
}

// replayDamaged applies every frame that can be read, past those that cannot.
func replayDamaged(inv *inventory, files [2][]byte) *replayedLog {
	stored := inv.raft
	if stored == nil {
		stored = &wire.StoredRaft{Salt: saltOf(files)}
	}
	r := &replayedLog{damaged: damagedEntries{}, incomplete: inv.raft == nil}
	r.raftState = restore(stored, inv.entries, r.damaged)
	frames, err := r.frames(files)
	r.incomplete = r.incomplete || err != nil
	corrector := newCorrector()
	for _, f := range frames {
		if f.sequence <= r.sequence {
			continue
		}
		requests, ok := f.decode(corrector, r.damaged, inv.appliedBy)
		r.incomplete = r.incomplete || !ok || f.sequence != r.sequence+1
		for _, q := range requests {
			if state := inv.stateOf(wire.RangeID(q.op.RangeId), wire.ReplicaID(q.op.ReplicaId)); state != nil && len(q.entries) > 0 {
				r.bridge(wire.ReplicaID(q.op.ReplicaId), state, q.entries[0])
			}
			r.incomplete = r.apply(q.op, q.entries) != nil || r.incomplete
		}
		r.sequence = f.sequence
	}
	r.incomplete = r.incomplete || inv.numbers[serialPrefix] < r.serial
	return r
}

func saltOf(files [2][]byte) uint64 {
	for _, data := range files {
		if len(data) >= frameHeaderSize && validFrameHeader(data) {
			return le.Uint64(data[saltAt:])
		}
	}
	return randomID()
}

// logOf returns a replica's log, and creates it if the write that created it is lost. It returns
// nil for a deleted replica.
func (r *replayedLog) logOf(id wire.RangeID, replica wire.ReplicaID) *raftLog {
	if r.tombstones[uint64(id)] <= uint64(replica) {
		_ = r.apply(logOp(wire.JournalOp_CREATE, id, replica), nil) // Only an append can fail.
	}
	if l := r.logs[id]; l != nil && l.replica == replica {
		return l
	}
	return nil
}

// bridge fills the gap between the end of a log and next with entries that are marked damaged.
func (r *replayedLog) bridge(replica wire.ReplicaID, state *wire.RangeState, next *pb.Entry) {
	const longest = 1 << 20 // A longer gap means that the lost write was a snapshot, not entries.
	l := r.logOf(state.Desc.ID(), replica)
	if l == nil || l.last() > 0 && next.GetIndex() <= l.last()+1 {
		return
	}
	if l.last() < state.AppliedIndex {
		l.align(position{state.AppliedIndex, state.AppliedTerm})
	}
	for l.last()+1 < next.GetIndex() && next.GetIndex()-l.last() < longest {
		e := &pb.Entry{Index: new(l.last() + 1), Term: next.Term}
		r.damaged[e] = true
		l.push(e)
	}
}

// mayChangeReplicas reports whether an entry that was not applied is, or may have been, a change of replicas.
func (r *replayedLog) mayChangeReplicas(inv *inventory) bool {
	for id, l := range r.logs {
		applied := inv.stateOf(id, l.replica).GetAppliedIndex()
		if slices.ContainsFunc(l.slots, func(s slot) bool {
			return s.entry.GetIndex() > applied && (s.entry.GetType() != pb.EntryNormal || r.damaged[s.entry] && s.entry.Type == nil)
		}) {
			return true
		}
	}
	return false
}

// reconcile makes a replica's log agree with its state and hold no damaged entry. It reports whether entries after the applied one may be
// lost.
func (r *replayedLog) reconcile(stored *wire.StoredRange, sole bool) (lost bool) {
	l := r.logOf(stored.State.Desc.ID(), wire.ReplicaID(stored.ReplicaId))
	if l == nil {
		return false
	}
	applied := position{stored.State.AppliedIndex, stored.State.AppliedTerm}
	lost = r.incomplete || applied.index < l.truncated.index
	l.align(applied)
	l.cut(applied.index)
	for i, s := range l.slots {
		if !r.damaged[s.entry] {
			continue
		}
		if lost = true; !sole { // End the log here. Another replica may hold the true entry, and Raft would not notice a substitute.
			l.slots = l.slots[:i]
			break
		}
		s.entry.Type = pb.EntryNormal.Enum() // With no data it does nothing, and the later entries still apply.
	}
	l.hard.commit = min(l.hard.commit, l.last())
	if r.incomplete { // Skip every term in which the replica may have cast a vote that is now lost.
		const unseenTerms = 1000
		l.hard.term, l.hard.vote = l.hard.term+unseenTerms, 0
	}
	return lost
}
