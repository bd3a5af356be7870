// Package storage keeps a node's replicas on disk: their Raft logs, their
// records, the index of those records, and their life cycle.
//
// A data directory holds store.db, a bbolt file with the buckets raft and state, two journal files, and a file for each staged chunk. Raft
// writes go to the journal, where all ranges share one sync, and reach the raft bucket by checkpoints. Applied changes wait in memory and
// reach the state bucket by background flushes.
//
// Invariants:
//
//  1. No commit touches both buckets (S1), and every commit is synced (S2).
//  2. A flush stores everything applied before it began, on all ranges, so the
//     state bucket always shows the whole store at one point in time.
//  3. Nothing is dropped from a log or the journal until what replaces it is
//     one commit old (S4): bbolt opens the previous commit if the newest is damaged.
//  4. Every byte read from disk is checked first (S5), and damage never looks like absence.
//  5. A record is live if a replica's index has it. Every other record on disk is in a
//     delete list or a detached tree, so an index can be rebuilt from the records.
//  6. For each initialized replica, truncated <= applied <= commit <= last (L2).
package storage

import "errors"

// Errors of opening a store.
var (
	// ErrLocked means that another process has the directory open.
	ErrLocked = errors.New("the data directory is in use by another process")
	// ErrNewerFormat means that a later version of Flotilla wrote the directory.
	ErrNewerFormat = errors.New("the data directory was written by a newer version of Flotilla")
	// ErrUnreadable means that the identity, Raft state or range states are
	// damaged or missing, so the store must not vote again (A8).
	ErrUnreadable = errors.New("the store is unreadable")
	// ErrNotEmpty means that a Loader was given a directory that holds a store.
	ErrNotEmpty = errors.New("the data directory already holds a store")
	// ErrClosed is returned after Close.
	ErrClosed = errors.New("the store is closed")
)

// Errors of reading a record.
var (
	// ErrDamaged means that a record is missing or fails its checksum.
	ErrDamaged = errors.New("damaged record")
	// ErrLost means that no replica can read the value at present.
	ErrLost = errors.New("no replica can read the value")
	// ErrGone means that a record or an index page was removed after the view was taken.
	ErrGone = errors.New("it has been removed since")
)

// Errors of the life cycle. Each leaves the store unchanged.
var (
	// ErrExists refuses to create a replica of a range that has one here (L3).
	ErrExists = errors.New("the store already has a replica of the range")
	// ErrDeleted refuses to use, or create again, a replica that was removed (L3, L4).
	ErrDeleted = errors.New("the replica has been deleted")
	// ErrQuarantined refuses to apply to a replica that needs repair (A5).
	ErrQuarantined = errors.New("the replica needs repair")
	// ErrOverlap refuses a stage whose span another replica or stage holds (L6).
	ErrOverlap = errors.New("the span overlaps another replica")
	// ErrStale refuses a batch or a stage that the replica has moved past.
	ErrStale = errors.New("the replica has moved on")
	// ErrMismatch refuses a stage whose contents are not the expected ones (A6).
	ErrMismatch = errors.New("the staged state differs from the expected one")
)
