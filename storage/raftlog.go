package storage

import (
	"fmt"
	"math"
	"sync"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

type hardState struct{ term, vote, commit uint64 }

type position struct{ index, term uint64 }

type slot struct {
	entry *pb.Entry
	// start is the total size of all earlier entries, from an arbitrary origin. chunkStart is the same for their chunks alone.
	start, chunkStart uint64
}

// EntrySize includes the entry's chunk, so that every limit on a log also bounds its chunks.
func EntrySize(e *pb.Entry) uint64 {
	const framing = 24
	return uint64(len(e.Data)) + chunkSize(e) + framing
}

func chunkSize(e *pb.Entry) uint64 {
	c, _ := ChunkOf(e)
	return uint64(c.Size)
}

func (s slot) end() uint64      { return s.start + EntrySize(s.entry) }
func (s slot) chunkEnd() uint64 { return s.chunkStart + chunkSize(s.entry) }

// raftLog is one replica's Raft state. Only its commit index and its truncation
// run ahead of the journal, since losing either in a crash is harmless.
type raftLog struct {
	replica wire.ReplicaID

	mu        sync.RWMutex
	hard      hardState
	truncated position // zero while the replica is uninitialized
	slots     []slot
	// The log is truncated at the lower of allowed, which Truncate sets, and settled, the applied
	// index that would survive the loss of the newest commit (S4).
	allowed, settled uint64
	held             bool // truncation is paused while a stage is installed
}

func (l *raftLog) last() uint64 { return l.truncated.index + uint64(len(l.slots)) }

func (l *raftLog) slot(index uint64) slot { return l.slots[index-l.truncated.index-1] }

func (l *raftLog) term(index uint64) (uint64, error) {
	switch {
	case index < l.truncated.index:
		return 0, raft.ErrCompacted
	case index > l.last():
		return 0, raft.ErrUnavailable
	case index == l.truncated.index:
		return l.truncated.term, nil
	}
	return l.slot(index).entry.GetTerm(), nil
}

func (l *raftLog) holds(p position) bool {
	term, err := l.term(p.index)
	return err == nil && term == p.term
}

// append replaces the log from the first entry on. Nothing lowers the term or the commit index (L5).
func (l *raftLog) append(hard hardState, entries []*pb.Entry) error {
	for len(entries) > 0 && entries[0].GetIndex() <= l.truncated.index {
		entries = entries[1:]
	}
	if len(entries) > 0 {
		first := entries[0].GetIndex()
		if first > l.last()+1 || l.truncated.index == 0 {
			return fmt.Errorf("entry %d does not follow a log that ends at %d", first, l.last())
		}
		kept := first - l.truncated.index - 1
		clear(l.slots[kept:])
		l.slots = l.slots[:kept]
		for _, e := range entries {
			l.push(e)
		}
	}
	if hard.term > l.hard.term || hard.term == l.hard.term && hard.vote != 0 {
		l.hard.term, l.hard.vote = hard.term, hard.vote
	}
	l.hard.commit = min(max(l.hard.commit, hard.commit), l.last())
	return nil
}

func (l *raftLog) push(e *pb.Entry) {
	s := slot{entry: e}
	if n := len(l.slots); n > 0 {
		s.start, s.chunkStart = l.slots[n-1].end(), l.slots[n-1].chunkEnd()
	}
	l.slots = append(l.slots, s)
}

// ownBytes returns the size of the entries without their chunks, which is what a checkpoint stores.
func (l *raftLog) ownBytes() uint64 {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if len(l.slots) == 0 {
		return 0
	}
	first, last := l.slots[0], l.slots[len(l.slots)-1]
	return last.end() - first.start - (last.chunkEnd() - first.chunkStart)
}

// align makes the log agree with a state that is applied through p. It keeps a
// log that holds p (L1), and otherwise drops it whole (C3, L5).
func (l *raftLog) align(p position) {
	if !l.holds(p) {
		l.truncated, l.slots, l.hard.commit = p, nil, p.index
	}
	l.hard.commit = max(l.hard.commit, p.index)
	if p.term > l.hard.term {
		l.hard.term, l.hard.vote = p.term, 0
	}
}

// cut drops the entries through index, which is applied.
func (l *raftLog) cut(index uint64) {
	if index = min(index, l.last()); index <= l.truncated.index {
		return
	}
	n := index - l.truncated.index
	l.truncated = position{index, l.slot(index).entry.GetTerm()}
	l.hard.commit = max(l.hard.commit, index)
	clear(l.slots[:n])
	if l.slots = l.slots[n:]; len(l.slots) == 0 {
		l.slots = nil
	}
}

// settle notes that the state through applied would survive the loss of the newest commit.
func (l *raftLog) settle(applied uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.settled = applied
	l.trim()
}

func (l *raftLog) trim() {
	if !l.held {
		l.cut(min(l.allowed, l.settled))
	}
}

// hold pauses truncation while a state at index is installed. It returns false if the log is
// already truncated past index.
func (l *raftLog) hold(index uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held = index >= l.truncated.index
	return l.held
}

func (l *raftLog) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held, l.allowed = false, 0
}

// raftState is all that the raft bucket and the journal hold.
type raftState struct {
	salt uint64

	mu       sync.Mutex // held while a frame is applied, so that a checkpoint falls between two
	sequence uint64
	serial   uint64 // a lower bound for the state bucket's serial number, which detects an outdated store.db
	identity *wire.Identity
	logs     map[wire.RangeID]*raftLog
	// tombstones holds, by range, the lowest replica ID that may be created. Creating a replica raises
	// it permanently, so deleting one need not change it (L3, L4).
	tombstones map[uint64]uint64
}

// apply makes one change, whether it is new or replayed.
func (r *raftState) apply(op *wire.JournalOp, entries []*pb.Entry) error {
	id := wire.RangeID(op.RangeId)
	l := r.logs[id]
	r.serial = max(r.serial, op.Serial)
	switch {
	case op.Kind == wire.JournalOp_IDENTITY:
		r.identity = op.Identity
	case op.Kind == wire.JournalOp_CREATE:
		r.logs[id] = &raftLog{replica: wire.ReplicaID(op.ReplicaId)}
		r.tombstones[op.RangeId] = op.ReplicaId + 1
	case l == nil || uint64(l.replica) != op.ReplicaId: // A late write of a deleted replica.
	case op.Kind == wire.JournalOp_REMOVE:
		delete(r.logs, id)
	case op.Kind == wire.JournalOp_ABSORB:
		delete(r.logs, id)
		r.tombstones[op.RangeId] = math.MaxUint64
	default:
		l.mu.Lock()
		defer l.mu.Unlock()
		if op.Kind == wire.JournalOp_ALIGN {
			l.align(position{op.Index, op.Term})
		} else if err := l.append(hardState{op.Term, op.Vote, op.Commit}, entries); err != nil {
			return fmt.Errorf("range %d: %w", id, err)
		}
	}
	return nil
}

// admits returns nil if the replica may be created (L3, L4).
func (r *raftState) admits(id wire.RangeID, replica wire.ReplicaID) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.logs[id] != nil {
		return fmt.Errorf("range %d: %w", id, ErrExists)
	}
	if uint64(replica) < r.tombstones[uint64(id)] {
		return fmt.Errorf("range %d, replica %d: %w", id, replica, ErrDeleted)
	}
	return nil
}

func (r *raftState) log(id wire.RangeID) *raftLog {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.logs[id]
}
