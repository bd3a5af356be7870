package differential

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// transcript is what a watch stream delivered, without what depends on timing: how events were batched,
// and how different watchers' replies were interleaved.
type transcript struct {
	created  []*pb.WatchResponse           // in the order of the requests
	later    map[int64][]*pb.WatchResponse // by watcher: one entry for each event or cancellation
	claimed  map[int64]int64               // by watcher: the revision that it was told it has everything through
	progress int64

	events, cancellations, fragments int
}

func newTranscript() *transcript {
	return &transcript{later: map[int64][]*pb.WatchResponse{}, claimed: map[int64]int64{}}
}

// add also checks R5: no event comes at or below a revision that an earlier reply completed.
func (s *transcript) add(reply *pb.WatchResponse) error {
	id := reply.WatchId
	switch {
	case reply.Created:
		s.created = append(s.created, reply)
		delete(s.claimed, id)
	case reply.Canceled:
		reply.Header = nil
		s.later[id] = append(s.later[id], reply)
	case len(reply.Events) == 0:
		s.progress = reply.Header.Revision
		for watcher := range s.later {
			s.claimed[watcher] = s.progress
		}
	}
	if reply.Canceled {
		s.cancellations++
	}
	for _, event := range reply.Events {
		if revision := event.Kv.ModRevision; revision <= s.claimed[id] || revision > reply.Header.Revision {
			return fmt.Errorf("watcher %d got revision %d under header %d, after all of %d", id, revision, reply.Header.Revision, s.claimed[id])
		}
		s.later[id] = append(s.later[id], &pb.WatchResponse{WatchId: id, Events: []*mvccpb.Event{event}})
		s.events++
	}
	if reply.Fragment {
		s.fragments++
	} else if len(reply.Events) > 0 {
		s.claimed[id] = reply.Header.Revision
	}
	return nil
}

func (s *transcript) readUntil(receive receiver, enough func(*transcript) bool) error {
	for !enough(s) {
		reply, err := receive()
		if err != nil {
			return err
		}
		if err := s.add(reply.(*pb.WatchResponse)); err != nil {
			return err
		}
	}
	return nil
}

func (s *transcript) describe(rank func(proto.Message)) string {
	replies := slices.Clone(s.created)
	for _, id := range slices.Sorted(maps.Keys(s.later)) {
		replies = append(replies, s.later[id]...)
	}
	var lines []string
	for _, reply := range replies {
		rank(reply)
		lines = append(lines, strings.Join(strings.Fields(describe(nil, answer{reply: reply})), " "))
	}
	return strings.Join(lines, "\n")
}

func (p *pair) compareTranscripts(what string, s both[*transcript]) {
	p.Helper()
	p.wantSame(what, s.want.describe(func(proto.Message) {}), s.got.describe(p.revisions.rank))
}

func create(request *pb.WatchCreateRequest) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}
}

// replay opens one watch and compares it up to its cancellation or the given number of events.
func (p *pair) replay(watch *pb.WatchCreateRequest, events int) both[*transcript] {
	p.Helper()
	request, routes := create(watch), p.routes()
	p.catchUp(routes.got.node)
	read := func(r route, request proto.Message) (*transcript, string) {
		ctx, cancel := context.WithTimeout(p.Context(), must.Timeout)
		defer cancel()
		s := newTranscript()
		receive, err := r.start(ctx, methodFor(request), request)
		if err == nil {
			err = s.readUntil(receive, func(s *transcript) bool {
				return s.cancellations > 0 || len(s.created) > 0 && s.events >= events
			})
		}
		return s, fmt.Sprint(err)
	}
	want, wantErr := read(routes.want, request)
	got, gotErr := read(routes.got, p.revisions.translate(request, 0))
	what := fmt.Sprintf("as %q: Watch {%s}", p.user, brief(watch))
	p.wantSame(what, wantErr, gotErr)
	p.compareTranscripts(what, both[*transcript]{want, got})
	return both[*transcript]{want, got}
}

// watchStream is one system's end of a stream that carries many watchers.
type watchStream struct {
	*transcript
	stream  grpc.ClientStream
	receive receiver
}

func openWatchStream(ctx context.Context, r route) (watchStream, error) {
	stream, receive, err := r.open(ctx, methodFor(&pb.WatchRequest{}))
	return watchStream{newTranscript(), stream, receive}, err
}

// create waits for the watcher, so that "now" means the same in both systems.
func (w watchStream) create(request proto.Message) error {
	before := len(w.created)
	if err := w.stream.SendMsg(request); err != nil {
		return err
	}
	return w.readUntil(w.receive, func(s *transcript) bool { return len(s.created) > before })
}

