package statemachine

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
)

// These records stay in range 1 through splits and merges.
const (
	clusterRecord = "cluster\x00"
	accessBucket  = "auth"
	accessRecord  = accessBucket + "\x00"
	leaseBucket   = "lease"
)

// loadRecord is readRecord for a record without which the state cannot be opened.
func (s *State) loadRecord(ctx context.Context, treeKey string, m proto.Message) error {
	return suspendFor(s.readRecordFor(ctx, storage.ForApply, treeKey, m), storage.ToApply)
}

// readRecord decodes the record under treeKey into m, and leaves m alone if there is none.
func (s *State) readRecord(ctx context.Context, treeKey string, m proto.Message) error {
	return s.readRecordFor(ctx, storage.ForRead, treeKey, m)
}

func (s *State) readRecordFor(ctx context.Context, purpose storage.Purpose, treeKey string, m proto.Message) error {
	item := s.view.Tree().Get(treeKey)
	if item == nil {
		return nil
	}
	data, err := s.view.ValueFor(ctx, purpose, treeKey, item.Latest())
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

// treeKey returns the index's name for a client's key.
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

// encode cannot fail: every string in m came out of a message that was decoded.
func encode(m proto.Message) []byte {
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", m, err))
	}
	return data
}
