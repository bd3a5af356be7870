package peer

import (
	"testing"

	"google.golang.org/grpc/metadata"

	"github.com/flotilla-kv/flotilla/wire"
)

// FuzzCaller checks that a header names a caller only if that caller would have sent it.
func FuzzCaller(f *testing.F) {
	header := func(cluster wire.ClusterID, from, to wire.StoreID) string {
		return (&Network{id: from, disk: member(uint64(from), uint64(cluster))}).caller(to)
	}
	f.Add(header(1, 2, 3))
	f.Add(header(1, 2, 3)[1:])
	f.Fuzz(func(t *testing.T, sent string) {
		cluster, from, to := callerOf(metadata.NewIncomingContext(t.Context(), metadata.MD{callerKey: {sent}}))
		if (cluster != 0 || from != 0 || to != 0) && header(cluster, from, to) != sent {
			t.Fatalf("%q was read as %v, %v, %v", sent, cluster, from, to)
		}
	})
}
