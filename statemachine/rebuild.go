package statemachine

import (
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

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
