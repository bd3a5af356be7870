package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/flotilla-kv/flotilla/wire"
)

// init brings the store from any crash to a state that meets L2 (L1). It starts
// the journal; the caller starts the flusher.
func (s *Engine) init() error {
	if err := s.createIfUnused(); err != nil {
		return err
	}
	inv, err := s.loadFile()
	if errors.Is(err, errBadPage) || errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %w", ErrUnreadable, err)
	} else if err != nil {
		return err
	}
	var files [2][]byte
	for i, name := range journalNames {
		if files[i], err = readFile(s.dir.path(name)); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EIO) {
			return fmt.Errorf("%w: %w", ErrUnreadable, err)
		} else if err != nil {
			return err
		}
	}
	raft, tail, ops, err := recoverRaft(inv, files)
	if err != nil {
		return err
	}
	s.raft, s.recovered = raft, raft.sequence
	s.identity.Store(raft.identity)
	// Only a store that has proved readable has its file replaced. Without room, the flusher does that later.
	var waiting error
	if s.file.remains != nil {
		if waiting = s.salvager.replace(); waiting != nil && !isFull(waiting) {
			return waiting
		}
	}
	if err := s.file.upgrade(); err != nil {
		return errors.Join(err, waiting)
	}
	if tail.torn != nil {
		folder, err := s.dir.keepFrame(tail.torn.data)
		if err != nil { // A full disk must not stop the start (K2).
			folder = "nowhere: " + err.Error()
		}
		s.log.Warn("the journal's last write is incomplete, and was dropped; after a power cut that is normal, "+
			"but otherwise the disk may have damaged acknowledged writes", "write", tail.torn.sequence, "kept_in", folder)
	}
	if err := s.journal.open(files, tail); err != nil {
		return err
	}
	s.running.Go(s.journal.run)
	// The ops rest on the newest commit, so another must follow it first (S4). If the
	// disk is too full for that, their serial number at least exposes a fall back.
	if len(ops) > 0 && waiting == nil {
		if err := s.file.commit(stateBatch{}); err != nil && !isFull(err) {
			return err
		}
	}
	for _, op := range ops {
		op.Serial = inv.numbers[serialPrefix]
	}
	if err := s.journal.do(ops...); err != nil {
		return err
	}
	s.adopt(inv)
	// Otherwise free pages that are too scattered for the next writes would count as room after a start.
	s.pending.recent = inv.recent
	return nil
}

func (s *Engine) createIfUnused() error {
	unused, err := s.dir.unused()
	if err != nil || !unused {
		return err
	}
	l, err := newLoader(s.disk, s.dir)
	if err != nil {
		return err
	}
	return errors.Join(l.complete(nil), l.file.close())
}

// readAttempts is how often a read is tried before its failure counts as damage.
const readAttempts = 3

func readFile(path string) (data []byte, err error) {
	for range readAttempts {
		if data, err = os.ReadFile(path); !errors.Is(err, syscall.EIO) {
			break
		}
	}
	return data, err
}

// loadFile opens and reads the store's file, or what is left of it. It changes nothing.
func (s *Engine) loadFile() (inv *inventory, err error) {
	if err := s.dir.remove(copyName); err != nil {
		return nil, err
	}
	if s.file, err = openFile(s.disk, s.dir.path(storeName)); err != nil {
		return nil, err
	}
	if inv, err = load(s.file); errors.Is(err, errBadPage) && s.file.refresh() == nil { // The fault may have passed.
		inv, err = load(s.file)
	}
	if !errors.Is(err, errBadPage) {
		return inv, err
	}
	if err := s.salvager.examine(err); err != nil {
		return nil, err
	}
	if inv, err = s.file.remains.inventory(true); err != nil {
		return nil, err
	}
	return inv, checkFormat(inv.numbers[formatPrefix])
}

// stateOf returns the stored state of a replica, or nil. The state of an earlier
// replica of the range is not this one's: its deletion had yet to be flushed.
func (inv *inventory) stateOf(id wire.RangeID, replica wire.ReplicaID) *wire.RangeState {
	if r := inv.ranges[id]; r != nil && r.ReplicaId == uint64(replica) {
		return r.State
	}
	return nil
}

