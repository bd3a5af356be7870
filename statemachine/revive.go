package statemachine

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// RevisionJump is how far a revived range 1 skips, to pass every revision that the lost replicas gave out.
const RevisionJump = 1_000_000_000

// Revive returns the header with which a range starts again after losing its
// quorum. An empty header stands for a range of which nothing is left.
func Revive(machine []byte, revival *wire.Revival) ([]byte, error) {
	header := &wire.Header{}
	if len(machine) == 0 {
		header = &wire.Header{Compaction: neverCompacted(), Sharding: &wire.Sharding{Sharded: true}}
	} else if err := proto.Unmarshal(machine, header); err != nil {
		return nil, fmt.Errorf("decode range header: %w", err)
	}
	if revival.Desc.ID() != wire.FirstRange {
		return encode(header), nil
	}
	// The survivor may have missed the first split.
	if header.Sharding.GetSharded() || len(revival.Desc.End) > 0 {
		header.Sharding = &wire.Sharding{
			Sharded: true, Lock: header.Sharding.GetLock(), Ceiling: header.Sharding.GetCeiling(),
			LastRangeId: max(header.Sharding.GetLastRangeId(), revival.LastRangeId),
		}
	}
	skipRevisions(header)
	return encode(header), nil
}

// SkipRevisions takes range 1 past every revision that a lost write may have had.
func (a *Applier) SkipRevisions() { skipRevisions(a.state.header) }

func skipRevisions(header *wire.Header) {
	now := max(header.Revision, header.Sharding.GetCeiling()) + RevisionJump
	if header.Sharding.GetSharded() {
		header.Sharding.Ceiling = now
	} else {
		header.Revision = now
	}
	// Clients that saw a lost write must list again, and a compaction tells them so.
	header.Compaction.Point = now
}
