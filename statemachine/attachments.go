package statemachine

import (
	"math"

	"github.com/flotilla-kv/flotilla/storage/mst"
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

// attachments indexes a range's live keys by their lease.
type attachments struct{ sharedSet[attachment] }

func indexAttachments(tree mst.View) (s attachments) {
	for item := range tree.Ascend(Span{}.inTree()) {
		if lease := item.Latest().Lease; lease != 0 {
			s.put(attachment{lease, item.Key()})
		}
	}
	return s
}

// LeaseKeys returns the range's keys that are attached to a lease, in order.
func (s *State) LeaseKeys(id int64) [][]byte { return s.attached.clientKeys(id) }

func (s attachments) clientKeys(id int64) (keys [][]byte) {
	for _, key := range s.treeKeys(id) {
		keys = append(keys, []byte(clientKey(key)))
	}
	return keys
}

func (s attachments) treeKeys(id int64) (treeKeys []string) {
	for at := range s.from(attachment{lease: id}) {
		if at.lease != id {
			break
		}
		treeKeys = append(treeKeys, at.treeKey)
	}
	return treeKeys
}

// removeFrom removes and returns the attachments of the keys at or above start, ordered by lease.
func (s *attachments) removeFrom(start []byte) (removed []attachment) {
	boundary := treeKey(start)
	for at := range s.from(firstAttachment) {
		if at.treeKey >= boundary {
			removed = append(removed, at)
		}
	}
	for _, at := range removed {
		s.remove(at)
	}
	return removed
}
