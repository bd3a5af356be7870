package differential

import (
	"fmt"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// revisions relates etcd's revisions to those of the system under test. etcd's are dense, so each is the rank of
// a write. Without gaps the two are simply equal.
type revisions struct {
	gaps   bool
	writes []int64 // by rank, the revision that the system under test gave to that write
	shown  int64   // the highest revision that it has shown
}

func newRevisions(gaps bool) *revisions {
	return &revisions{gaps: gaps, writes: []int64{0, 1}, shown: 1}
}

// current is etcd's revision.
func (r *revisions) current() int64 { return int64(len(r.writes) - 1) }

// learn notes the revisions that one request left each system at.
func (r *revisions) learn(want, got int64) error {
	shown := r.shown
	r.shown = max(shown, got)
	if want <= r.current() {
		return nil
	}
	r.writes = append(r.writes, got)
	if got <= shown {
		return fmt.Errorf("a write took revision %d after %d had been shown", got, shown)
	}
	return nil
}

type revisionKind int

const (
	exact   revisionKind = iota + 1 // names one write
	bound                           // names the state after a write, as does every revision up to the next write
	resumes                         // as exact, but one past the current revision means the next write
)

var revisionFields = map[protoreflect.FullName]revisionKind{
	"mvccpb.KeyValue.create_revision":                exact,
	"mvccpb.KeyValue.mod_revision":                   exact,
	"etcdserverpb.Compare.create_revision":           exact,
	"etcdserverpb.Compare.mod_revision":              exact,
	"etcdserverpb.RangeRequest.min_create_revision":  exact,
	"etcdserverpb.RangeRequest.min_mod_revision":     exact,
	"etcdserverpb.CompactionRequest.revision":        exact,
	"etcdserverpb.WatchResponse.compact_revision":    exact,
	"v3electionpb.LeaderKey.rev":                     exact,
	"etcdserverpb.ResponseHeader.revision":           bound,
	"etcdserverpb.RangeRequest.revision":             bound,
	"etcdserverpb.RangeRequest.max_create_revision":  bound,
	"etcdserverpb.RangeRequest.max_mod_revision":     bound,
	"etcdserverpb.WatchCreateRequest.start_revision": resumes,
}

// translate returns a request in the revisions of the system under test. Chance picks a revision inside a gap.
func (r *revisions) translate(request proto.Message, chance uint64) proto.Message {
	request = proto.Clone(request)
	r.rewrite(request, func(kind revisionKind, rank int64) int64 {
		switch {
		case kind == resumes && rank == r.current()+1:
			return r.shown + 1
		case rank > r.current():
			return 1 << 52
		case kind != bound:
			return r.writes[rank]
		}
		next := r.shown + 1
		if rank < r.current() {
			next = r.writes[rank+1]
		}
		return r.writes[rank] + int64(chance%uint64(max(1, next-r.writes[rank])))
	})
	return request
}

// rank rewrites a reply of the system under test in etcd's revisions. One that names no write turns negative.
func (r *revisions) rank(reply proto.Message) {
	r.rewrite(reply, func(kind revisionKind, revision int64) int64 {
		rank, found := slices.BinarySearch(r.writes, revision)
		switch {
		case found:
			return int64(rank)
		case kind == bound:
			return int64(rank - 1)
		}
		return -revision
	})
}

func (r *revisions) rewrite(message proto.Message, change func(revisionKind, int64) int64) {
	if !r.gaps {
		return
	}
	walk(message, func(m proto.Message) {
		m.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
			if kind := revisionFields[field.FullName()]; kind != 0 && value.Int() > 0 {
				m.ProtoReflect().Set(field, protoreflect.ValueOfInt64(change(kind, value.Int())))
			}
			return true
		})
	})
}

// walk visits a message and every message inside it.
func walk(root proto.Message, visit func(proto.Message)) {
	_ = protorange.Range(root.ProtoReflect(), func(path protopath.Values) error {
		if message, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
			visit(message.Interface())
		}
		return nil
	})
}

// TestRevisionsWithGaps covers what running etcd against itself cannot.
func TestRevisionsWithGaps(t *testing.T) {
	r := newRevisions(true)
	for _, step := range [][2]int64{{2, 10}, {2, 12}, {3, 20}} {
		if err := r.learn(step[0], step[1]); err != nil {
			t.Fatal(err)
		}
	}
	request := r.translate(&pb.RangeRequest{Revision: 2, MinModRevision: 2, MaxModRevision: 3}, 19)
	if want := (&pb.RangeRequest{Revision: 19, MinModRevision: 10, MaxModRevision: 20}); !proto.Equal(request, want) {
		t.Errorf("translated to %v, want %v", request, want)
	}
	reply := &pb.WatchResponse{Header: &pb.ResponseHeader{Revision: 19}, CompactRevision: 19}
	r.rank(reply)
	if want := (&pb.WatchResponse{Header: &pb.ResponseHeader{Revision: 2}, CompactRevision: -19}); !proto.Equal(reply, want) {
		t.Errorf("ranked as %v, want %v", reply, want)
	}
	if r.learn(3, 25) != nil || r.learn(4, 25) == nil {
		t.Error("a write at a revision already shown went unnoticed")
	}
}
