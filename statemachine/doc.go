// Package statemachine holds the contents of one range: keys and their history
// with etcd's semantics, and in range 1 also leases, auth and members.
//
// A State is an immutable snapshot of a range, and serves reads. An Applier
// turns log entries into writes on a storage batch, and yields the next State.
// It only dispatches: each part of the state has a type that writes it.
//
// Invariants:
//   - Applying is deterministic. It reads no clock and no randomness, and what
//     it writes does not depend on whether the caller wants results.
//   - A command's outcome is a wire.Failure. A command that fails changes
//     nothing, unless its Failure says otherwise.
//   - A failed read of the index is never an outcome, and never reads as absence.
//   - Everything in a State can be rebuilt from its storage view, by Open.
//   - Messages that a State returns are shared, and must not be changed.
package statemachine
