package raftstore_test

import (
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestFollowersAppendOnlyWithTheChunk guards I6: an entry cannot commit until its chunk is on a quorum.
func TestFollowersAppendOnlyWithTheChunk(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	g.settle(leader, g.nodes...)
	last := leader.first().Status().LastIndex
	g.withholdChunks.Store(true)

	puts := wire.Puts{}.Append([]byte("ingested"), make([]byte, 100<<10))
	ingest, outcome := &wire.Command{Op: &wire.Command_Ingest{Ingest: &wire.Ingest{Puts: puts}}}, make(chan error, 1)
	if !raftstore.NeedsChunk(ingest) {
		t.Fatal("the ingest is too small for a chunk")
	}
	defer leader.first().Stage(ingest)()
	leader.first().Propose(leader.leadership().Term, &wire.Entry{Commands: []*wire.Command{ingest}}, func(_ *wire.Results, err error) { outcome <- err })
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
