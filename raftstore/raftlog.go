package raftstore

import (
	"fmt"
	"log/slog"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
)

// raftLog shows a group's storage to its RawNode. The spent part of the log is
// hidden at once, though storage keeps it a little longer (S4), so that the
// choice between log and difference takes effect when it is made.
type raftLog struct{ *group }

func (l raftLog) InitialState() (*pb.HardState, *pb.ConfState, error) {
	return l.stored.HardState(), confState(l.desc), nil
}

func (l raftLog) FirstIndex() (uint64, error) { return l.truncated() + 1, nil }
func (l raftLog) LastIndex() (uint64, error)  { return l.stored.LastIndex(), nil }

func (l raftLog) Term(index uint64) (uint64, error) {
	if index < l.spent {
		return 0, raft.ErrCompacted
	}
	return l.stored.Term(index)
}

func (l raftLog) Entries(lo, hi, maxSize uint64) ([]*pb.Entry, error) {
	if lo <= l.spent {
		return nil, raft.ErrCompacted
	}
	return l.stored.Entries(lo, hi, maxSize)
}

// Snapshot carries no data. It names the least that a follower must hold to
// go on from the log; the follower pulls that much or more by itself.
func (l raftLog) Snapshot() (*pb.Snapshot, error) {
	index := l.truncated()
	term, err := l.stored.Term(index)
	if err != nil {
		return nil, raft.ErrSnapshotTemporarilyUnavailable
	}
	return &pb.Snapshot{Metadata: &pb.SnapshotMetadata{Index: &index, Term: &term, ConfState: confState(l.desc)}}, nil
}

func (g *group) truncated() uint64 { return max(g.spent, g.stored.FirstIndex()-1) }

// raftLogger demotes raft's narration, since the group logs what matters in the project's own terms.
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
