// Package keyspace shows many ranges as one store, on any node.
//
// It speaks etcd's requests, replies and errors. A write goes to its range's
// leader in a batch with whatever else is waiting; one that spans ranges goes
// to range 1's leader, which runs the clock and the cross-range commit. A read
// takes a revision, from ReadIndex until the first split and from the clock
// after it, and then reads any replica that is final at that revision.
//
// Invariants:
//   - Routes are hints. Only a replica's own state decides who owns a key.
//   - A write is sent again only after a definite refusal. An unknown outcome
//     goes to the client as "leader changed" or "timed out" (R6).
//   - Only a range's leader stamps its entries, in the order of their grants.
//   - Nothing is proposed to a range that nobody uses and that has no work.
//   - Each attempt at a request is bounded in time by itself, so the first
//     needs no timer.
package keyspace
