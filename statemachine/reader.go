package statemachine

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// values is where a Reader gets values: a storage view, or a batch, which also sees its own writes.
type values interface {
	Value(ctx context.Context, treeKey string, v mst.Version) ([]byte, error)
	StoredValues(count int, at func(i int) (treeKey string, v mst.Version)) [storage.GroupSize][]byte
}

// Reader is one range's keys as a Source. Keys outside the range read as absent.
type Reader struct {
	index     mst.View
	values    values
	revision  int64
	compacted int64
	// state supplies the count cache and pins. It is nil while applying.
	state *State
}

// At returns a reader that takes revision as the latest. In a sharded store that is the oracle's revision, which
// may lie above or below the range's own.
func (s *State) At(revision int64) *Reader {
	return &Reader{index: s.view.Tree().View, values: s.view, revision: revision, compacted: s.Compacted(), state: s}
}

// Revision implements Source.
func (rd *Reader) Revision() int64 { return rd.revision }

// Compacted implements Source.
func (rd *Reader) Compacted() int64 { return rd.compacted }

// keyVersion is a live key at the revision being read.
type keyVersion struct {
	key     string
	version mst.Version
}

// Part implements Source. It reads only the values that it returns, unless it sorts by value. In key order it stops at the limit.
func (rd *Reader) Part(ctx context.Context, r *pb.RangeRequest) (resp *pb.RangeResponse, err error) {
	switch revision := rd.revisionFor(r); {
	case revision < rd.compacted:
		return nil, errCompacted
	case len(r.RangeEnd) == 0:
		resp, err = rd.oneKey(ctx, r, revision)
	default:
		resp, err = rd.manyKeys(ctx, r, revision)
	}
	return resp, readError(err)
}

func (rd *Reader) manyKeys(ctx context.Context, r *pb.RangeRequest, revision int64) (resp *pb.RangeResponse, err error) {
	resp = &pb.RangeResponse{}
	span := SpanOf(r.Key, r.RangeEnd)
	if span.Empty() {
		return resp, nil
	}
	if rd.state != nil {
		defer rd.state.pin()()
	}
	start, end := span.inTree()
	if resp.Count, err = rd.count(start, end, revision); err != nil || resp.Count == 0 || r.CountOnly {
		return resp, err
	}
	candidates := rd.matching(start, end, r, revision)
	limit := int(resp.Count)
	if r.Limit > 0 {
		limit = int(min(r.Limit, resp.Count))
	}
	switch r.SortTarget {
	case pb.RangeRequest_VALUE:
		return resp, rd.fillByValue(ctx, r, candidates, limit, resp)
	case pb.RangeRequest_KEY:
	default:
		candidates = lowest(r, candidates, limit+1)
	}
	return resp, rd.fill(ctx, r, candidates, limit, resp)
}

// Size implements Source.
func (rd *Reader) Size(_ context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	revision := rd.revisionFor(r)
	if revision < rd.compacted {
		return 0, 0, errCompacted
	}
	span := SpanOf(r.Key, r.RangeEnd)
	if span.Empty() || r.CountOnly {
		return 0, 0, nil
	}
	if rd.state != nil && len(r.RangeEnd) > 0 {
		defer rd.state.pin()()
	}
	start, end := span.inTree()
	candidates := rd.matching(start, end, r, revision)
	byValue := r.SortTarget == pb.RangeRequest_VALUE
	if r.SortTarget != pb.RangeRequest_KEY && !byValue && r.Limit > 0 {
		candidates = lowest(r, candidates, int(min(r.Limit, math.MaxInt32)))
	}
	var largest int64
	err := candidates(func(p keyVersion) error {
		cost := int64(p.cost(!r.KeysOnly || byValue))
		if keys, bytes, largest = keys+1, bytes+cost, max(largest, cost); keys == r.Limit && !byValue {
			return mst.Stop
		}
		return nil
	})
	if 0 < r.Limit && r.Limit < keys {
		// The index cannot tell which values sort first, so assume that the largest do.
		keys, bytes = r.Limit, min(bytes, r.Limit*largest)
	}
	return keys, bytes, readError(err)
}

