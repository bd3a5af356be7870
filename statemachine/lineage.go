package statemachine

import (
	"fmt"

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

// KeyLineage checks that a key's later versions can descend from its earlier ones, without holding either in memory (I2).
type KeyLineage struct {
	earlier  mst.Item
	revision int64
	// kept is the position of the first earlier version that no sweep can have removed. unseen counts those from there on that See has not
	// met.
	kept, unseen int
	contradicted bool
}

// Key starts the check of one key, given as the earlier state has it.
func (l Lineage) Key(earlier mst.Item) (k KeyLineage, err error) {
	k = KeyLineage{earlier: earlier, revision: l.Revision, kept: earlier.Len()}
	// A sweep past the earlier revision may have removed every version, so none is required in that case.
	if l.sweptTo <= l.Revision {
		k.kept, err = obsolete(&earlier, l.sweptTo)
	}
	k.unseen = earlier.Len() - k.kept
	return k, err
}

// See checks one of the key's later versions. Each must be given once.
func (k *KeyLineage) See(later mst.Version) error {
	if later.Rev > k.revision {
		return nil
	}
	i, found, err := k.earlier.Search(later.Rev, later.Op)
	var held mst.Version
	if found {
		held, err = k.earlier.Index(i)
	}
	if k.contradicted = k.contradicted || !found || held.Digest != later.Digest; i >= k.kept {
		k.unseen--
	}
	return err
}

// Holds reports whether the versions given to See can descend from the earlier ones.
func (k *KeyLineage) Holds() bool { return !k.contradicted && k.unseen == 0 }
