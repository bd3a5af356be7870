package inprocess

import (
	"fmt"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestStreamChunksStaySmallWhenValuesGrow(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		store, large := c.Nodes[0].Parts().Keyspace, []byte(strings.Repeat("v", 1<<20))
		const small, all = 50, 70
		for i := range all {
			put := &pb.PutRequest{Key: fmt.Appendf(nil, "k%02d", i)}
			if i >= small {
				put.Value = large
			}
			_, err := store.Put(t.Context(), put)
			must.Succeed(t, err)
		}
		keys := 0
		must.Succeed(t, store.RangeStream(t.Context(), &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}, func(chunk *pb.RangeStreamResponse) error {
			if keys += len(chunk.RangeResponse.Kvs); proto.Size(chunk) > 9<<20 {
				t.Errorf("a chunk of %d bytes", proto.Size(chunk))
			}
			return nil
		}))
		if keys != all {
			t.Fatalf("got %d keys, want %d", keys, all)
		}
	})
}
