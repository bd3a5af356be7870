// Package keyspace shows many ranges as one store, on any node. It speaks
// etcd's requests, replies and errors.
//
// A write goes from kvService to writer, which asks the router for the range's
// leaderClient. That batches it with other writes, and proposes the batch, or
// forwards it through a sender if another node leads. Once the store has split,
// the leader first gets the batch's revisions through oracleClient. A write that
// spans ranges goes to the coordinator on range 1's leader instead.
//
// A read goes from kvService to reader, which picks a revision: by ReadIndex until
// the first split, and from the revision oracle after it. A view then reads any
// replica that is final at that revision, which means that no further write
// at or below the revision can reach it.
//
// Invariants:
//   - Routes are hints. Only a replica's own state decides who owns a key.
//   - A write is sent again only after a definite refusal. An unknown outcome
//     goes to the client as "leader changed" or "timed out" (R6).
//   - Only a range's leader stamps its entries, in the order of their grants.
//   - Nothing is proposed to a range that nobody uses and that has no work.
//   - Each attempt at a request has its own time limit, so a request needs a
//     timer only once it is retried.
package keyspace
