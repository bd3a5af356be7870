package raftstore

import (
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// smallAppend is what a replica appends on any disk, so that deletes reach a full node.
	smallAppend = 64 << 10
	// noRoomRetry is the pause after a pull has found no room.
	noRoomRetry = 3 * time.Second
)

// costOf returns the most disk that entries will take.
func costOf(entries []*pb.Entry) (bytes int64) {
	for _, e := range entries {
		bytes += storage.LogCost * int64(len(e.Data))
	}
	return bytes
}

// hasRoomFor reports whether a follower takes an append (K2). Nodes let in only the
// writes that it has room for, but that does not hold for those which it missed, or
// which pile up while it is stuck. It leaves them out, and later pulls what remains of them.
func (g *group) hasRoomFor(m *pb.Message) bool {
	cost := costOf(m.Entries)
	missed := cost > storage.LogCost*smallAppend && m.GetCommit() > g.stored.LastIndex()
	if cost == 0 || cost <= g.store.disk.Allowance() || !missed && g.checkup.stuck() == "" {
		return true
	}
	g.replica.noRoom.CompareAndSwap(nil, new("the disk has no room for the entries that the replica lacks"))
	return false
}

// outrunsRoom reports whether a leader must wait for a follower that is short of room. A quorum
// could otherwise commit more than that follower can hold, before it had seen enough to say so.
func (g *group) outrunsRoom() (outruns bool) {
	g.eachFollower(func(member *wire.Replica, f *follower, progress tracker.Progress) {
		// One that a new leader has yet to hear from counts too.
		keepsUp := f.fitness == wire.Fitness_FITNESS_GOOD && f.silentTicks < 2*lagTicks && progress.State != tracker.StateSnapshot
		if lag := int64(g.stored.LogBytes(progress.Match)); lag > smallLog && keepsUp && member.Role != wire.Replica_LEARNER {
			_, window := g.store.peers.Room(member.Store())
			outruns = outruns || lag > window
		}
	})
	return outruns
}

// shedLogs drops the applied log that is kept for followers, when there is no room to checkpoint it.
func (s *scheduler) shedLogs() {
	if s.store.disk.Allowance() > 0 {
		return
	}
	for _, g := range s.groups {
		if g.stored.LogBytes(g.spent) > g.stored.LogBytes(g.applied)+smallLog {
			g.spend(g.applied)
		}
	}
}
