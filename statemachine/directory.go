package statemachine

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// directoryBucket holds range 1's list of all ranges, by start key. It is only a hint: it is updated after a range
// has changed, and may have gaps meanwhile.
const directoryBucket = "directory"

func directoryRecord(start []byte) string { return directoryBucket + "\x00" + string(start) }

// Directory returns the ranges that range 1 knows of and can read, in key order.
func (s *State) Directory(ctx context.Context) ([]*wire.Descriptor, error) {
	ranges, _, err := s.readDirectory(ctx)
	return ranges, err
}

// CheckDirectory sets publication.Unreadable to the directory records that cannot be read. Applying the publication removes those records
// first, so that no replica has to read them (K1).
func (s *State) CheckDirectory(ctx context.Context, publication *wire.Directory) (err error) {
	_, publication.Unreadable, err = s.readDirectory(ctx)
	return err
}

func (s *State) readDirectory(ctx context.Context) (ranges []*wire.Descriptor, unreadable [][]byte, _ error) {
	ranges = []*wire.Descriptor{s.Desc()}
	err := s.eachRecord(directoryBucket, func(item mst.Item) error {
		desc := &wire.Descriptor{}
		switch err := decodeRecord(ctx, s.view, storage.ForRead, &item, desc); {
		case asUnreadable(err) != nil:
			unreadable = append(unreadable, []byte(strings.TrimPrefix(item.Key(), directoryRecord(nil))))
		case err != nil:
			return err
		case !desc.Overlaps(s.Desc()):
			ranges = append(ranges, desc)
		}
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	return ranges, unreadable, nil
}

// publishRanges stores each descriptor in place of those that it overlaps, provided that it is newer than all of them.
func publishRanges(ctx context.Context, batch *storage.Batch, publication *wire.Directory) error {
	for _, start := range publication.Unreadable {
		batch.DeleteRecord(directoryRecord(start))
	}
	for _, desc := range publication.Ranges {
		if err := batch.Err(); err != nil {
			return err // The deletes above may not have happened, so going on could read an unreadable record.
		}
		overlapped, err := overlappingRanges(ctx, batch, desc)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(overlapped, func(old *wire.Descriptor) bool { return old.Generation >= desc.Generation }) {
			continue
		}
		for _, old := range overlapped {
			batch.DeleteRecord(directoryRecord(old.Start))
		}
		batch.SetRecord(directoryRecord(desc.Start), wire.Canonical(desc))
	}
	return nil
}

func overlappingRanges(ctx context.Context, batch *storage.Batch, desc *wire.Descriptor) (overlapped []*wire.Descriptor, err error) {
	start, end := bucketSpan(directoryBucket)
	if len(desc.End) > 0 {
		end = directoryRecord(desc.End)
	}
	err = batch.Index().Descend(start, end, func(item mst.Item) error {
		data, err := batch.Value(ctx, item.Key(), item.Latest())
		if err != nil {
			return suspendFor(err, storage.ToApply)
		}
		listed := &wire.Descriptor{}
		if err := proto.Unmarshal(data, listed); err != nil {
			return err
		}
		if !listed.Overlaps(desc) {
			return mst.Stop
		}
		overlapped = append(overlapped, listed)
		return nil
	})
	return overlapped, err
}