func (inv *inventory) appliedBy(op *wire.JournalOp) uint64 {
	return inv.stateOf(wire.RangeID(op.RangeId), wire.ReplicaID(op.ReplicaId)).GetAppliedIndex()
}

// recoverRaft returns the Raft state, where the journal goes on, and the writes
// that finish an interrupted step. Its error is ErrUnreadable.
func recoverRaft(inv *inventory, files [2][]byte) (raft *raftState, t tail, ops []*wire.JournalOp, err error) {
	if err := inv.check(); err != nil {
		return nil, t, nil, err
	}
	damaged := damagedEntries{}
	raft = restore(inv.raft, inv.entries, damaged)
	if t, err = raft.replay(files, damaged, inv.appliedBy); err == nil {
		ops, err = reconcile(raft, inv, damaged)
	}
	return raft, t, ops, err
}

// reconcile returns the writes that make each log agree with its replica's
// state (L1), and drops the damaged entries that the state has made needless.
func reconcile(raft *raftState, inv *inventory, damaged damagedEntries) ([]*wire.JournalOp, error) {
	if inv.numbers[serialPrefix] < raft.serial {
		return nil, fmt.Errorf("%w: %s is older than the journal", ErrUnreadable, storeName)
	}
	var ops []*wire.JournalOp
	for id, l := range raft.logs {
		state := inv.stateOf(id, l.replica)
		if state == nil {
			if l.truncated.index > 0 {
				ops = append(ops, logOp(wire.JournalOp_ABSORB, id, l.replica))
			}
			continue
		}
		applied := position{state.AppliedIndex, state.AppliedTerm}
		if applied.index < l.truncated.index {
			return nil, fmt.Errorf("%w: range %d has applied entry %d, but its log starts after %d", ErrUnreadable, id, applied.index, l.truncated.index)
		}
		if !l.holds(applied) || l.hard.commit < applied.index || l.hard.term < applied.term {
			ops = append(ops, alignOp(l.replica, state))
		}
		if !l.holds(applied) {
			continue
		}
		for index := l.last(); index > l.truncated.index; index-- {
			if !damaged[l.slot(index).entry] {
				continue
			}
			if index > applied.index {
				return nil, fmt.Errorf("%w: entry %d of range %d is damaged and was not applied", ErrUnreadable, index, id)
			}
			l.cut(index)
		}
	}
	return ops, nil
}

// adopt makes the replicas, checks each against its tally (A7), and removes what none of them owns.
func (s *Engine) adopt(inv *inventory) {
	f := s.flusher
	f.ranges, f.graves = inv.sealed, inv.graves
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serial = inv.numbers[serialPrefix]
	f.newest = progress{serial: s.serial, applied: map[*raftLog]uint64{}, sequence: inv.raft.Sequence}
	s.raft.mu.Lock()
	for id, l := range s.raft.logs {
		s.replicas[id] = s.newReplica(id, l)
	}
	s.raft.mu.Unlock()
	removed := inv.ownerless
	for id, stored := range inv.ranges {
		r, tree := s.replicas[id], stored.index.Tree()
		if r == nil || inv.stateOf(id, r.ID()) == nil {
			removed = removals(removed, id, tree.View, "", "")
			f.takenRanges[id] = rangeWrite(id, nil)
			continue
		}
		r.latest = &View{replica: r, state: stored.State, tree: tree, serial: s.serial, tally: Tally{stored.Versions, stored.Sum}, loadedBuckets: stored.Buckets}
		r.view.Store(r.latest)
		f.newest.applied[r.log] = stored.State.AppliedIndex
		if found := tallyOf(tree.Totals()); found != r.latest.tally && stored.QuarantineCause == "" {
			stored.QuarantineCause = fmt.Sprintf("its records do not add up: found %d, expected %d", found.Versions, stored.Versions)
		}
		if stored.QuarantineCause != "" {
			r.wrong.Store(&stored.QuarantineCause)
			s.log.Warn("the replica needs repair", "range", id, "reason", stored.QuarantineCause)
		} else {
			r.dispute.Store(stored.Dispute)
		}
	}
	if len(removed) > 0 || len(f.takenRanges) > 0 {
		s.enqueue(removed)
	}
	f.checkpointDue.Store(true)
}
