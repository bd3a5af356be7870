package statemachine

import (
	"bytes"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// draft is the latest state of a Source with one revision's changes laid over
// it. Nothing is written until the whole request has succeeded.
type draft struct {
	Source
	next    int64
	changes []*wire.Change
	// newest indexes changes[:indexed] by key. Most requests never read what
	// they wrote, so it is filled only when one does.
	newest  sharedSet[drafted]
	indexed int
}

type drafted struct {
	kv *mvccpb.KeyValue
	// inSource says whether the key was live before the request.
	inSource bool
}

func (a drafted) Less(b drafted) bool { return bytes.Compare(a.kv.Key, b.kv.Key) < 0 }

// Revision implements Source.
func (d *draft) Revision() int64 {
	if len(d.changes) > 0 {
		return d.next
	}
	return d.Source.Revision()
}

func (d *draft) add(kv *mvccpb.KeyValue) *wire.Change {
	kv.ModRevision = d.next
	c := &wire.Change{Op: uint32(len(d.changes)), Kv: kv}
	d.changes = append(d.changes, c)
	return c
}

// Part implements Source, for the latest revision only.
func (d *draft) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if len(d.changes) == 0 {
		return d.Source.Part(ctx, r)
	}
	changed := d.within(r.Key, r.RangeEnd)
	// Each changed key may hide one of the source's.
	wider := cloneRange(r)
	wider.Limit = widen(r.Limit, int64(len(changed)))
	resp, err := d.Source.Part(ctx, wider)
	if err != nil || len(changed) == 0 {
		return resp, err
	}
	kept := resp.Kvs[:0]
	for _, kv := range resp.Kvs {
		if _, hidden := d.newest.get(drafted{kv: kv}); !hidden {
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

// Size implements Source. Part reads a key from the source even if the draft hides it, so both count.
func (d *draft) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, err error) {
	if len(d.changes) == 0 || r.CountOnly {
		return d.Source.Size(ctx, r)
	}
	changed := d.within(r.Key, r.RangeEnd)
	wider := cloneRange(r)
	wider.Limit = widen(r.Limit, int64(len(changed)))
	keys, bytes, err = d.Source.Size(ctx, wider)
	for _, c := range changed {
		if !IsDeletion(c.kv) {
			keys, bytes = keys+1, bytes+int64(keyOverhead+len(c.kv.Key)+len(c.kv.Value))
		}
	}
	return keys, bytes, err
}

// within returns the newest change of each key that key and rangeEnd cover.
func (d *draft) within(key, rangeEnd []byte) (changed []drafted) {
	d.index()
	span := SpanOf(key, rangeEnd)
	for c := range d.newest.from(drafted{kv: &mvccpb.KeyValue{Key: key}}) {
		if !span.Contains(c.kv.Key) {
			break
		}
		changed = append(changed, c)
	}
	return changed
}

func (d *draft) index() {
	for _, c := range d.changes[d.indexed:] {
		if earlier, seen := d.newest.put(drafted{c.Kv, c.Kv.Version != 1}); seen {
			d.newest.put(drafted{c.Kv, earlier.inSource})
		}
	}
	d.indexed = len(d.changes)
}

// IsDeletion reports whether the KeyValue of a Change deletes its key.
func IsDeletion(kv *mvccpb.KeyValue) bool { return kv.Version == 0 }

func cloneKeyValue(kv *mvccpb.KeyValue) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{
		Key: kv.Key, Value: kv.Value, Lease: kv.Lease,
		CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version,
	}
}
