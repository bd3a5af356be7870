package statemachine

import (
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/raftstore/storage"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

// directoryBucket holds range 1's list of all ranges, by start key. It is a
// hint: it learns of a change after the fact, and may have gaps meanwhile.
const directoryBucket = "directory"

func directoryRecord(start []byte) string { return directoryBucket + "\x00" + string(start) }

// Directory returns the ranges that range 1 knows of, in key order.
func (s *State) Directory(ctx context.Context) ([]*wire.Descriptor, error) {
	ranges := []*wire.Descriptor{s.Desc()}
	for item := range s.view.Tree().Ascend(bucketSpan(directoryBucket)) {
		desc := &wire.Descriptor{}
		if err := s.readRecord(ctx, item.Key(), desc); asUnreadable(err) != nil {
			continue
		} else if err != nil {
			return nil, err
		}
		if !desc.Overlaps(s.Desc()) {
			ranges = append(ranges, desc)
		}
	}
	return ranges, nil
}

// publish enters each descriptor that is newer than all that it overlaps.
func (a *Applier) publish(ctx context.Context, ranges []*wire.Descriptor) error {
	for _, desc := range ranges {
		overlapped, err := a.listedOver(ctx, desc)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(overlapped, func(old *wire.Descriptor) bool { return old.Generation >= desc.Generation }) {
			continue
		}
		for _, old := range overlapped {
			a.batch.DeleteRecord(directoryRecord(old.Start))
		}
		a.saveRecord(directoryRecord(desc.Start), desc)
	}
	return nil
}

func (a *Applier) listedOver(ctx context.Context, desc *wire.Descriptor) (overlapped []*wire.Descriptor, err error) {
	start, end := bucketSpan(directoryBucket)
	if len(desc.End) > 0 {
		end = directoryRecord(desc.End)
	}
	for item := range a.batch.Index().Descend(start, end) {
		data, err := a.batch.Value(ctx, item.Key(), item.Latest())
		if err != nil {
			return nil, suspendFor(err, storage.ToApply)
		}
		listed := &wire.Descriptor{}
		if err := proto.Unmarshal(data, listed); err != nil {
			return nil, err
		}
		if !listed.Overlaps(desc) {
			break
		}
		overlapped = append(overlapped, listed)
	}
	return overlapped, nil
}
