package raftstore

import (
	"fmt"
	"log/slog"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// raftLog is a replica's storage as its RawNode sees it. It implements raft.Storage.
type raftLog struct {
	stored *storage.Replica
	// desc matches the RawNode's configuration. It is nil while the replica is uninitialized.
	desc *wire.Descriptor
	// applied and appliedTerm are of the last entry that the RawNode knows to be applied.
	applied, appliedTerm uint64
	// truncated is the index through which the log is no longer needed. Storage keeps those entries a little
	// longer (S4), but raft stops seeing them at once, so a follower that needs them pulls instead.
	truncated uint64
}

func (l *raftLog) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return l.stored.HardState(), confState(l.desc), nil
}

func (l *raftLog) FirstIndex() (uint64, error) { return l.base() + 1, nil }
func (l *raftLog) LastIndex() (uint64, error)  { return l.stored.LastIndex(), nil }

func (l *raftLog) Term(index uint64) (uint64, error) {
	if index < l.truncated {
		return 0, raft.ErrCompacted
	}
	return l.stored.Term(index)
}

func (l *raftLog) Entries(lo, hi, maxSize uint64) ([]*pb.Entry, error) {
	if lo <= l.truncated {
		return nil, raft.ErrCompacted
	}
	return l.stored.Entries(lo, hi, maxSize)
}

// Snapshot carries no data. It is an offer that names the lowest index from which a
// follower can go on with the log. The follower pulls that state, or a later one, by itself.
func (l *raftLog) Snapshot() (*pb.Snapshot, error) {
	index := l.base()
	term, err := l.stored.Term(index)
	if err != nil {
		return nil, raft.ErrSnapshotTemporarilyUnavailable
	}
	return &pb.Snapshot{Metadata: &pb.SnapshotMetadata{Index: &index, Term: &term, ConfState: confState(l.desc)}}, nil
}

// base returns the index just before the first entry.
func (l *raftLog) base() uint64 { return max(l.truncated, l.stored.FirstIndex()-1) }

func (l *raftLog) bytes() uint64          { return l.stored.LogBytes(l.truncated) }
func (l *raftLog) unappliedBytes() uint64 { return l.stored.LogBytes(l.applied) }
func (l *raftLog) rangeBytes() int64      { return l.stored.View().Tree().Totals().Bytes }

func (l *raftLog) setApplied(state *wire.RangeState) {
	l.applied, l.appliedTerm, l.desc = state.AppliedIndex, state.AppliedTerm, state.Desc
}

// truncate drops the log through index, but no entry that is not applied.
func (l *raftLog) truncate(index uint64) {
	if index = min(index, l.applied); index > l.truncated {
		l.truncated = index
		l.stored.Truncate(index)
	}
}

// raftLogger lowers raft's info messages to debug, because the group logs the events that matter itself.
type raftLogger struct{ log *slog.Logger }

func (l raftLogger) Debug(...any)                     {}
func (l raftLogger) Debugf(string, ...any)            {}
func (l raftLogger) Info(v ...any)                    { l.log.Debug(fmt.Sprint(v...)) }
func (l raftLogger) Infof(format string, v ...any)    { l.log.Debug(fmt.Sprintf(format, v...)) }
func (l raftLogger) Warning(v ...any)                 { l.log.Warn(fmt.Sprint(v...)) }
func (l raftLogger) Warningf(format string, v ...any) { l.log.Warn(fmt.Sprintf(format, v...)) }
func (l raftLogger) Error(v ...any)                   { l.log.Error(fmt.Sprint(v...)) }
func (l raftLogger) Errorf(format string, v ...any)   { l.log.Error(fmt.Sprintf(format, v...)) }
func (l raftLogger) Fatal(v ...any)                   { l.Panic(v...) }
func (l raftLogger) Fatalf(format string, v ...any)   { l.Panicf(format, v...) }
func (l raftLogger) Panic(v ...any)                   { panic(fmt.Sprint(v...)) }
func (l raftLogger) Panicf(format string, v ...any)   { panic(fmt.Sprintf(format, v...)) }
