package backup_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

func key(i int) string { return fmt.Sprintf("key/%04d", i) }

// fill puts keys whose values start with their key and the round, and returns the last revision.
func fill(t *testing.T, client *clientv3.Client, keys, padding, round int) (revision int64) {
	var puts []clientv3.Op
	for i := range keys {
		puts = append(puts, clientv3.OpPut(key(i), fmt.Sprintf("<%s in round %d>%s", key(i), round, strings.Repeat(".", padding))))
	}
	for batch := range slices.Chunk(puts, 50) {
		revision = must.Get(client.Txn(t.Context()).Then(batch...).Commit()).Header.Revision
	}
	return revision
}

// download is a snapshot that is being read.
type download struct {
	stream   pb.Maintenance_SnapshotClient
	data     []byte
	revision int64
}

// begin reads the first piece of a snapshot, over a connection that buffers little.
func begin(t *testing.T, c *testcluster.Cluster, n *testcluster.Node) (*download, error) {
	config := c.ClientConfig(n)
	config.DialOptions = append(config.DialOptions, grpc.WithStaticStreamWindowSize(64<<10))
	d := &download{stream: must.Get(pb.NewMaintenanceClient(c.Connect(config).ActiveConnection()).Snapshot(t.Context(), &pb.SnapshotRequest{}))}
	return d, d.more()
}

func (d *download) more() error {
	piece, err := d.stream.Recv()
	if err == nil {
		d.data, d.revision = append(d.data, piece.Blob...), piece.Header.Revision
	}
	return err
}

func (d *download) finish() (err error) {
	for err == nil {
		err = d.more()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func save(t *testing.T, c *testcluster.Cluster, n *testcluster.Node) (*download, error) {
	d, err := begin(t, c, n)
	if err != nil {
		return nil, err
	}
	return d, d.finish()
}

func fileOf(data []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
}

// contents returns the snapshot's live keys, and all else that it holds.
func (d *download) contents() ([]*mvccpb.KeyValue, backup.Restored) {
	live := map[string]*mvccpb.KeyValue{}
	rest := must.Get(backup.ReadSnapshot(fileOf(d.data), func(c *wire.Change) error {
		if live[string(c.Kv.Key)] = c.Kv; statemachine.IsDeletion(c.Kv) {
			delete(live, string(c.Kv.Key))
		}
		return nil
	}))
	return slices.SortedFunc(maps.Values(live), func(a, b *mvccpb.KeyValue) int { return bytes.Compare(a.Key, b.Key) }), rest
}

// restored starts a new cluster from a snapshot.
func restored(t *testing.T, snapshot []byte, cluster testcluster.Options, options backup.RestoreOptions) *testcluster.Cluster {
	c := testcluster.New(t, cluster)
	must.Get(backup.Restore(t.Context(), fileOf(snapshot), c.Nodes[len(c.Nodes)-1].Config.DataDir, options))
	for _, n := range c.Nodes {
		n.Start()
	}
	c.WaitReady()
	return c
}

// keysAt reads every key at a revision, or at the newest if that is zero.
func keysAt(t *testing.T, client *clientv3.Client, revision int64) []*mvccpb.KeyValue {
	return must.Get(client.Get(t.Context(), "", clientv3.WithPrefix(), clientv3.WithRev(revision))).Kvs
}

func wantSame(t *testing.T, got, want []*mvccpb.KeyValue) {
	t.Helper()
	for i := range min(len(got), len(want)) {
		if !proto.Equal(got[i], want[i]) {
			t.Fatalf("got %.200s, want %.200s", got[i], want[i])
		}
	}
	if len(got) != len(want) {
		t.Fatalf("got %d keys, want %d", len(got), len(want))
	}
}

func watch(t *testing.T, client *clientv3.Client, from int64) pb.Watch_WatchClient {
	stream := must.Get(pb.NewWatchClient(client.ActiveConnection()).Watch(t.Context()))
	create := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: from}
	must.Succeed(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	must.Get(stream.Recv())
	return stream
}
