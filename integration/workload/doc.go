// Package workload drives a cluster with concurrent clients, records all that
// they are told, and checks the record against the store's guarantees.
//
// One watch of every key, resumed on whichever node answers, gives the order of
// writes. Nothing is taken on its word: each reply must be what a small model
// computes at the reply's revision, each revision must have a request or an
// expiry that explains it, and porcupine must find an order that agrees with
// real time. Because the revisions pin the writes, that search is short.
//
// Invariants:
//   - Every value is written once, so a write applied twice is seen.
//   - A request that fails may take effect at any later time in its round.
//   - A check that runs out of time is a failure.
package workload
