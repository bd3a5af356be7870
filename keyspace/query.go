package keyspace

import (
	"cmp"
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Revision implements statemachine.Source.
func (v *view) Revision() int64 { return v.revision }

// Compacted implements statemachine.Source.
func (v *view) Compacted() int64 { return v.compacted }

// Part implements statemachine.Source.
func (v *view) Part(ctx context.Context, r *pb.RangeRequest) (resp *pb.RangeResponse, err error) {
	if v.mode == unsplit {
		resp, err = v.state.At(v.revision).Part(ctx, r)
	} else {
		resp, err = v.partAcrossRanges(ctx, r)
	}
	return resp, viewError(err)
}

// viewError tells a compaction that came after the view from one that the client should hear of.
// Every request has passed a check against the view's own compaction point before it reads a range.
func viewError(err error) error {
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return errViewCompacted
	}
	return err
}

// stopsAtLimit reports whether r's reply holds only the first keys of its span.
func stopsAtLimit(r *pb.RangeRequest) bool {
	return r.Limit > 0 && r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND
}

func (v *view) partAcrossRanges(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	span := statemachine.SpanOf(r.Key, r.RangeEnd)
	if span.Empty() {
		return &pb.RangeResponse{}, nil
	}
	query := func(r *pb.RangeRequest) *wire.ReadRequest {
		return &wire.ReadRequest{Revision: cmp.Or(max(r.Revision, 0), v.revision), Query: &wire.ReadRequest_Part{Part: r}}
	}
	var parts []*pb.RangeResponse
	rest, more := r, true
	if len(r.RangeEnd) == 0 || stopsAtLimit(r) {
		// Read range by range until the limit is passed. The remaining ranges are only counted.
		for found, full := int64(0), r.CountOnly && len(r.RangeEnd) > 0; more && !full; {
			answer, err := v.readRange(ctx, span, query(r))
			if err != nil {
				return nil, err
			}
			parts, found = append(parts, answer.Part), found+int64(len(answer.Part.Kvs))
			span, more = beyond(span, answer.Desc)
			full = found > r.Limit || answer.Part.More
		}
		if more {
			rest = proto.CloneOf(r)
			rest.CountOnly = true
		}
	}
	if more {
		answers, err := v.gather(ctx, span, query(rest))
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			parts = append(parts, answer.Part)
		}
	}
	return statemachine.MergeParts(r, parts), nil
}

// Size implements statemachine.Source. Like Part, it stops at the range in which the limit is passed.
func (v *view) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	query := &wire.ReadRequest{Revision: cmp.Or(max(r.Revision, 0), v.revision), Query: &wire.ReadRequest_Size{Size: r}}
	span := statemachine.SpanOf(r.Key, r.RangeEnd)
	for more := !span.Empty(); more && (!stopsAtLimit(r) || keys < r.Limit); {
		answer, err := v.readRange(ctx, span, query)
		if err != nil {
			return 0, 0, viewError(err)
		}
		keys, bytes = keys+answer.PartKeys, bytes+answer.PartBytes
		span, more = beyond(span, answer.Desc)
	}
	return keys, bytes, nil
}

// Heads implements commit.LockedRanges.
func (v *view) Heads(ctx context.Context, keysByRange [][][]byte) ([]*mvccpb.KeyValue, error) {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxParallelReads)
	found := make([][]*mvccpb.KeyValue, len(keysByRange))
	for i, keys := range keysByRange {
		group.Go(func() error {
			query := &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_Heads{Heads: &wire.Keys{Keys: keys}}}
			answer, err := v.readRange(ctx, statemachine.Span{Start: keys[0]}, query)
			found[i] = answer.GetPart().GetKvs()
			return err
		})
	}
	err := group.Wait()
	return slices.Concat(found...), err
}

// LeaseKeys reads range 1, and the spans beyond it that the lease is registered for.
func (v *view) LeaseKeys(ctx context.Context, lease *wire.Lease) ([][]byte, error) {
	query := &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_LeaseKeys{LeaseKeys: lease.Id}}
	first, err := v.readRange(ctx, statemachine.Span{}, query)
	if err != nil || len(first.Desc.End) == 0 {
		return first.GetLeaseKeys(), err
	}
	keys := slices.Clip(first.LeaseKeys)
	for _, s := range lease.Spans {
		span := statemachine.Span{Start: s.Start, End: s.End}.Within(&wire.Descriptor{Start: first.Desc.End})
		if span.Empty() {
			continue
		}
		answers, err := v.walk(ctx, span, query)
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			keys = append(keys, answer.LeaseKeys...)
		}
	}
	return keys, nil
}
