package concurrency

import (
	"context"
	"testing"
	"testing/synctest"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

// deadDisk is a store whose writes never end.
type deadDisk struct{ pb.KVServer }

func (deadDisk) Txn(ctx context.Context, _ *pb.TxnRequest) (*pb.TxnResponse, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

// A stop waits for every call, and joining a queue ignores its caller's leaving.
func TestLockEndsThoughItsWriteHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Service{KV: deadDisk{}, Stopping: t.Context()}
		if _, err := s.Lock(t.Context(), &lockpb.LockRequest{Name: []byte("lock"), Lease: 1}); err == nil {
			t.Fatal("the lock was granted")
		}
	})
}
