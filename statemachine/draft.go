package statemachine

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/transport/wire"
)

// draft is the latest state of a Source with one revision's changes laid over
// it. Nothing is written until the whole request has succeeded.
type draft struct {
	Source
	next    int64
	changes []*wire.Change
	// newest indexes changes[:indexed] by key. Most requests never read what
	// they wrote, so it is filled only when one does.
	newest  map[string]drafted
	indexed int
}

type drafted struct {
	kv *mvccpb.KeyValue
	// inSource says whether the key was live before the request.
	inSource bool
}

// Revision implements Source.
func (d *draft) Revision() int64 {
	if len(d.changes) > 0 {
		return d.next
	}
	return d.Source.Revision()
}

func (d *draft) add(kv *mvccpb.KeyValue) {
	kv.ModRevision = d.next
	d.changes = append(d.changes, &wire.Change{Op: uint32(len(d.changes)), Kv: kv})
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
		if _, hidden := d.newest[string(kv.Key)]; !hidden {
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

// within returns the newest change of each key that key and rangeEnd cover.
func (d *draft) within(key, rangeEnd []byte) (changed []drafted) {
	d.index()
	if len(rangeEnd) == 0 {
		if c, ok := d.newest[string(key)]; ok {
			changed = append(changed, c)
		}
		return changed
	}
	span := SpanOf(key, rangeEnd)
	for _, c := range d.newest {
		if span.Contains(c.kv.Key) {
			changed = append(changed, c)
		}
	}
	return changed
}

func (d *draft) index() {
	if d.newest == nil {
		d.newest = make(map[string]drafted, len(d.changes))
	}
	for _, c := range d.changes[d.indexed:] {
		entry, seen := d.newest[string(c.Kv.Key)]
		if !seen {
			entry.inSource = c.Kv.Version != 1
		}
		entry.kv = c.Kv
		d.newest[string(c.Kv.Key)] = entry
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
