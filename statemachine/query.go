package statemachine

import (
	"bytes"
	"cmp"
	"context"
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Source is the keys of one range or of many, at one revision.
type Source interface {
	// Revision returns the revision that a read of the latest state sees.
	Revision() int64
	// Compacted returns the compaction point.
	Compacted() int64
	// Part returns the first r.Limit keys in r's order that pass its filters, with Count and More but no header. Ties are in key order, and
	// KeysOnly keeps the lease. Parts of disjoint keys are joined with MergeParts.
	Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error)
	// Size returns how many keys Part would read for r, and the memory that they
	// would take. It goes by the index alone, so all replicas agree.
	Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error)
}

// Range answers r as etcd does. The reply's header holds only the revision.
func Range(ctx context.Context, src Source, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if r.Revision > 0 {
		if err := checkRevision(src, r.Revision); err != nil {
			return nil, err
		}
	}
	resp, err := src.Part(ctx, partFor(r))
	if err != nil {
		return nil, err
	}
	if sortsFirstKeys(r) {
		sortAndCut(r, resp)
	}
	if r.KeysOnly {
		for _, kv := range resp.Kvs {
			kv.Value = nil
			// etcd keeps the lease in a keys-only reply only if it sorts by value.
			if r.SortTarget != pb.RangeRequest_VALUE {
				kv.Lease = 0
			}
		}
	}
	resp.Header = &pb.ResponseHeader{Revision: src.Revision()}
	return resp, nil
}

// partFor returns what must be read to answer r.
func partFor(r *pb.RangeRequest) *pb.RangeRequest {
	byValue := r.SortTarget == pb.RangeRequest_VALUE
	if !byValue && !sortsFirstKeys(r) {
		return r
	}
	part := cloneRange(r)
	part.KeysOnly = r.KeysOnly && !byValue
	if sortsFirstKeys(r) {
		part.SortTarget, part.Limit = pb.RangeRequest_KEY, widen(r.Limit, 1)
	}
	return part
}

// sortsFirstKeys reports whether r has a sort target and a limit, but no sort order and no filter. etcd then sorts
// only the first limit+1 keys.
func sortsFirstKeys(r *pb.RangeRequest) bool {
	return r.SortTarget != pb.RangeRequest_KEY && r.SortOrder == pb.RangeRequest_NONE && r.Limit > 0 && !Filtered(r)
}

// MergeParts joins the answers that sources with disjoint keys gave to r.
func MergeParts(r *pb.RangeRequest, parts []*pb.RangeResponse) *pb.RangeResponse {
	if len(parts) == 1 {
		return parts[0]
	}
	merged := &pb.RangeResponse{}
	for _, part := range parts {
		merged.Kvs = append(merged.Kvs, part.Kvs...)
		merged.Count += part.Count
		merged.More = merged.More || part.More
	}
	sortAndCut(r, merged)
	return merged
}

func checkRevision(src Source, revision int64) error {
	switch {
	case revision > src.Revision():
		return errFutureRevision
	case revision < src.Compacted():
		return errCompacted
	}
	return nil
}

func sortAndCut(r *pb.RangeRequest, resp *pb.RangeResponse) {
	slices.SortFunc(resp.Kvs, func(a, b *mvccpb.KeyValue) int { return order(r, a, b) })
	if r.Limit > 0 && int64(len(resp.Kvs)) > r.Limit {
		clear(resp.Kvs[r.Limit:])
		resp.Kvs, resp.More = resp.Kvs[:r.Limit], true
	}
}

// order compares two keys by r's sort options.
func order(r *pb.RangeRequest, a, b *mvccpb.KeyValue) int {
	var c int
	switch r.SortTarget {
	case pb.RangeRequest_VERSION:
		c = cmp.Compare(a.Version, b.Version)
	case pb.RangeRequest_CREATE:
		c = cmp.Compare(a.CreateRevision, b.CreateRevision)
	case pb.RangeRequest_MOD:
		c = cmp.Compare(a.ModRevision, b.ModRevision)
	case pb.RangeRequest_VALUE:
		c = bytes.Compare(a.Value, b.Value)
	default:
		c = bytes.Compare(a.Key, b.Key)
	}
	switch {
	case c == 0:
		return bytes.Compare(a.Key, b.Key)
	case r.SortOrder == pb.RangeRequest_DESCEND:
		return -c
	}
	return c
}

// Filtered reports whether r leaves out keys by their revisions.
func Filtered(r *pb.RangeRequest) bool {
	return r.MinModRevision != 0 || r.MaxModRevision != 0 || r.MinCreateRevision != 0 || r.MaxCreateRevision != 0
}

func passesFilters(r *pb.RangeRequest, created, modified int64) bool {
	return modified >= r.MinModRevision && (r.MaxModRevision == 0 || modified <= r.MaxModRevision) &&
		created >= r.MinCreateRevision && (r.MaxCreateRevision == 0 || created <= r.MaxCreateRevision)
}

// widen raises a limit by n. Zero means no limit, in both the argument and the result.
func widen(limit, n int64) int64 {
	if limit <= 0 || limit > math.MaxInt64-n {
		return 0
	}
	return limit + n
}

// cloneRange is a shallow copy, without the reflection of proto.Clone.
func cloneRange(r *pb.RangeRequest) *pb.RangeRequest {
	return &pb.RangeRequest{
		Key: r.Key, RangeEnd: r.RangeEnd, Limit: r.Limit, Revision: r.Revision,
		SortOrder: r.SortOrder, SortTarget: r.SortTarget,
		Serializable: r.Serializable, KeysOnly: r.KeysOnly, CountOnly: r.CountOnly,
		MinModRevision: r.MinModRevision, MaxModRevision: r.MaxModRevision,
		MinCreateRevision: r.MinCreateRevision, MaxCreateRevision: r.MaxCreateRevision,
	}
}
