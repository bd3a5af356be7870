package statemachine

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// Tree keys of the records outside KV. Splits and merges do not move them.
const (
	clusterRecord = "cluster\x00"
	accessBucket  = "auth"
	accessRecord  = accessBucket + "\x00"
	leaseBucket   = "lease"
)

// loadRecord reads a record without which the state cannot be opened. If it is unreadable, the replica is suspended.
func (s *State) loadRecord(ctx context.Context, treeKey string, m proto.Message) error {
	return suspendFor(readRecord(ctx, s.view, storage.ForApply, treeKey, m), storage.ToApply)
}

// readRecord decodes the record under treeKey into m, and leaves m alone if there is none.
func readRecord(ctx context.Context, view *storage.View, purpose storage.Purpose, treeKey string, m proto.Message) error {
	item, err := view.Tree().Get(treeKey)
	if err != nil || item.Len() == 0 {
		return readError(err)
	}
	return decodeRecord(ctx, view, purpose, &item, m)
}

// eachRecord visits the records of a bucket outside KV, in order.
func (s *State) eachRecord(bucket string, visit func(mst.Item) error) error {
	start, end := bucketSpan(bucket)
	return readError(s.view.Tree().Ascend(start, end, visit))
}

func decodeRecord(ctx context.Context, view *storage.View, purpose storage.Purpose, item *mst.Item, m proto.Message) error {
	data, err := view.ValueFor(ctx, purpose, item.Key(), item.Latest())
	if err == nil {
		err = proto.Unmarshal(data, m)
	}
	if err != nil {
		return fmt.Errorf("load record: %w", err)
	}
	return nil
}

// bucketSpan returns the tree keys of a whole bucket.
func bucketSpan(bucket string) (start, end string) {
	return bucket + "\x00", bucket + "\x01"
}

// treeKey returns the key under which the index holds a client's key.
func treeKey(key []byte) string { return storage.KVPrefix + string(key) }

func clientKey(treeKey string) string { return treeKey[len(storage.KVPrefix):] }

// inTree returns the tree keys of a span of clients' keys.
func (s Span) inTree() (start, end string) {
	if len(s.End) == 0 {
		_, end = bucketSpan(storage.KV)
		return treeKey(s.Start), end
	}
	return treeKey(s.Start), treeKey(s.End)
}
