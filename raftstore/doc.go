// Package raftstore runs this node's replicas: it turns proposals into applied
// state, elects and fences leaders, and starts replicas from snapshots.
//
// A Store has one Replica for each range that it holds, and callers use those
// two types. Behind each Replica is a group, which drives its RawNode, and an
// applier, a goroutine that applies committed entries. One more goroutine, the
// scheduler, runs all groups and never waits for a disk or a socket.
//
// Whatever creates, replaces or deletes a replica takes that range's lock and
// stops its group first, so a RawNode never sees its storage change under it.
// Several range locks are taken in key order.
//
// Invariants:
//   - A leader takes proposals and answers reads only after it has fenced a
//     quorum and applied an entry of its own term (F4).
//   - Nothing that promises durability, a vote request included, leaves before
//     the journal has synced it (S3).
//   - A quarantined replica applies and serves nothing, but appends and votes (A5).
package raftstore

import "errors"

var (
	// ErrNotLeader means that this replica does not serve as leader in the
	// caller's term. A proposal that gets it will never be applied.
	ErrNotLeader = errors.New("replica is not the leader")
	// ErrBusy means that the replica cannot take more work now. A proposal that gets it will never be applied.
	ErrBusy = errors.New("replica is overloaded")
	// ErrUnknownOutcome means that a proposal may or may not be applied.
	ErrUnknownOutcome = errors.New("outcome of proposal is unknown")
	// ErrNoLeader means that no leader confirmed a read in time.
	ErrNoLeader = errors.New("range has no leader")
	// ErrUnavailable means that the replica is uninitialized, quarantined, unfit, removed or stopped.
	ErrUnavailable = errors.New("replica is unavailable")
	// ErrChangeRefused means that a replica change does not fit the range as it is now.
	ErrChangeRefused = errors.New("replica change refused")
	// ErrTermAhead means that the replica has not reached the caller's term (F1).
	ErrTermAhead = errors.New("replica has not reached the term")
	// ErrLostWrites means that this store's log ends before an index that it once acknowledged to a leader (A8).
	ErrLostWrites = errors.New("store has lost writes that it acknowledged")
)
