package etcdapi

import (
	"context"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
)

// K4
func TestCrowdOfUnreadWatchesHoldsUpOnlyItself(t *testing.T) {
	const connections, streams, events, valueBytes = 50, 400, 32, 250 << 10
	t.Parallel()
	limits := smallLimits
	limits.WatchBytes = 32 * mib
	p := serve(t, &fakeNode{laterPuts: events - 1, value: make([]byte, valueBytes)}, Options{Limits: limits})
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	for range connections {
		conn := p.dial(grpc.WithStaticStreamWindowSize(64 << 10))
		for range streams / connections {
			must.Get(watchFrom(ctx, conn, 2))
		}
	}
	must.Await(t, "most of the streams wait", func() bool { return p.budget().Stats().WaitingCalls > streams*3/4 })

	reader := must.Get(watchFrom(ctx, p.dial(), 2))
	for revision := int64(2); revision < 2+events; {
		for _, event := range must.Get(reader.Recv()).Events {
			if event.Kv.ModRevision != revision {
				t.Fatalf("got revision %d, want %d", event.Kv.ModRevision, revision)
			}
			revision++
		}
		if held := p.budget().Replies.Used(); held > limits.ReplyBytes/3+mib {
			t.Fatalf("streams hold %d bytes", held)
		}
	}
	if waiting := p.budget().Stats().WaitingCalls; waiting < streams/4 {
		t.Errorf("the reader waited its turn behind the crowd, of which %d are left", waiting)
	}
	cancel()
	p.wantNothingHeld()
	if left := p.budget().Stats().StreamBytes; left != 0 {
		t.Errorf("streams still count for %d bytes", left)
	}
}

// clientv3 gives up all its watches when their stream is refused.
func TestOpenStreamOutlastsAShortageOfRequestMemory(t *testing.T) {
	p := serve(t, &fakeNode{}, Options{Limits: smallLimits})
	stream := must.Get(pb.NewLeaseClient(p.dial()).LeaseKeepAlive(t.Context()))
	for range 2 {
		must.Succeed(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: 1}))
		if _, err := stream.Recv(); err != nil {
			t.Fatal(err)
		}
		p.budget().Requests.Force(nil, smallLimits.RequestBytes)
	}
}

// kube-apiserver lists, and renews its leases, on one connection.
func TestSmallReplyPassesALargeOneOfItsConnection(t *testing.T) {
	first := make(chan int, 1)
	first <- 16 * mib
	p := serve(t, &fakeNode{read: func(ctx context.Context) (*pb.RangeResponse, error) {
		select {
		case bytes := <-first:
			err := statemachine.Charge(ctx, bytes)
			<-ctx.Done()
			return nil, err
		default:
			return &pb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: make([]byte, 40<<10)}}}, nil
		}
	}}, Options{Limits: smallLimits})
	kv := pb.NewKVClient(p.dial())
	go func() { _, _ = kv.Range(t.Context(), &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("z")}) }()
	must.Await(t, "the list is held", func() bool { return p.budget().Replies.Used() >= 16*mib })
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	_, err := kv.Range(ctx, anyKey)
	must.Succeed(t, err)
}
