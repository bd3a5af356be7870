package raftstore_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestFollowersAppendOnlyWithTheChunk guards I6: an entry cannot commit until its chunk is on a quorum.
func TestFollowersAppendOnlyWithTheChunk(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	g.settle(leader, g.nodes...)
	last := leader.first().Status().LastIndex
	g.withholdChunks.Store(true)

	_, outcome := leader.ingest("ingested", 100<<10)
	behind := leader.propose("behind")
	must.Await(t, "the followers to ask again", func() bool { return g.refusedFetches.Load() > 4 })
	for _, n := range g.others(leader) {
		if got := n.first().Status().LastIndex; got != last {
			t.Fatalf("a follower's log has grown from %d to %d without the chunk", last, got)
		}
	}

	g.withholdChunks.Store(false)
	must.Succeed(t, <-outcome)
	must.Succeed(t, <-behind)
	g.settle(leader, g.nodes...)
	for _, n := range g.nodes {
		if state := must.Get(n.first().ReadIndex(t.Context())); !holds(state, "ingested") || !holds(state, "behind") {
			t.Fatal("a replica lacks a key")
		}
	}
}

// TestLeaderServesAPendingChunkFromMemory guards I6: an acknowledged ingest is on a quorum, even if the leader's file is lost at once.
func TestLeaderServesAPendingChunkFromMemory(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	g.withholdChunks.Store(true)
	chunk, outcome := leader.ingest("ingested", 100<<10)
	must.Succeed(t, os.Remove(filepath.Join(leader.dir, chunk.String())))
	g.withholdChunks.Store(false)
	must.Succeed(t, <-outcome)
	for _, n := range g.others(leader) {
		if _, err := n.disk.Chunks().Read(chunk); err == nil {
			return
		}
	}
	t.Fatal("the ingest was acknowledged, and no store has its chunk")
}

// TestMissedChunksStayWithinTheAllowance guards K2: the leader sends all the missed entries at once, since they are small without their chunks.
func TestMissedChunksStayWithinTheAllowance(t *testing.T) {
	const size, missed, room = 600 << 10, 12, 3
	g := newGroup(t, 3)
	leader := g.leader()
	g.settle(leader, g.nodes...)
	follower, last := g.others(leader)[0], leader.first().Status().LastIndex
	g.setDrop(func(_, to *node, m *pb.Message) bool { return to == follower && m.GetType() == pb.MsgApp })
	for i := range missed {
		_, outcome := leader.ingest(fmt.Sprint(i), size)
		must.Succeed(t, <-outcome)
	}
	g.heartbeats(2)
	follower.disk.Allow(storage.LogCost*(room*size+size/2) - follower.disk.Allowance())
	g.setDrop(nil)
	appended := func() uint64 { return follower.first().Status().LastIndex - last }
	must.Await(t, "the follower to use its room", func() bool { return appended() >= room })
	g.heartbeats(5)
	if got := appended(); got != room {
		t.Fatalf("the follower has appended %d entries, with room for %d", got, room)
	}
}

// ingest stages and proposes one key, and returns its chunk and where its outcome will arrive.
func (n *node) ingest(key string, size int) (storage.Chunk, <-chan error) {
	puts := wire.Puts{}.Append([]byte(key), make([]byte, size))
	ingest, outcome := &wire.Command{Op: &wire.Command_Ingest{Ingest: &wire.Ingest{Puts: puts}}}, make(chan error, 1)
	if !raftstore.NeedsChunk(ingest) {
		n.group.t.Fatal("the ingest is too small for a chunk")
	}
	n.group.t.Cleanup(n.first().Stage(ingest))
	n.first().Propose(n.leadership().Term, &wire.Entry{Commands: []*wire.Command{ingest}}, func(_ *wire.Results, err error) { outcome <- err })
	return storage.ParseChunk(ingest.GetIngest().Chunk), outcome
}
