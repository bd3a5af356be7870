package statemachine

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Lineage checks that a later state of a range can descend from an earlier one. Whatever the entries between them
// did, a key's history only grows at its end, and is only swept at its start.
type Lineage struct {
	// Revision is the earlier state's revision. Versions above it are not checked.
	Revision int64
	// sweptTo is the furthest that a sweep may have gone in the later state.
	sweptTo int64
}

// NewLineage returns the lineage of two states of one range.
func NewLineage(earlier, later *wire.RangeState) (Lineage, error) {
	var before, after wire.Header
	if later.AppliedIndex < earlier.AppliedIndex {
		return Lineage{}, fmt.Errorf("entry %d does not follow entry %d", later.AppliedIndex, earlier.AppliedIndex)
	}
	if err := proto.Unmarshal(earlier.Machine, &before); err != nil {
		return Lineage{}, err
	}
	err := proto.Unmarshal(later.Machine, &after)
	return Lineage{Revision: before.Revision, sweptTo: after.Compaction.GetTarget()}, err
}

// Allows reports whether a key with the earlier versions can later have exactly the given ones. Those must be in
// order, and at or below Revision.
func (l Lineage) Allows(earlier *mst.Item, later []mst.Version) (bool, error) {
	for _, v := range later {
		if held, found, err := earlier.Find(v.Rev, v.Op); !found || held.Digest != v.Digest {
			return false, err
		}
	}
	if l.sweptTo > l.Revision {
		return true, nil // A write that the earlier state never saw may have let the sweep take everything.
	}
	from, err := obsolete(earlier, l.sweptTo)
	if err != nil {
		return false, err
	}
	found := true
	err = earlier.Versions(from, earlier.Len(), func(v mst.Version) error {
		if _, found = slices.BinarySearchFunc(later, v, mst.Version.Compare); !found {
			return mst.Stop
		}
		return nil
	})
	return found && err == nil, err
}
