package keyspace_test

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// history holds what the ranges stored and what clients were told. At the end
// it replays the first in revision order, and judges the second by it.
type history struct {
	t *testing.T

	mu     sync.Mutex
	stored map[version]*mvccpb.KeyValue
	// shown is the highest revision in any reply so far, and compacted the highest acknowledged point.
	shown, compacted int64
	// compacting is the highest point that anybody has asked for.
	compacting int64
	replies    []*reply
	watched    []watched
	// revoked maps a lease to a revision from which it holds no key.
	revoked map[int64]int64
}

type version struct {
	revision int64
	key      string
}

// reply is one client call, expressed as a Txn.
type reply struct {
	// shown and compacted are from before the call.
	shown, compacted int64
	serializable     bool
	request          *pb.TxnRequest
	response         *pb.TxnResponse
}

type watched struct {
	after   int64
	changes *wire.Changes
}

func newHistory(t *testing.T) *history {
	return &history{t: t, stored: map[version]*mvccpb.KeyValue{}, revoked: map[int64]int64{}}
}

// applied notes what an entry stored, even below the range's last block.
func (h *history) applied(before, after *statemachine.State, entry *wire.Entry) {
	from := before.Revision()
	if entry.Stamp != nil {
		from = min(from, entry.Stamp.First)
	}
	tree := after.View().Tree()
	start, end := storage.Span(after.Desc())
	h.mu.Lock()
	defer h.mu.Unlock()
	err := new(mst.Backlog).Changes(tree.View, start, end, from-1, func(c mst.Change) error {
		v, key := c.Version, strings.TrimPrefix(c.Key, storage.KVPrefix)
		if h.stored[version{v.Rev, key}] == nil {
			value, err := after.View().Value(h.t.Context(), c.Key, v)
			if err != nil && v.Count > 0 {
				h.t.Errorf("read %s at %d: %v", key, v.Rev, err)
			}
			h.stored[version{v.Rev, key}] = &mvccpb.KeyValue{Key: []byte(key), Value: value, ModRevision: v.Rev, Version: v.Count, Lease: v.Lease}
		}
		return nil
	})
	if err != nil {
		h.t.Errorf("read the changes from %d: %v", from, err)
	}
}

func (h *history) bounds() (compacted, shown int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.compacted, h.shown
}

func (h *history) update(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}

// record runs a call, and keeps its reply. The request may read at one past revision, at.
func (h *history) record(request *pb.TxnRequest, at int64, serializable bool, run func() (*pb.TxnResponse, error)) error {
	r := &reply{request: request, serializable: serializable}
	r.compacted, r.shown = h.bounds()
	var err error
	r.response, err = run()

	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case err == nil:
		h.shown, h.replies = max(h.shown, r.response.Header.Revision), append(h.replies, r)
		if at > 0 && at < r.compacted && !serializable && r.response.Succeeded {
			h.t.Errorf("R1: revision %d was read after a compaction at %d", at, r.compacted)
		}
	case errors.Is(err, rpctypes.ErrGRPCFutureRev), errors.Is(err, rpctypes.ErrGRPCCompacted) && (at == 0 || at >= h.compacting):
		h.t.Errorf("R4: %v failed with %v; the store was at %d, and compacted to at most %d", request, err, r.shown, h.compacting)
	}
	return err
}

// model is the live keys at one revision.
type model map[string]*mvccpb.KeyValue

func (m model) span(key, rangeEnd []byte) (kvs []*mvccpb.KeyValue) {
	for _, k := range slices.Sorted(maps.Keys(m)) {
		if statemachine.SpanOf(key, rangeEnd).Contains([]byte(k)) {
			kvs = append(kvs, m[k])
		}
	}
	return kvs
}

func describe(kvs []*mvccpb.KeyValue) string {
	var b strings.Builder
	for _, kv := range kvs {
		fmt.Fprintf(&b, "%s=%s@%d ", kv.Key, kv.Value, kv.ModRevision)
	}
	return b.String()
}

// timeline is the stored changes, by revision.
type timeline struct {
	revisions []int64
	changes   map[int64][]*mvccpb.KeyValue
	models    []model
}

