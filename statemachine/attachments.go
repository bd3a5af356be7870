package statemachine

import (
	"math"

	"github.com/flotilla-kv/flotilla/wire"
)

// attachment says that a live key has a lease.
type attachment struct {
	lease   int64
	treeKey string
}

var firstAttachment = attachment{lease: math.MinInt64}

func (a attachment) Less(b attachment) bool {
	return a.lease < b.lease || a.lease == b.lease && a.treeKey < b.treeKey
}

// LeaseKeys returns the range's keys that are attached to a lease, in order.
func (s *State) LeaseKeys(id int64) (keys [][]byte) {
	for _, key := range s.attachedTo(id) {
		keys = append(keys, []byte(clientKey(key)))
	}
	return keys
}

func (s *State) attachedTo(id int64) (treeKeys []string) {
	for at := range s.attached.from(attachment{lease: id}) {
		if at.lease != id {
			break
		}
		treeKeys = append(treeKeys, at.treeKey)
	}
	return treeKeys
}

func (s *State) indexAttachments() {
	for item := range s.view.Tree().Ascend(Span{}.inTree()) {
		if lease := item.Latest().Lease; lease != 0 {
			s.attached.put(attachment{lease, item.Key()})
		}
	}
}

// keepKeys forgets the attachments outside left, after a split.
func (a *Applier) keepKeys(left *wire.Descriptor) {
	_, end := Span{End: left.End}.inTree()
	var gone []attachment
	for at := range a.state.attached.from(firstAttachment) {
		if at.treeKey >= end {
			gone = append(gone, at)
		}
	}
	for _, at := range gone {
		a.state.attached.remove(at)
	}
}

// absorbKeys takes over the attachments and compaction state of a range that is merged into this one.
func (a *Applier) absorbKeys(right *State) {
	for at := range right.attached.from(firstAttachment) {
		a.state.attached.put(at)
	}
	a.state.header.Compaction = mergeCompaction(a.state.header.Compaction, right.header.Compaction)
}
