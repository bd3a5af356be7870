package concurrency

import (
	"bytes"
	"cmp"
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/keyspace/watch"
)

// Leader returns the first key of a queue. If there is none, it returns the header with the error.
func (q *Queues) Leader(ctx context.Context, name []byte) (*mvccpb.KeyValue, *pb.ResponseHeader, error) {
	first, err := q.KV.Range(ctx, firstOf(name, pb.RangeRequest_ASCEND))
	if len(first.GetKvs()) == 0 {
		return nil, first.GetHeader(), cmp.Or(err, errNoLeader)
	}
	return first.Kvs[0], first.Header, err
}

// ObserveLeader sends each value of the current or next leader, and returns nil when
// the caller should look for a new one. The header is nil for a value from a watch event.
func (q *Queues) ObserveLeader(ctx context.Context, name []byte, send func(*mvccpb.KeyValue, *pb.ResponseHeader) error) error {
	first, header, err := q.Leader(ctx, name)
	if err == nil {
		err = send(first, header)
	}
	if err != nil && !errors.Is(err, errNoLeader) {
		return err
	}
	leader, queue := first.GetKey(), firstOf(name, pb.RangeRequest_ASCEND)
	request := &pb.WatchCreateRequest{Key: queue.Key, RangeEnd: queue.RangeEnd, StartRevision: header.Revision + 1}
	return q.follow(ctx, request, func(event *mvccpb.Event) error {
		if leader == nil {
			leader = event.Kv.Key
		}
		switch {
		case !bytes.Equal(event.Kv.Key, leader):
			return nil
		case event.Type == mvccpb.Event_DELETE:
			return errStop
		}
		return send(event.Kv, nil)
	})
}

// errStop makes follow return nil.
var errStop = errors.New("stop following")

// follow passes each event of a watch to handle, until that returns an error. It also
// returns nil when compaction overtakes the watch, so that the caller reads the keys again.
func (q *Queues) follow(ctx context.Context, r *pb.WatchCreateRequest, handle eventHandler) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	caller, _ := peer.FromContext(ctx)
	stream := q.Watches.Open(caller.Addr.String(), watch.Client{})
	if err := stream.Create(ctx, r, q.Auth); err != nil {
		fail(err)
	}
	if err := stream.Run(ctx, handle); !errors.Is(err, errStop) {
		return err
	}
	return nil
}

// eventHandler is a watch.Sender that keeps no copy of a reply, and so needs no memory.
type eventHandler func(*mvccpb.Event) error

func (eventHandler) Reserve(int) bool                 { return true }
func (eventHandler) Await(context.Context, int) error { return nil }

func (handle eventHandler) Send(reply *watch.Reply) error {
	switch {
	case reply.CompactRevision != 0:
		return errStop
	case reply.Canceled:
		return cmp.Or(reply.Cause, errors.New(reply.CancelReason))
	}
	for _, event := range reply.Events {
		if err := handle(&event.Event); err != nil {
			return err
		}
	}
	return nil
}
