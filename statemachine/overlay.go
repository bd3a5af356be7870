package statemachine

import (
	"bytes"
	"context"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// overlay is a Source with uncommitted changes laid over its latest state. It lets a request read its own writes,
// none of which is stored until the whole request has succeeded.
type overlay struct {
	Source
	next    int64
	changes []*wire.Change
	// newest indexes changes[:indexed] by key. It is filled on demand, since most requests never read what they wrote.
	newest  sharedSet[changedKey]
	indexed int
}

type changedKey struct {
	kv *mvccpb.KeyValue
	// inSource says whether the key was live before the request.
	inSource bool
}

func (a changedKey) less(b changedKey) bool { return bytes.Compare(a.kv.Key, b.kv.Key) < 0 }

// Revision implements Source.
func (o *overlay) Revision() int64 {
	if len(o.changes) > 0 {
		return o.next
	}
	return o.Source.Revision()
}

func (o *overlay) add(kv *mvccpb.KeyValue) *wire.Change {
	kv.ModRevision = o.next
	c := &wire.Change{Op: uint32(len(o.changes)), Kv: kv}
	o.changes = append(o.changes, c)
	return c
}

// Part implements Source, for the latest revision only.
func (o *overlay) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if len(o.changes) == 0 {
		return o.Source.Part(ctx, r)
	}
	changed := o.within(r.Key, r.RangeEnd)
	// Each changed key may hide one of the source's keys, so the limit is raised by their number.
	wider := cloneRange(r)
	wider.Limit = widen(r.Limit, int64(len(changed)))
	resp, err := o.Source.Part(ctx, wider)
	if err != nil || len(changed) == 0 {
		return resp, err
	}
	kept := resp.Kvs[:0]
	for _, kv := range resp.Kvs {
		if _, hidden := o.newest.get(changedKey{kv: kv}); !hidden {
			kept = append(kept, kv)
		}
	}
	for _, c := range changed {
		if c.inSource {
			resp.Count--
		}
		if IsDeletion(c.kv) {
			continue
		}
		resp.Count++
		if !r.CountOnly && passesFilters(r, c.kv.CreateRevision, c.kv.ModRevision) {
			kept = append(kept, cloneKeyValue(c.kv))
		}
	}
	resp.Kvs = kept
	sortAndCut(r, resp)
	return resp, nil
}

// Size implements Source. A changed key counts twice, because Part also reads its hidden version from the source.
func (o *overlay) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, err error) {
	if len(o.changes) == 0 || r.CountOnly {
		return o.Source.Size(ctx, r)
	}
	changed := o.within(r.Key, r.RangeEnd)
	wider := cloneRange(r)
	wider.Limit = widen(r.Limit, int64(len(changed)))
	keys, bytes, err = o.Source.Size(ctx, wider)
	for _, c := range changed {
		if !IsDeletion(c.kv) {
			keys, bytes = keys+1, bytes+int64(keyOverhead+len(c.kv.Key)+len(c.kv.Value))
		}
	}
	return keys, bytes, err
}

// within returns the newest change of each key that key and rangeEnd cover.
func (o *overlay) within(key, rangeEnd []byte) (changed []changedKey) {
	if o.newest.tree == nil {
		o.newest = newSharedSet(changedKey.less)
	}
	for _, c := range o.changes[o.indexed:] {
		if earlier, seen := o.newest.put(changedKey{c.Kv, c.Kv.Version != 1}); seen {
			o.newest.put(changedKey{c.Kv, earlier.inSource})
		}
	}
	o.indexed = len(o.changes)
	span := SpanOf(key, rangeEnd)
	for c := range o.newest.from(changedKey{kv: &mvccpb.KeyValue{Key: key}}) {
		if !span.Contains(c.kv.Key) {
			break
		}
		changed = append(changed, c)
	}
	return changed
}

// IsDeletion reports whether the KeyValue of a Change deletes its key.
func IsDeletion(kv *mvccpb.KeyValue) bool { return kv.Version == 0 }

func cloneKeyValue(kv *mvccpb.KeyValue) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key: kv.Key, Value: kv.Value, Lease: kv.Lease,
		CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version,
	}
}

// Series lays the changes of later revisions over a Source, to evaluate several requests in a row before any of them is written.
type Series struct{ overlay }

// NewSeries starts a series at base's revision.
func NewSeries(base Source) *Series {
	return &Series{overlay{Source: remoteSource{base}, next: base.Revision()}}
}

// Add advances the series by one revision, which has the given changes or none.
func (s *Series) Add(changes []*wire.Change) {
	s.next++
	s.changes = append(s.changes, changes...)
}

// Changes returns all the changes that were added.
func (s *Series) Changes() []*wire.Change { return s.changes }

// Revision implements Source.
func (s *Series) Revision() int64 { return s.next }

// Part implements Source.
func (s *Series) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	src, r := s.sourceFor(r)
	return src.Part(ctx, r)
}

// Size implements Source.
func (s *Series) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	src, r := s.sourceFor(r)
	return src.Size(ctx, r)
}

// sourceFor returns the state at r's revision, and the request to send to it.
func (s *Series) sourceFor(r *pb.RangeRequest) (Source, *pb.RangeRequest) {
	base, changes := s.Source, s.changes
	switch {
	case r.Revision <= 0:
		return &s.overlay, r
	case r.Revision <= base.Revision():
		return base, r
	}
	n := sort.Search(len(changes), func(i int) bool { return changes[i].Kv.ModRevision > r.Revision })
	r = cloneRange(r)
	r.Revision = 0
	return &overlay{Source: base, changes: changes[:n]}, r
}
