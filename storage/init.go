package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/flotilla-kv/flotilla/wire"
)

// init recovers the store from any crash (L1), so that each log agrees with its state (L2), and starts its goroutines.
func (e *Engine) init() error {
	if err := e.createIfUnused(); err != nil {
		return err
	}
	inv, err := e.loadFile()
	if errors.Is(err, errBadPage) || errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %w", ErrUnreadable, err)
	} else if err != nil {
		return err
	}
	var files [2][]byte
	for i, name := range journalNames {
		if files[i], err = readFile(e.dir.path(name)); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EIO) {
			return fmt.Errorf("%w: %w", ErrUnreadable, err)
		} else if err != nil {
			return err
		}
	}
	raft, end, ops, err := recoverRaft(inv, files)
	if err != nil {
		return err
	}
	e.raft, e.recovered = raft, raft.sequence
	e.identity.Store(raft.identity)
	// A damaged file is replaced only now that the store is known to be readable. If the disk lacks
	// room, the flusher does it later.
	var waiting error
	if e.file.salvaged != nil {
		if waiting = e.salvager.replace(); waiting != nil && !isFull(waiting) {
			return waiting
		}
	}
	if err := e.file.upgrade(); err != nil {
		return errors.Join(err, waiting)
	}
	if end.torn != nil {
		folder, err := e.dir.keepFrame(end.torn.data)
		if err != nil { // A full disk must not stop the start (K2).
			folder = "nowhere: " + err.Error()
		}
		e.log.Warn("the journal's last write is incomplete, and was dropped; after a power cut that is normal, "+
			"but otherwise the disk may have damaged acknowledged writes", "write", end.torn.sequence, "kept_in", folder)
	}
	if err := e.journal.open(files, end); err != nil {
		return err
	}
	e.running.Go(e.journal.run)
	// The ops depend on the newest commit, so another commit must follow it first (S4). If the disk is too full for that, the ops' serial
	// number lets the next start detect that bbolt fell back.
	if len(ops) > 0 && waiting == nil {
		if err := e.file.commit(stateBatch{}); err != nil && !isFull(err) {
			return err
		}
	}
	for _, op := range ops {
		op.Serial = inv.numbers[serialPrefix]
	}
	if err := e.journal.do(ops...); err != nil {
		return err
	}
	if err := e.chunks.open(); err != nil {
		return err
	}
	return e.startReplicas(inv)
}

func (e *Engine) createIfUnused() error {
	unused, err := e.dir.unused()
	if err != nil || !unused {
		return err
	}
	l, err := newLoader(e.disk, e.dir)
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

// loadFile opens and reads the store's file, or what is left of it. It does not change that file.
func (e *Engine) loadFile() (inv *inventory, err error) {
	if err := e.dir.remove(copyName); err != nil {
		return nil, err
	}
	if e.file, err = openFile(e.disk, e.dir.path(storeName)); err != nil {
		return nil, err
	}
	if inv, err = load(e.file, e.log); errors.Is(err, errBadPage) && e.file.refresh() == nil { // Read again, in case the fault was transient.
		inv, err = load(e.file, e.log)
	}
	if !errors.Is(err, errBadPage) {
		return inv, err
	}
	if err := e.salvager.examine(err); err != nil {
		return nil, err
	}
	if inv, err = e.file.salvaged.inventory(); err != nil {
		return nil, err
	}
	return inv, checkFormat(inv.numbers[formatPrefix])
}

// stateOf returns the stored state of a replica, or nil. It ignores the state of an earlier
// replica of the range, whose deletion had not been flushed.
func (inv *inventory) stateOf(id wire.RangeID, replica wire.ReplicaID) *wire.RangeState {
	if r := inv.ranges[id]; r != nil && r.ReplicaId == uint64(replica) {
		return r.State
	}
	return nil
}

func (inv *inventory) appliedBy(op *wire.JournalOp) uint64 {
	return inv.stateOf(wire.RangeID(op.RangeId), wire.ReplicaID(op.ReplicaId)).GetAppliedIndex()
}

// recoverRaft returns the Raft state, where the journal resumes, and the writes that finish an
// interrupted life-cycle step. Its error is ErrUnreadable.
func recoverRaft(inv *inventory, files [2][]byte) (raft *raftState, t journalEnd, ops []*wire.JournalOp, err error) {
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

// reconcile returns the writes that make each log agree with its replica's state (L1), and drops
// damaged entries that are already applied.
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