// revisionFor returns the revision at which r reads.
func (rd *Reader) revisionFor(r *pb.RangeRequest) int64 {
	if r.Revision > 0 {
		return r.Revision
	}
	return rd.revision
}

func (rd *Reader) oneKey(ctx context.Context, r *pb.RangeRequest, revision int64) (*pb.RangeResponse, error) {
	key := treeKey(r.Key)
	v, live, err := liveAt(rd.index, key, revision)
	if !live {
		return &pb.RangeResponse{}, err
	}
	if r.CountOnly || !passesFilters(r, v.Create, v.Rev) {
		return &pb.RangeResponse{Count: 1}, nil
	}
	p := keyVersion{key, v}
	if err := new(meter).add(ctx, p.cost(!r.KeysOnly)); err != nil {
		return nil, err
	}
	reply := new(struct {
		resp pb.RangeResponse
		list [1]*mvccpb.KeyValue
		kv   mvccpb.KeyValue
	})
	reply.list[0] = &reply.kv
	reply.resp.Count, reply.resp.Kvs = 1, reply.list[:]
	return &reply.resp, p.read(ctx, rd.values, r.Key, !r.KeysOnly, &reply.kv)
}

// liveAt returns the version that a key had at revision, if it was live.
func liveAt(index mst.View, treeKey string, revision int64) (_ mst.Version, live bool, _ error) {
	item, err := index.Get(treeKey)
	if err != nil {
		return mst.Version{}, false, err
	}
	v, found, err := item.At(revision)
	return v, found && v.Kind != mst.Tombstone, err
}

// scan visits keys in turn. visit may return mst.Stop to end it.
type scan func(visit func(keyVersion) error) error

// matching scans the keys of a span that are live at revision and pass r's filters.
func (rd *Reader) matching(start, end string, r *pb.RangeRequest, revision int64) scan {
	return func(visit func(keyVersion) error) error {
		match := func(item mst.Item) error {
			v, found, err := item.At(revision)
			if found && v.Kind != mst.Tombstone && passesFilters(r, v.Create, v.Rev) {
				return visit(keyVersion{item.Key(), v})
			}
			return err
		}
		if r.SortTarget == pb.RangeRequest_KEY && r.SortOrder == pb.RangeRequest_DESCEND {
			return rd.index.Descend(start, end, match)
		}
		return rd.index.Ascend(start, end, match)
	}
}

// lowest scans the first n candidates in r's order by version or revision. It holds at most 2n. The candidates must come in key order.
func lowest(r *pb.RangeRequest, candidates scan, n int) scan {
	rank := func(p keyVersion) int64 {
		value := p.version.Count
		switch r.SortTarget {
		case pb.RangeRequest_CREATE:
			value = p.version.Create
		case pb.RangeRequest_MOD:
			value = p.version.Rev
		}
		if r.SortOrder == pb.RangeRequest_DESCEND {
			return -value
		}
		return value
	}
	var kept []keyVersion
	cut := func() {
		slices.SortFunc(kept, func(a, b keyVersion) int { return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.key, b.key)) })
		kept = kept[:min(n, len(kept))]
	}
	return func(visit func(keyVersion) error) error {
		sorted := false
		err := candidates(func(p keyVersion) error {
			if sorted && rank(p) >= rank(kept[n-1]) {
				return nil
			}
			if kept = append(kept, p); len(kept) == 2*n {
				cut()
				sorted = true
			}
			return nil
		})
		cut()
		for i := 0; i < len(kept) && err == nil; i++ {
			err = visit(kept[i])
		}
		if errors.Is(err, mst.Stop) {
			return nil
		}
		return err
	}
}

