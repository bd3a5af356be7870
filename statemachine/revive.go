package statemachine

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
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

// RebuildHeader returns a header for a range that has kept its records and lost
// its state. Nothing says how much history is whole, so all of it counts as compacted.
func RebuildHeader(lost storage.LostRange) ([]byte, error) {
	header := &wire.Header{Revision: max(lost.Revision, 1), Compaction: neverCompacted()}
	header.Compaction.Point = header.Revision
	if lost.LastRangeID > wire.FirstRange || lost.Desc.ID() != wire.FirstRange {
		header.Sharding = &wire.Sharding{Sharded: true}
	}
	// The lease clock had reached the newest grant or renewal.
	for key, value := range lost.Records {
		var l wire.Lease
		if start, _ := bucketSpan(leaseBucket); strings.HasPrefix(key, start) && proto.Unmarshal(value, &l) == nil {
			header.LeaseClock = &wire.LeaseClock{Now: max(header.LeaseClock.GetNow(), l.Deadline-l.Ttl*1000)}
		}
	}
	const unseenRanges = 1000
	return Revive(encode(header), &wire.Revival{Desc: lost.Desc, LastRangeId: uint64(lost.LastRangeID) + unseenRanges})
}
