package raftstore_test

import (
	"strings"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
)

// TestFailingApplyMakesAReplicaStuck gives one follower an entry that it cannot decode (K2).
func TestFailingApplyMakesAReplicaStuck(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	sick := g.others(leader)[0]
	g.settle(leader, g.nodes...)
	g.setDrop(func(from, to *node, m *pb.Message) bool { return to == sick && m.GetType() == pb.MsgApp })
	status := leader.first().Status()
	term, last, next := status.Term, status.LastIndex, status.LastIndex+1
	leader.put("k")
	sick.inject(leader, &pb.Message{
		Type: pb.MsgApp.Enum(), Term: &term, LogTerm: &term, Index: &last, Commit: &next,
		Entries: []*pb.Entry{{Term: &term, Index: &next, Data: []byte("?")}},
	})
	must.Await(t, "the reason", func() bool { return strings.Contains(sick.first().Status().Stuck, "malformed") })
	_, err := sick.first().State()
	wantError(t, err, raftstore.ErrUnavailable)
	must.Await(t, "the leader to hear of it", func() bool { return len(leader.first().Status().CaughtUpStores) == 2 })
	if err := leader.first().TransferLeader(t.Context(), sick.id); err == nil {
		t.Fatal("a stuck replica was handed leadership")
	}
}
