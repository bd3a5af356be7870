package statemachine

import (
	"context"
	"encoding/binary"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Range 1 keeps a decision until every participant has applied it, and a merge
// for good: told nothing, a replica of the absorbed range would unlock.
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

// Locked reports whether a cross-range commit holds the range. Until the
// outcome, its keys and its descriptor stay as they are.
func (s *State) Locked() bool { return s.Lock() != nil }

// LockedBy reports whether the given round holds the range.
func (s *State) LockedBy(round *wire.Round) bool { return s.Locked() && proto.Equal(s.Lock(), round) }

// Decision returns range 1's record that a round has committed, or nil.
func (s *State) Decision(ctx context.Context, round *wire.Round) (*wire.Decision, error) {
	d := &wire.Decision{}
	if err := s.readRecord(ctx, roundRecord(decisionBucket, round), d); err != nil || d.Round != nil {
		return d, suspendFor(err, storage.ToServe)
	}
	// Only the absorbed range can still ask about a merge. It must stay locked, and an error leaves it so.
	if err := s.readRecord(ctx, roundRecord(mergeBucket, round), d); err != nil || d.Round != nil {
		return d, err
	}
	return nil, nil
}

// Decisions returns those that some participant may not have applied.
func (s *State) Decisions(ctx context.Context) ([]*wire.Decision, error) {
	decisions, err := s.decisionsIn(ctx, decisionBucket)
	return decisions, suspendFor(err, storage.ToServe)
}

// Merges returns the decision of every merge there has been, less those that cannot be read.
func (s *State) Merges(ctx context.Context) ([]*wire.Decision, error) {
	return s.decisionsIn(ctx, mergeBucket)
}

func (s *State) decisionsIn(ctx context.Context, bucket string) (decisions []*wire.Decision, _ error) {
	for item := range s.view.Tree().Ascend(bucketSpan(bucket)) {
		d := &wire.Decision{}
		if err := s.readRecord(ctx, item.Key(), d); err == nil {
			decisions = append(decisions, d)
		} else if asUnreadable(err) == nil || !Dispensable(item.Key()) {
			return nil, err
		}
	}
	return decisions, nil
}

// release applies an outcome. One for any other round than the lock's is a
// repeat, or has overtaken its lock, and does nothing.
func (a *Applier) release(ctx context.Context, outcome *wire.Outcome) error {
	if !a.state.LockedBy(outcome.Round) || !wellFormed(outcome.Commit) {
		return nil
	}
	a.sharding().Lock = nil
	d := outcome.Commit
	if d == nil || d.Revision <= a.state.Revision() {
		return nil
	}
	// Also where nothing is written: the round has read this range, so no
	// block granted before the round's may be applied after it.
	a.state.header.Revision = d.Revision
	if d.Merge {
		return a.merge(ctx, d.Participants[1].ID())
	}
	a.writeDecided(d.Changes)
	if a.desc.ID() != wire.FirstRange {
		a.settleLeases(d, []*wire.Descriptor{a.desc})
	}
	return nil
}

// decide records a round's commit. A later clock aborts whatever it does not
// find here, so a decision counts only in its own term.
func (a *Applier) decide(term uint64, d *wire.Decision) wire.Failure {
	if d.Round.GetTerm() != term || !wellFormed(d) {
		return wire.Failure_ABORTED
	}
	a.saveRecord(roundRecord(decisionBucket, d.Round), d)
	if d.Merge {
		a.saveRecord(roundRecord(mergeBucket, d.Round), d)
	}
	a.settleLeases(d, d.Participants)
	return wire.Failure_NO_FAILURE
}

func wellFormed(d *wire.Decision) bool {
	return (!d.GetMerge() || len(d.Participants) == 2) && !slices.ContainsFunc(d.GetChanges(), func(c *wire.Change) bool { return c.Kv == nil })
}

func (a *Applier) forget(rounds []*wire.Round) {
	for _, round := range rounds {
		a.batch.DeleteRecord(roundRecord(decisionBucket, round))
	}
}
