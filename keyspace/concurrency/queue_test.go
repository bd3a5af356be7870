package concurrency

import (
	"context"
	"testing"
	"testing/synctest"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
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
		q := &Queues{KV: deadDisk{}}
		if _, _, err := q.Acquire(t.Context(), []byte("lock"), 1, nil); err == nil {
			t.Fatal("the lock was granted")
		}
	})
}
