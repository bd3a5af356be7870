package peer

import (
	"testing"

	"google.golang.org/grpc/metadata"
)

// FuzzCaller checks that a header names a caller only if that caller would have sent it.
func FuzzCaller(f *testing.F) {
	f.Add(encodeCaller(1, 2, 3))
	f.Add(encodeCaller(1, 2, 3)[1:])
	f.Fuzz(func(t *testing.T, sent string) {
		cluster, from, to := callerOf(metadata.NewIncomingContext(t.Context(), metadata.MD{callerKey: {sent}}))
		if (cluster != 0 || from != 0 || to != 0) && encodeCaller(cluster, from, to) != sent {
			t.Fatalf("%q was read as %v, %v, %v", sent, cluster, from, to)
		}
	})
}
