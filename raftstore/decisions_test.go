package raftstore

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"testing"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/quorum"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestDescriptorTracksRaftConfiguration checks that raft accepts every change
// that changeReplicas does, and ends in the configuration that the descriptor gives.
// It guards F4 and R1 too, which count quorums by the descriptor.
func TestDescriptorTracksRaftConfiguration(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	desc := &wire.Descriptor{Replicas: []*wire.Replica{{ReplicaId: 1, StoreId: 1}}, NextReplicaId: 2}
	log := raft.NewMemoryStorage()
	must.Succeed(t, log.ApplySnapshot(&pb.Snapshot{Metadata: &pb.SnapshotMetadata{Index: new(uint64(1)), Term: new(uint64(1)), ConfState: confState(desc)}}))
	node := must.Get(raft.NewRawNode(&raft.Config{
		ID: 1, ElectionTick: 2, HeartbeatTick: 1, Storage: log, MaxInflightMsgs: 1, MaxSizePerMsg: 1,
		Logger: raftLogger{slog.New(slog.DiscardHandler)},
	}))
	apply := func(next *wire.Descriptor, steps []*pb.ConfChangeSingle) {
		if err := node.ApplyConfChange(&pb.ConfChangeV2{Changes: steps}).Equivalent(confState(next)); err != nil {
			t.Fatalf("from %v to %v: %v", desc, next, err)
		}
		desc = next
		votes, tally := map[uint64]bool{}, node.Status().Config.Voters
		for _, r := range desc.Replicas {
			votes[r.ReplicaId] = random.IntN(2) == 0
		}
		if got := desc.Quorum(func(r *wire.Replica) bool { return votes[r.ReplicaId] }); got != (tally.VoteResult(votes) == quorum.VoteWon) {
			t.Fatalf("%v is a quorum of %v: %v, but not to raft", votes, desc, got)
		}
	}
	someStore := func() uint64 { return random.Uint64N(2) * random.Uint64N(6) }
	joints := 0
	for range 5000 {
		change := &wire.ReplicaChange{Generation: desc.Generation, AddLearnerStore: someStore(), PromoteStore: someStore(), RemoveStore: someStore()}
		next, steps, err := changeReplicas(desc, change)
		if errors.Is(err, ErrChangeRefused) {
			continue
		}
		if apply(next, steps); desc.Joint() {
			joints++
			apply(leaveJoint(desc), nil)
		}
	}
	if joints < 10 {
		t.Fatalf("only %d joint changes were tried", joints)
	}
}

func TestLogOrDifference(t *testing.T) {
	const mib = 1 << 20
	for name, tc := range map[string]struct {
		responsive bool
		log, grown int64
		want       bool
	}{
		"a short absence":                {false, mib / 2, 0, true},
		"new keys":                       {false, 20 * mib, 20 * mib, true},
		"overwrites, since compacted":    {false, 20 * mib, mib, false},
		"more than memory allows":        {false, 100 * mib, 100 * mib, false},
		"a follower that is pulling":     {true, 100 * mib, 0, true},
		"a follower that never keeps up": {true, 300 * mib, 300 * mib, false},
	} {
		if got := (&logBudget{maxRetained: 512 * mib, ranges: 1}).worthRetaining(tc.responsive, tc.log, tc.grown); got != tc.want {
			t.Errorf("%s: keeps the log: %v, want %v", name, got, tc.want)
		}
	}
	for _, replicas := range []int{1, 20, 1000} {
		if total := (&logBudget{maxRetained: 32 * mib, ranges: replicas, exceeded: true}).retentionLimit(true) * int64(replicas); total > 32*mib {
			t.Errorf("%d ranges may keep %d bytes for a hung follower", replicas, total)
		}
	}
}

// TestAnotherLeadersEntryIsNotOurProposal guards A1. A follower's proposal waits
// for its refusal while the leader's entry with the same term and ID is applied.
func TestAnotherLeadersEntryIsNotOurProposal(t *testing.T) {
	pending, waiting := new(proposals), &proposal{term: 5}
	pending.add(waiting)
	data := must.Get(encodeEntry(kindCommands, waiting.id, storage.Chunk{}, &wire.Entry{Commands: []*wire.Command{{}}}))
	e, err := decodeEntry(&pb.Entry{Term: &waiting.term, Data: data}, pending)
	if err != nil || e.proposal != nil || len(e.commands.GetCommands()) != 1 {
		t.Fatalf("decoded as %+v, %v", e, err)
	}
}

func FuzzLogEntry(f *testing.F) {
	for _, kind := range []entryKind{kindCommands, kindCheck, kindChange} {
		data := must.Get(encodeEntry(kind, 7, storage.Chunk{}, &wire.ReplicaChange{Generation: 3}))
		f.Add(data, false)
		conf := must.Get(proto.Marshal(&pb.ConfChangeV2{Context: data}))
		f.Add(conf, true)
	}
	f.Fuzz(func(t *testing.T, data []byte, confChange bool) {
		raw := &pb.Entry{Data: data}
		if confChange {
			raw.Type = pb.EntryConfChangeV2.Enum()
		}
		e, err := decodeEntry(raw, new(proposals))
		if err == nil && ((e.kind == kindChange) != confChange || (e.kind == kindCommands) != (e.commands != nil)) {
			t.Fatalf("decoded as %+v", e)
		}
	})
}