func (h *history) timeline() *timeline {
	tl := &timeline{changes: map[int64][]*mvccpb.KeyValue{}, models: []model{{}}}
	values := map[string]int64{}
	for _, v := range slices.SortedFunc(maps.Keys(h.stored), func(a, b version) int {
		return cmp.Or(cmp.Compare(a.revision, b.revision), cmp.Compare(a.key, b.key))
	}) {
		if tl.changes[v.revision] == nil {
			tl.revisions, tl.models = append(tl.revisions, v.revision), append(tl.models, maps.Clone(tl.models[len(tl.models)-1]))
		}
		kv, live := h.stored[v], tl.models[len(tl.models)-1]
		tl.changes[v.revision] = append(tl.changes[v.revision], kv)
		if delete(live, v.key); statemachine.IsDeletion(kv) {
			continue
		}
		if first, seen := values[string(kv.Value)]; seen && first != v.revision {
			h.t.Errorf("R6: the write of %s was applied at %d and at %d", kv.Value, first, v.revision)
		}
		live[v.key], values[string(kv.Value)] = kv, v.revision
	}
	return tl
}

func (tl *timeline) at(revision int64) model {
	i, _ := slices.BinarySearch(tl.revisions, revision+1)
	return tl.models[i]
}

func (h *history) check() {
	h.mu.Lock()
	defer h.mu.Unlock()
	tl := h.timeline()
	for _, r := range h.replies {
		if err := r.check(tl); err != nil {
			h.t.Errorf("%v\nrequest: %v\nreply: %v", err, r.request, r.response)
			return
		}
	}
	for _, w := range h.watched {
		var got, want []*mvccpb.KeyValue
		for _, c := range w.changes.Changes {
			got = append(got, c.Kv)
		}
		for _, revision := range tl.revisions {
			if w.after < revision && revision <= w.changes.Through {
				want = append(want, tl.changes[revision]...)
			}
		}
		if describe(got) != describe(want) {
			h.t.Errorf("R2: the changes in (%d, %d] were given as %s, and turned out to be %s", w.after, w.changes.Through, describe(got), describe(want))
			return
		}
	}
	for lease, revision := range h.revoked {
		for _, m := range []model{tl.at(revision), tl.models[len(tl.models)-1]} {
			for _, kv := range m {
				if kv.Lease == lease {
					h.t.Errorf("R1: %s outlived its lease, which was revoked at %d", describe([]*mvccpb.KeyValue{kv}), revision)
				}
			}
		}
	}
}

// check runs the request on the model. Its reads come before its writes, and its writes are in key order.
func (r *reply) check(tl *timeline) error {
	revision := r.response.Header.Revision
	wrote := slices.ContainsFunc(r.response.Responses, func(op *pb.ResponseOp) bool {
		return op.GetResponsePut() != nil || op.GetResponseDeleteRange().GetDeleted() > 0
	})
	before := revision
	if wrote {
		before--
	}
	if before < r.shown && !r.serializable {
		return fmt.Errorf("R1: a call that began after revision %d was shown saw only %d", r.shown, before)
	}
	live, branch, holds := tl.at(before), r.request.Success, true
	for _, c := range r.request.Compare {
		if live[string(c.Key)].GetModRevision() > c.GetModRevision()-1 {
			branch, holds = r.request.Failure, false
		}
	}
	if holds != r.response.Succeeded {
		return fmt.Errorf("R1: the compare does not match revision %d: %s", before, describe(live.span(nil, []byte{0})))
	}
	var written []*mvccpb.KeyValue
	for i, op := range branch {
		if put := op.GetRequestPut(); put != nil {
			written = append(written, &mvccpb.KeyValue{Key: put.Key, Value: put.Value, ModRevision: revision})
		} else if del := op.GetRequestDeleteRange(); del != nil {
			for _, kv := range live.span(del.Key, del.RangeEnd) {
				written = append(written, &mvccpb.KeyValue{Key: kv.Key, ModRevision: revision})
			}
		} else if err := checkRange(op.GetRequestRange(), r.response.Responses[i].GetResponseRange(), tl, before, wrote); err != nil {
			return err
		}
	}
	if got := describe(tl.changes[revision]); (wrote || len(written) > 0) && got != describe(written) {
		return fmt.Errorf("R3: revision %d stored %s, and should have stored %s", revision, got, describe(written))
	}
	return nil
}

func checkRange(r *pb.RangeRequest, got *pb.RangeResponse, tl *timeline, revision int64, inWrite bool) error {
	if r.Revision > 0 {
		revision = r.Revision
	}
	want := tl.at(revision).span(r.Key, r.RangeEnd)
	count := int64(len(want))
	if r.Limit > 0 {
		want = want[:min(r.Limit, count)]
	}
	if describe(got.Kvs) == describe(want) && got.Count == count {
		return nil
	}
	rule := "R2"
	if inWrite {
		rule = "R1"
	}
	return fmt.Errorf("%s: revision %d was read as %s(count %d), and turned out to be %s(count %d)", rule, revision, describe(got.Kvs), got.Count, describe(want), count)
}
