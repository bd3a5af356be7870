package keyspace_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/wire"
)

// cluster is real nodes in one process, on a simulated clock.
type cluster struct {
	*testcluster.Cluster
	t *testing.T
}

func withCluster(t *testing.T, options testcluster.Options, test func(*testing.T, cluster)) {
	testcluster.Simulate(t, func(t *testing.T) { test(t, cluster{testcluster.Start(t, options), t}) })
}

func on(n *testcluster.Node) *keyspace.Keyspace { return n.Parts().Keyspace }

func (c cluster) rangeOf(key string) *wire.Descriptor {
	c.t.Helper()
	ranges := must.Get(on(c.Running()[0]).Directory(c.t.Context()))
	return ranges[slices.IndexFunc(ranges, func(d *wire.Descriptor) bool { return d.Contains([]byte(key)) })]
}

func (c cluster) put(n *testcluster.Node, key, value string) int64 {
	c.t.Helper()
	return must.Get(on(n).Put(c.t.Context(), &pb.PutRequest{Key: []byte(key), Value: []byte(value)})).Header.Revision
}

func listing(kvs *clientv3.GetResponse) string {
	var pairs []string
	for _, kv := range kvs.Kvs {
		pairs = append(pairs, string(kv.Key)+"="+string(kv.Value))
	}
	return strings.Join(pairs, " ")
}

func (c cluster) wantListing(client *clientv3.Client, want string, options ...clientv3.OpOption) {
	c.t.Helper()
	if got := listing(must.Get(client.Get(c.t.Context(), "", append(options, clientv3.WithPrefix())...))); got != want {
		c.t.Errorf("the store holds %q, want %q", got, want)
	}
}

// watchAll returns a function that waits for the next events. The client's own
// Watch waits on a channel from outside the simulation, which stops its clock.
func watchAll(ctx context.Context, client *clientv3.Client, after int64) func() ([]*mvccpb.Event, error) {
	stream, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	if err == nil {
		create := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: after + 1}
		err = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	}
	return func() ([]*mvccpb.Event, error) {
		if err != nil {
			return nil, err
		}
		reply, err := stream.Recv()
		if reply.GetCanceled() {
			return nil, errors.New(reply.String())
		}
		return reply.GetEvents(), err
	}
}