// fill puts the first limit candidates in resp. It charges the meter for all of them before it reads any value.
func (rd *Reader) fill(ctx context.Context, r *pb.RangeRequest, candidates scan, limit int, resp *pb.RangeResponse) error {
	var (
		selected = make([]keyVersion, 0, min(limit, 1024))
		keyBytes int
		m        meter
	)
	err := candidates(func(p keyVersion) error {
		if len(selected) == limit {
			resp.More = true
			return mst.Stop
		}
		if err := m.add(ctx, p.cost(!r.KeysOnly)); err != nil {
			return err
		}
		if len(selected) == cap(selected) {
			selected = slices.Grow(selected, min(7*len(selected), limit-len(selected))) // append grows in small steps
		}
		selected = append(selected, p)
		keyBytes += len(clientKey(p.key))
		return nil
	})
	if err != nil {
		return err
	}
	keys := make([]byte, keyBytes)
	kvs := make([]mvccpb.KeyValue, len(selected))
	resp.Kvs = make([]*mvccpb.KeyValue, len(selected))
	var stored [storage.GroupSize][]byte
	for i, p := range selected {
		if rest := selected[i:]; i%len(stored) == 0 && !r.KeysOnly {
			stored = rd.values.StoredValues(min(len(rest), len(stored)), func(j int) (string, mst.Version) { return rest[j].key, rest[j].version })
		}
		kvs[i].Value = stored[i%len(stored)]
		n := copy(keys, clientKey(p.key))
		if err := p.read(ctx, rd.values, keys[:n:n], !r.KeysOnly && kvs[i].Value == nil, &kvs[i]); err != nil {
			return err
		}
		keys, resp.Kvs[i] = keys[n:], &kvs[i]
	}
	return nil
}

// fillByValue is fill for a sort by value. It must read every candidate, but holds at most twice the limit.
func (rd *Reader) fillByValue(ctx context.Context, r *pb.RangeRequest, candidates scan, limit int, resp *pb.RangeResponse) error {
	var m meter
	err := candidates(func(p keyVersion) error {
		if !resp.More {
			if err := m.add(ctx, p.cost(true)); err != nil {
				return err
			}
		}
		kv := &mvccpb.KeyValue{}
		if err := p.read(ctx, rd.values, []byte(clientKey(p.key)), true, kv); err != nil {
			return err
		}
		if resp.Kvs = append(resp.Kvs, kv); len(resp.Kvs) == 2*limit {
			sortAndCut(r, resp)
		}
		return nil
	})
	sortAndCut(r, resp)
	return err
}

// cost estimates the memory that p takes in a reply.
func (p keyVersion) cost(withValue bool) int {
	if withValue {
		return keyOverhead + int(p.version.Size)
	}
	return keyOverhead + len(p.key)
}

func (p keyVersion) read(ctx context.Context, from values, key []byte, withValue bool, kv *mvccpb.KeyValue) (err error) {
	v := p.version
	kv.Key, kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease = key, v.Create, v.Rev, v.Count, v.Lease
	if !withValue {
		return nil
	}
	kv.Value, err = from.Value(ctx, p.key, v)
	if err != nil && errors.Is(err, storage.ErrLost) {
		return lostError(key)
	}
	return err
}

// pastCount is how many keys of a span were live at a past revision. It is valid until the range's descriptor changes.
type pastCount struct {
	desc            *wire.Descriptor
	start, end      string
	revision, count int64
}

// count returns how many keys in [start, end) were live at revision. A count at a past revision visits every key
// that has changed since, so each page of a list starts from the previous page's count.
func (rd *Reader) count(start, end string, revision int64) (count int64, err error) {
	s := rd.state
	if s == nil || revision >= rd.index.Totals().MaxRev {
		return rd.index.CountAt(start, end, revision)
	}
	if last := s.lastCount.Load(); last != nil && last.desc == s.Desc() && last.revision == revision && last.end == end && last.start < start {
		count, err = rd.index.CountAt(last.start, start, revision)
		count = last.count - count
	} else {
		count, err = rd.index.CountAt(start, end, revision)
	}
	if err == nil {
		s.lastCount.Store(&pastCount{s.Desc(), start, end, revision, count})
	}
	return count, err
}
