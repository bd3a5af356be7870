package keyspace_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// K4: on every node, within a range and across ranges.
func TestWriteIsRefusedForItsReplyBeforeItHappens(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		ctx, value := t.Context(), strings.Repeat("v", 1<<20)
		c.put(c.Nodes[0], "a", value)
		c.put(c.Nodes[0], "z", value)
		writeAndRead := func(reads int) *pb.TxnRequest {
			read := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("zz")}}}
			put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("0")}}}
			return &pb.TxnRequest{Success: append(slices.Repeat([]*pb.RequestOp{read}, reads), put)}
		}
		written := int64(0)
		tryOnEachNode := func() {
			for _, n := range c.Nodes {
				_, err := on(n).Txn(ctx, writeAndRead(64))
				if status.Code(err) != codes.ResourceExhausted || !strings.Contains(err.Error(), "nothing was written, because the reply would take 129 MiB") {
					t.Fatalf("got %v", err)
				}
				paid, errFull := 0, errors.New("no memory")
				metered := statemachine.WithMeter(ctx, func(bytes int) error {
					if paid += bytes; paid > 3<<20 {
						return errFull
					}
					return nil
				})
				if _, err := on(n).Txn(metered, writeAndRead(2)); !errors.Is(err, errFull) {
					t.Fatalf("past its meter, a write got %v", err)
				}
				paid = 0
				if kvs := must.Get(on(n).Txn(metered, writeAndRead(1))).Responses[0].GetResponseRange().Kvs; len(kvs) != 2 || paid < 2<<20 {
					t.Fatalf("got %d keys, having paid for %d bytes", len(kvs), paid)
				}
				written++
				if version := must.Get(on(n).Range(ctx, &pb.RangeRequest{Key: []byte("0")})).Kvs[0].Version; version != written {
					t.Fatalf("%d writes took effect, want %d", version, written)
				}
			}
		}
		tryOnEachNode()
		c.Split("m")
		tryOnEachNode()
	})
}

// K4: a node that lacks the range reserves a reply's whole size before it is built.
func TestLargeReplyFromAnotherNodeIsPaidForFirst(t *testing.T) {
	withCluster(t, testcluster.Options{Configure: func(cfg *config.Config) { cfg.Ranges.Replicas = 1 }}, func(t *testing.T, c cluster) {
		for _, key := range []string{"a", "b", "c"} {
			c.put(c.Nodes[0], key, strings.Repeat("v", 1<<20))
		}
		asker := c.Nodes[slices.IndexFunc(c.Nodes, func(n *testcluster.Node) bool { return n.Replica(wire.FirstRange) == nil })]
		var charges []int
		ctx := statemachine.WithMeter(t.Context(), func(bytes int) error {
			charges = append(charges, bytes)
			return nil
		})
		if kvs := must.Get(on(asker).Range(ctx, &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("d")})).Kvs; len(kvs) != 3 || charges[0] < 3<<20 {
			t.Errorf("got %d keys for the charges %v", len(kvs), charges)
		}
	})
}
