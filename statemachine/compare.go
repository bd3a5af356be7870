package statemachine

import (
	"bytes"
	"cmp"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A compare over a span reads it in pages, so that its memory is bounded.
const (
	compareKeysPerPage   = 4096
	compareValuesPerPage = 64
)

// holds reports whether c is true of every key that it covers.
func holds(ctx context.Context, src Source, c *pb.Compare) (bool, error) {
	onValue := c.Target == pb.Compare_VALUE
	page := &pb.RangeRequest{Key: c.Key, RangeEnd: c.RangeEnd, KeysOnly: !onValue, Limit: compareKeysPerPage}
	if onValue {
		page.Limit = compareValuesPerPage
	}
	for {
		part, err := src.Part(ctx, page)
		if err != nil {
			return false, err
		}
		if len(part.Kvs) == 0 {
			// A missing key has zero in every field, and no value to compare.
			return !onValue && holdsFor(c, nil), nil
		}
		for _, kv := range part.Kvs {
			if !holdsFor(c, kv) {
				return false, nil
			}
		}
		if !part.More {
			return true, nil
		}
		page = cloneRange(page)
		page.Key = successor(part.Kvs[len(part.Kvs)-1].Key)
	}
}

// holdsFor evaluates c on one key. As in etcd, an unknown target compares as equal, and an unknown operator is true.
func holdsFor(c *pb.Compare, kv *mvccpb.KeyValue) bool {
	var sign int
	switch c.Target {
	case pb.Compare_VERSION:
		sign = cmp.Compare(kv.GetVersion(), c.GetVersion())
	case pb.Compare_CREATE:
		sign = cmp.Compare(kv.GetCreateRevision(), c.GetCreateRevision())
	case pb.Compare_MOD:
		sign = cmp.Compare(kv.GetModRevision(), c.GetModRevision())
	case pb.Compare_VALUE:
		sign = bytes.Compare(kv.GetValue(), c.GetValue())
	case pb.Compare_LEASE:
		sign = cmp.Compare(kv.GetLease(), c.GetLease())
	}
	switch c.Result {
	case pb.Compare_EQUAL:
		return sign == 0
	case pb.Compare_NOT_EQUAL:
		return sign != 0
	case pb.Compare_GREATER:
		return sign > 0
	case pb.Compare_LESS:
		return sign < 0
	}
	return true
}
