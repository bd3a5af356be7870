package commit

import (
	"context"
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// heads is a statemachine.Source with a cache of some keys' metadata, without their values. That is
// all that puts, deletions and most compares need.
type heads struct {
	statemachine.Source
	// known is the cache, by key. An entry is nil if the key does not exist.
	known map[string]*mvccpb.KeyValue
}

// readAhead reads the single keys that commands name, with one call to each
// range. Key by key, a range on another node would cost a round trip for each.
func (r *Round) readAhead(ctx context.Context, locked LockedRanges, commands []*wire.Command) (heads, error) {
	h, byRange := heads{locked, map[string]*mvccpb.KeyValue{}}, map[int][][]byte{}
	for _, c := range commands {
		for key, rangeEnd := range statemachine.Spans(c) {
			if _, seen := h.known[string(key)]; !seen && len(rangeEnd) == 0 {
				i := r.after(key)
				h.known[string(key)], byRange[i] = nil, append(byRange[i], key)
			}
		}
	}
	found, err := locked.Heads(ctx, slices.Collect(maps.Values(byRange)))
	for _, kv := range found {
		h.known[string(kv.Key)] = kv
	}
	return h, err
}

// Part implements statemachine.Source.
func (h heads) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if kv, ok := h.known[string(r.Key)]; ok && len(r.RangeEnd) == 0 && r.Revision <= 0 {
		if kv == nil {
			return &pb.RangeResponse{}, nil
		}
		if r.KeysOnly && !r.CountOnly && !statemachine.Filtered(r) {
			return &pb.RangeResponse{Count: 1, Kvs: []*mvccpb.KeyValue{proto.CloneOf(kv)}}, nil
		}
	}
	return h.Source.Part(ctx, r)
}
