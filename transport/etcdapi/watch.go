package etcdapi

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/keyspace/watch"
)

type watchService struct {
	pb.UnsafeWatchServer
	store Keyspace
	auth  Auth
	hub   *watch.Hub
}

func (s *watchService) Watch(client pb.Watch_WatchServer) error {
	ctx, fail := context.WithCancelCause(client.Context())
	defer fail(nil)
	caller, _ := peer.FromContext(ctx)
	stream := s.hub.Open(caller.Addr.String(), watch.Client{RequireLeader: requiresLeader(ctx), ClientV3: isClientV3(ctx)})
	go func() {
		// A client that has closed its sending side still gets its events.
		if err := s.receive(ctx, client, stream); !errors.Is(err, io.EOF) {
			fail(err)
		}
	}()
	return stream.Run(ctx, &watchSender{client: client, Call: clientmem.CallOf(ctx), store: s.store})
}

// watchSender implements watch.Sender on a gRPC or JSON stream.
type watchSender struct {
	*clientmem.Call
	client pb.Watch_WatchServer
	store  Keyspace
	reply  watchReply // reused
}

func (s *watchSender) Send(r *watch.Reply) error {
	s.reply.set(headerAt(s.store, r.Revision), r)
	return s.client.SendMsg(&s.reply)
}

// isClientV3 looks for a header that only clientv3 sends.
func isClientV3(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataClientAPIVersionKey)) > 0
}

func (s *watchService) receive(ctx context.Context, client pb.Watch_WatchServer, stream *watch.Stream) error {
	for {
		request, err := client.Recv()
		if err != nil {
			return err
		}
		switch {
		case request.GetCreateRequest() != nil:
			err = stream.Create(ctx, request.GetCreateRequest(), s.auth)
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

// watchReply is a WatchResponse whose events are shared with other watchers. Encoding releases the events, so it can be done only once.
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