// settle reads until progress reaches a revision. It keeps asking, since a stream that is behind drops the request.
func (w watchStream) settle(revision int64) error {
	ask := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
	done := make(chan error, 1)
	go func() { done <- w.readUntil(w.receive, func(s *transcript) bool { return s.progress >= revision }) }()
	for {
		if err := w.stream.SendMsg(ask); err != nil {
			return errors.Join(err, <-done)
		}
		select {
		case err := <-done:
			return err
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (w watchStream) cancel(id int64) error {
	return w.stream.SendMsg(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
}

const maxFutureStart = 3

func (p *pair) watchRequest(compacted int64) *pb.WatchCreateRequest {
	r := &pb.WatchCreateRequest{PrevKv: p.oneIn(2), Fragment: p.oneIn(4), WatchId: pick[int64](p, 0, 0, 0, 0, 2, 7, 100)}
	r.Key, r.RangeEnd = p.span()
	current := p.revisions.current()
	future := current + 1
	if !p.revisions.gaps { // with gaps, nobody knows which revision a later write will take
		future += p.Int64N(maxFutureStart)
	}
	r.StartRevision = pick(p, 0, 0, 0, future, current, compacted, compacted+p.Int64N(current-compacted+1), max(compacted, current-5))
	if p.oneIn(25) {
		r.StartRevision = -1
	}
	for _, filter := range []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_NOPUT, pb.WatchCreateRequest_NODELETE} {
		if p.oneIn(6) {
			r.Filters = append(r.Filters, filter)
		}
	}
	return r
}

// watchRound creates and cancels watchers on one stream, among writes.
func watchRound(p *pair, compacted int64) {
	ctx, cancel := context.WithTimeout(p.Context(), must.Timeout)
	defer cancel()
	var requests []string
	check := func(wantErr, gotErr error) {
		if wantErr != nil || gotErr != nil {
			p.Fatalf("etcd: %v; tested: %v; after:\n%s", wantErr, gotErr, strings.Join(requests, "\n"))
		}
	}
	routes := p.routes()
	want, wantErr := openWatchStream(ctx, routes.want)
	got, gotErr := openWatchStream(ctx, routes.got)
	check(wantErr, gotErr)
	watch := func(request *pb.WatchCreateRequest) {
		requests = append(requests, fmt.Sprintf("at %d, create {%s}", p.revisions.current(), brief(request)))
		p.catchUp(routes.got.node)
		check(want.create(create(request)), got.create(p.revisions.translate(create(request), 0)))
	}
	// Progress is withheld while a watcher starts in the future, so write past every start first.
	settle := func() {
		for end := p.revisions.current() + maxFutureStart; p.revisions.current() < end; {
			p.do(p.writeRequest())
		}
		check(want.settle(p.revisions.current()), got.settle(p.revisions.writes[p.revisions.current()]))
	}

	watch(&pb.WatchCreateRequest{Key: everything, RangeEnd: everything, PrevKv: true})
	for range 30 {
		if p.oneIn(3) {
			watch(p.watchRequest(compacted))
		} else {
			p.do(p.kvOrLeaseRequest())
		}
	}
	settle()
	for range 4 {
		id := 1 + p.Int64N(10)
		requests = append(requests, fmt.Sprintf("at %d, cancel %d", p.revisions.current(), id))
		check(want.cancel(id), got.cancel(id))
	}
	watch(&pb.WatchCreateRequest{Key: []byte("a/1")}) // its reply shows that the cancellations have been read
	settle()
	p.compareTranscripts(strings.Join(requests, "\n"), both[*transcript]{want.transcript, got.transcript})
}

// TestWatch guards R5.
func TestWatch(t *testing.T) {
	scenario(t, func(p *pair) {
		p.leases = leaseIDs[:2]
		compacted := int64(1)
		p.repeat(12, func() {
			watchRound(p, compacted)
			if point, moved := p.compact(); moved && point > 1 {
				compacted = point
				p.replay(&pb.WatchCreateRequest{Key: p.key(), StartRevision: point - 1}, math.MaxInt)
			}
		})
		deleteAtCompactionPoint(p)
		fragments(p)
	})
}

func deleteAtCompactionPoint(p *pair) {
	p.do(put("a/x", "1", 0), put("c/x", "2", 0), txn(del("a/x", ""), put("c/x", "3", 0)))
	point := p.revisions.current()
	p.do(&pb.CompactionRequest{Revision: point, Physical: true}, put("c/x", "4", 0))
	p.replay(&pb.WatchCreateRequest{Key: []byte("a"), RangeEnd: []byte("d"), StartRevision: point, PrevKv: true}, 3)
}

func fragments(p *pair) {
	const keys = 5
	for i := range keys {
		p.do(put(fmt.Sprint("big/", i), strings.Repeat("v", 900<<10), 0))
	}
	p.do(&pb.DeleteRangeRequest{Key: []byte("big/"), RangeEnd: []byte("big0")})
	for _, fragment := range []bool{false, true} {
		watch := &pb.WatchCreateRequest{Key: []byte("big/"), RangeEnd: []byte("big0"), StartRevision: p.revisions.current(), PrevKv: true, Fragment: fragment}
		seen := p.replay(watch, keys)
		p.wantSame("whether a large revision came in fragments", fmt.Sprint(seen.want.fragments > 0), fmt.Sprint(seen.got.fragments > 0))
	}
}
