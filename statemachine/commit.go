package statemachine

import (
	"context"
	"encoding/binary"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Range 1 keeps a decision in decisionBucket until every participant has applied it. A merge's decision also stays in mergeBucket for ever:
// without it, a lagging replica of the absorbed range would take the round as aborted, and unlock.
const (
	decisionBucket = "decision"
	mergeBucket    = "merge"
)

func roundRecord(bucket string, round *wire.Round) string {
	key := binary.BigEndian.AppendUint64([]byte(bucket+"\x00"), round.GetTerm())
	return string(binary.BigEndian.AppendUint64(key, round.GetNumber()))
}

// Lock returns the round that holds the range, or nil.
func (s *State) Lock() *wire.Round { return s.header.Sharding.GetLock() }

// Locked reports whether a cross-range commit holds the range. Its keys and descriptor then stay as they are until the outcome.
func (s *State) Locked() bool { return s.Lock() != nil }

// LockedBy reports whether the given round holds the range.
func (s *State) LockedBy(round *wire.Round) bool { return lockedBy(s.header, round) }

func lockedBy(h *wire.Header, round *wire.Round) bool {
	return h.Sharding.GetLock() != nil && proto.Equal(h.Sharding.Lock, round)
}

// Decision returns range 1's record that a round has committed, or nil.
func (s *State) Decision(ctx context.Context, round *wire.Round) (*wire.Decision, error) {
	d := &wire.Decision{}
	if err := readRecord(ctx, s.view, storage.ForRead, roundRecord(decisionBucket, round), d); err != nil || d.Round != nil {
		return d, suspendFor(err, storage.ToServe)
	}
	// An unreadable merge record does not suspend range 1. Only the absorbed range can still ask for it, and the error leaves that range
	// locked, as it must be.
	if err := readRecord(ctx, s.view, storage.ForRead, roundRecord(mergeBucket, round), d); err != nil || d.Round != nil {
		return d, err
	}
	return nil, nil
}

// Decisions returns the decisions that some participant may not have applied yet.
func (s *State) Decisions(ctx context.Context) ([]*wire.Decision, error) {
	decisions, err := s.decisionsIn(ctx, decisionBucket)
	return decisions, suspendFor(err, storage.ToServe)
}

// Merges returns the decisions of all past merges, except those that cannot be read.
func (s *State) Merges(ctx context.Context) ([]*wire.Decision, error) {
	return s.decisionsIn(ctx, mergeBucket)
}

func (s *State) decisionsIn(ctx context.Context, bucket string) (decisions []*wire.Decision, _ error) {
	err := s.eachRecord(bucket, func(item mst.Item) error {
		d := &wire.Decision{}
		if err := decodeRecord(ctx, s.view, storage.ForRead, &item, d); err == nil {
			decisions = append(decisions, d)
		} else if asUnreadable(err) == nil || !Dispensable(item.Key()) {
			return err
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return decisions, nil
}

// commitApplier applies the entries of cross-range commits: in range 1 the
// coordinator's decisions, and in each participant the outcome that unlocks it.
type commitApplier struct {
	batch    *storage.Batch
	header   *wire.Header
	kv       *kvWriter
	leases   *leaseWriter
	reshaper *reshaper
}

// applyOutcome unlocks the range, and applies the round's changes if it committed. It ignores the outcome of a round that does not hold the
// lock: that is a duplicate, or has arrived before the lock.
func (w *commitApplier) applyOutcome(ctx context.Context, outcome *wire.Outcome) error {
	if !lockedBy(w.header, outcome.Round) || !wellFormed(outcome.Commit) {
		return nil
	}
	w.header.Sharding.Lock = nil
	d := outcome.Commit
	if d == nil || d.Revision <= w.header.Revision {
		return nil
	}
	// The revision rises even if nothing is written here. The round has read this
	// range, so an entry that was stamped before the round must not apply after it.
	w.header.Revision = d.Revision
	if d.Merge {
		return w.reshaper.merge(ctx, d.Participants[1].ID())
	}
	w.kv.writeDecided(d.Changes)
	if !isFirstRange(w.batch) { // Range 1 updated its leases in saveDecision.
		w.leases.applyDecision(d, []*wire.Descriptor{w.batch.State().Desc})
	}
	return nil
}

// saveDecision records in range 1 that a round has committed. A later coordinator aborts
// every round that it does not find here, so a decision is accepted only in its round's term.
func (w *commitApplier) saveDecision(term uint64, d *wire.Decision) wire.Failure {
	if d.Round.GetTerm() != term || !wellFormed(d) {
		return wire.Failure_ABORTED
	}
	record := wire.Canonical(d)
	w.batch.SetRecord(roundRecord(decisionBucket, d.Round), record)
	if d.Merge {
		w.batch.SetRecord(roundRecord(mergeBucket, d.Round), record)
	}
	w.leases.applyDecision(d, d.Participants)
	return wire.Failure_NO_FAILURE
}

func wellFormed(d *wire.Decision) bool {
	return (!d.GetMerge() || len(d.Participants) == 2) && !slices.ContainsFunc(d.GetChanges(), func(c *wire.Change) bool { return c.Kv == nil })
}

func (w *commitApplier) forgetDecisions(rounds []*wire.Round) {
	for _, round := range rounds {
		w.batch.DeleteRecord(roundRecord(decisionBucket, round))
	}
}
