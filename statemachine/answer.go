package statemachine

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// Final reports whether the state can answer r: no more changes at or below r's revision can reach this range.
func (s *State) Final(r *wire.ReadRequest) bool {
	if r.Round != nil {
		return s.LockedBy(r.Round)
	}
	return s.Revision() >= r.Revision || s.Revision() >= r.Mark && !s.Locked()
}

// Answer reads as much of r's span, from its start, as the range owns. It checks ownership and Final on one state: after a split the keys
// may belong to another range, for which r.Mark says nothing.
func (s *State) Answer(ctx context.Context, r *wire.ReadRequest) (_ *wire.ReadResponse, err error) {
	answer := &wire.ReadResponse{Desc: s.Desc(), Applied: s.Revision()}
	span := Span{r.Span.GetStart(), r.Span.GetEnd()}
	switch {
	case !s.Desc().Contains(span.Start):
		answer.Refusal = wire.Failure_WRONG_RANGE
		return answer, nil
	case !s.Final(r):
		answer.Refusal = wire.Failure_BEHIND
		return answer, nil
	}
	span = span.Within(s.Desc())
	switch q := r.Query.(type) {
	case *wire.ReadRequest_Part:
		answer.Part, err = s.At(r.Revision).Part(ctx, narrow(q.Part, span))
	case *wire.ReadRequest_Size:
		answer.PartKeys, answer.PartBytes, err = s.At(r.Revision).Size(ctx, narrow(q.Size, span))
	case *wire.ReadRequest_Changes:
		c := q.Changes
		answer.Changes, err = s.Changes(ctx, &wire.ChangesRequest{
			Start: span.Start, End: span.End, After: c.After, Through: r.Revision, MaxBytes: c.MaxBytes, PrevKv: c.PrevKv,
			MaxRevisionBytes: c.MaxRevisionBytes,
		})
	case *wire.ReadRequest_Hash:
		if q.Hash < s.header.Compaction.GetTarget() {
			return nil, errCompacted
		}
		answer.Hash, err = s.Hash(span, r.Revision, q.Hash)
	case *wire.ReadRequest_LeaseKeys:
		answer.LeaseKeys, err = s.leaseKeysIn(ctx, q.LeaseKeys, span)
	case *wire.ReadRequest_Heads:
		answer.Part, err = s.At(r.Revision).heads(ctx, q.Heads.GetKeys())
	case *wire.ReadRequest_Swept:
		answer.Swept = !s.NeedsSweep(q.Swept)
	}
	return answer, err
}

// heads returns those of the keys that exist, without their values.
func (rd *Reader) heads(ctx context.Context, keys [][]byte) (*pb.RangeResponse, error) {
	all := &pb.RangeResponse{}
	for _, key := range keys {
		one, err := rd.Part(ctx, &pb.RangeRequest{Key: key, KeysOnly: true})
		if err != nil {
			return nil, err
		}
		all.Kvs = append(all.Kvs, one.Kvs...)
	}
	return all, nil
}

// narrow returns r restricted to the keys in span.
func narrow(r *pb.RangeRequest, span Span) *pb.RangeRequest {
	if len(r.RangeEnd) == 0 {
		return r
	}
	r = cloneRange(r)
	r.Key, r.RangeEnd = span.Start, span.End
	if len(span.End) == 0 {
		r.RangeEnd = []byte{0}
	}
	return r
}

// Records answers a read of the cluster's own records, in range 1. The answer includes the Access record if the caller has another epoch,
// so that the caller never checks what it read against older permissions (R1).
func (s *State) Records(ctx context.Context, r *wire.RecordsRequest) (_ *wire.RecordsResponse, err error) {
	answer := &wire.RecordsResponse{AppliedIndex: s.view.State().AppliedIndex, Cluster: s.cluster, Compaction: s.Compacted()}
	if s.access.Epoch != r.KnownAccessEpoch {
		answer.Access = s.access
	}
	switch r.Kind {
	case wire.RecordsRequest_LEASE:
		answer.Lease, answer.LeaseClock = s.Lease(r.LeaseId), s.LeaseTime()
	case wire.RecordsRequest_LEASE_IDS:
		for l := range s.Leases() {
			answer.LeaseIds = append(answer.LeaseIds, l.Id)
		}
	case wire.RecordsRequest_DIRECTORY:
		answer.Directory, err = s.Directory(ctx)
	}
	return answer, err
}
