package inprocess

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

func putLargeValues(t *testing.T, c *testcluster.Cluster, count int) (value []byte) {
	value = bytes.Repeat([]byte("v"), 1<<20)
	for i := range count {
		must.Get(c.Nodes[0].Parts().Keyspace.Put(t.Context(), &pb.PutRequest{Key: fmt.Appendf(nil, "k%02d", i), Value: value}))
	}
	return value
}

// TestStalledSnapshotGivesWayToAnother guards K4.
func TestStalledSnapshotGivesWayToAnother(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		putLargeValues(t, c, 6)
		begin := func() error {
			stream := must.Get(pb.NewMaintenanceClient(c.Client().ActiveConnection()).Snapshot(t.Context(), &pb.SnapshotRequest{}))
			_, err := stream.Recv()
			return err
		}
		for range 4 {
			must.Succeed(t, begin())
		}
		if err := begin(); status.Code(err) != codes.ResourceExhausted {
			t.Fatalf("before any had stalled, a fifth snapshot got %v", err)
		}
		time.Sleep(6 * time.Second)
		must.Succeed(t, begin())
	})
}

// TestStalledRangeStreamsHoldUpNobody guards K4.
func TestStalledRangeStreamsHoldUpNobody(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{Nodes: 1})
		c.Nodes[0].Memory = 256 << 20
		c.Nodes[0].Start()
		c.WaitReady()
		value := putLargeValues(t, c, 14)
		open := func(kv pb.KVClient) pb.KV_RangeStreamClient {
			return must.Get(kv.RangeStream(t.Context(), &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}, grpc.MaxCallRecvMsgSize(1<<30)))
		}
		greedy := pb.NewKVClient(c.Client().ActiveConnection())
		for range 30 {
			open(greedy)
		}
		time.Sleep(time.Second)
		began, keys := time.Now(), 0
		for stream := open(pb.NewKVClient(c.Client().ActiveConnection())); ; {
			chunk, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				break
			}
			must.Succeed(t, err)
			for _, kv := range chunk.RangeResponse.Kvs {
				if keys++; !bytes.Equal(kv.Value, value) {
					t.Fatalf("%s has the wrong value", kv.Key)
				}
			}
		}
		if took := time.Since(began); keys != 14 || took > time.Second {
			t.Errorf("another client got %d keys in %v", keys, took)
		}
	})
}

// K4: leases outlive their connections, and are held in memory, so their number is bounded.
func TestLeasesCountAgainstMemory(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{Nodes: 1})
		c.Nodes[0].Memory = 100 << 10
		c.Nodes[0].Start()
		c.WaitReady()
		client := c.Client()
		var granted []clientv3.LeaseID
		for {
			lease, err := client.Grant(t.Context(), 3600)
			if errors.Is(err, rpctypes.ErrNoSpace) {
				break
			}
			must.Succeed(t, err)
			if granted = append(granted, lease.ID); len(granted) > 50 {
				t.Fatal("leases were granted without end")
			}
			time.Sleep(100 * time.Millisecond)
		}
		for _, id := range granted[:len(granted)/4] {
			must.Get(client.Revoke(t.Context(), id))
		}
		must.Eventually(t, func() error {
			_, err := client.Grant(t.Context(), 3600)
			return err
		})
	})
}

// I2: keys are on disk, so a node takes far more of them than would fit in its memory.
func TestKeysDoNotCountAgainstMemory(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{Nodes: 1})
		c.Nodes[0].Memory = 100 << 10
		c.Nodes[0].Start()
		c.WaitReady()
		client := c.Client()
		for i := range 200 {
			mustPut(t, client, fmt.Sprintf("%d%01000d", i, 0))
			time.Sleep(10 * time.Millisecond)
		}
	})
}
