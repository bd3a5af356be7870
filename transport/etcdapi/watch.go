package etcdapi

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace/watch"
)

type watchService struct {
	pb.UnsafeWatchServer
	store Store
	auth  Auth
	hub   *watch.Hub
}

func (s *watchService) Watch(client pb.Watch_WatchServer) error {
	ctx, fail := context.WithCancelCause(client.Context())
	defer fail(nil)
	stream := s.open(ctx, watch.Client{RequireLeader: requiresLeader(ctx), ReadsOnlyRefusals: isGoClient(ctx)})
	go func() {
		// A client that has nothing more to ask still gets its events.
		if err := s.receive(ctx, client, stream); !errors.Is(err, io.EOF) {
			fail(err)
		}
	}()
	var reply watchReply
	return stream.Run(ctx, messageRoom{callOf(ctx)}, func(r *watch.Reply) error {
		reply.set(headerAt(s.store, r.Revision), r)
		return client.SendMsg(&reply)
	})
}

// isGoClient goes by a header that only clientv3 sends.
func isGoClient(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataClientAPIVersionKey)) > 0
}

func (s *watchService) open(ctx context.Context, client watch.Client) *watch.Stream {
	caller, _ := peer.FromContext(ctx)
	return s.hub.Open(caller.Addr.String(), client)
}

func (s *watchService) receive(ctx context.Context, client pb.Watch_WatchServer, stream *watch.Stream) error {
	for {
		request, err := client.Recv()
		if err != nil {
			return err
		}
		switch {
		case request.GetCreateRequest() != nil:
			err = s.create(ctx, stream, request.GetCreateRequest())
		case request.GetCancelRequest() != nil:
			err = stream.Cancel(ctx, request.GetCancelRequest().WatchId)
		case request.GetProgressRequest() != nil:
			err = stream.RequestProgress(ctx)
		}
		if err != nil {
			return err
		}
	}
}

func (s *watchService) create(ctx context.Context, stream *watch.Stream, r *pb.WatchCreateRequest) error {
	if len(r.Key) == 0 {
		r.Key = []byte{0}
	}
	return stream.Create(ctx, r, func() (watch.Permit, error) { return s.auth.PermitWatch(ctx, r.Key, r.RangeEnd) })
}

// errEnough ends follow without an error.
var errEnough = errors.New("seen enough")

// follow shows each event of a watch to see, until that returns an error. It
// returns nil also when compaction overtakes it: the caller reads the keys again.
func (s *watchService) follow(ctx context.Context, r *pb.WatchCreateRequest, see func(*mvccpb.Event) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	stream := s.open(ctx, watch.Client{})
	if err := s.create(ctx, stream, r); err != nil {
		fail(err)
	}
	err := stream.Run(ctx, nil, func(reply *watch.Reply) error {
		switch {
		case reply.CompactRevision != 0:
			return errEnough
		case reply.Cause != nil:
			return reply.Cause
		case reply.Canceled:
			return errors.New(reply.CancelReason)
		}
		for _, event := range reply.Events {
			if err := see(&event.Event); err != nil {
				return err
			}
		}
		return nil
	})
	if errors.Is(err, errEnough) {
		return nil
	}
	return err
}

// watchReply is a WatchResponse whose events are shared with other watchers.
// It can be encoded only once, since that releases them.
type watchReply struct {
	head pb.WatchResponse // all but the events
	from *watch.Reply
}

const watchEventsField = 11

func (w *watchReply) set(header *pb.ResponseHeader, r *watch.Reply) {
	w.head.Header = header
	w.head.WatchId, w.head.Created, w.head.Canceled = r.ID, r.Created, r.Canceled
	w.head.CompactRevision, w.head.CancelReason, w.head.Fragment = r.CompactRevision, r.CancelReason, r.Fragment
	w.from = r
}

func (w *watchReply) size() int {
	size := generated{&w.head}.size()
	for _, event := range w.from.Events {
		size += protowire.SizeTag(watchEventsField) + protowire.SizeBytes(len(event.Encoded()))
	}
	return size
}

func (w *watchReply) appendTo(b []byte) ([]byte, error) {
	b, err := generated{&w.head}.appendTo(b)
	for _, event := range w.from.Events {
		b = protowire.AppendTag(b, watchEventsField, protowire.BytesType)
		b = protowire.AppendBytes(b, event.Encoded())
	}
	w.from.Release()
	return b, err
}

// message returns the reply in the form that the JSON encoder needs.
func (w *watchReply) message() *pb.WatchResponse {
	whole := proto.CloneOf(&w.head)
	for _, event := range w.from.Events {
		whole.Events = append(whole.Events, &event.Event)
	}
	return whole
}
