package etcdapi

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
)

func TestLargeReadsTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		memory := newReplyMemory()
		read := func(bytes int) (*reservation, error) {
			ctx, r := memory.reserve(t.Context())
			return r, statemachine.Charge(ctx, bytes)
		}
		wantRefused := func(bytes int, want error) {
			t.Helper()
			r, err := read(bytes)
			r.release()
			if !errors.Is(err, want) {
				t.Fatalf("a read of %d bytes: got %v, want %v", bytes, err, want)
			}
		}
		huge := must.Get(read(hugeReplyBytes))
		wantRefused(hugeReplyBytes, rpctypes.ErrGRPCRequestTooManyRequests)
		for range largeBuilders - 1 {
			must.Get(read(largeReplyBytes))
		}
		wantRefused(largeReplyBytes, rpctypes.ErrGRPCRequestTooManyRequests)

		sent := memory.hold(maxUnsentBytes)
		huge.release()
		wantRefused(largeReplyBytes, rpctypes.ErrGRPCRequestTooManyRequests)
		must.Get(read(largeReplyBytes - 1))
		go sent()
		must.Get(read(hugeReplyBytes))
		wantRefused(maxReplyBytes+1, errReplyTooLarge)
	})
}

func TestPartsOfOneReadWaitForOneTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		memory := newReplyMemory()
		_, ahead := memory.reserve(t.Context())
		must.Succeed(t, ahead.charge(hugeReplyBytes))
		time.AfterFunc(time.Second, ahead.release)
		_, r := memory.reserve(t.Context())
		other := make(chan error)
		go func() { other <- r.charge(hugeReplyBytes) }()
		must.Succeed(t, errors.Join(r.charge(hugeReplyBytes), <-other))
		if r.release(); len(memory.large)+len(memory.huge) > 0 {
			t.Error("a turn was not given back")
		}
	})
}

func TestEncodedReplyIsCountedUntilSentOrDropped(t *testing.T) {
	memory := newReplyMemory()
	unsent := func() int { return int(memory.unsent.Load()) }
	reply := &pb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: make([]byte, largeReplyBytes)}}}
	encoded := must.Get(newCodec(memory).Marshal(reply))
	if unsent() != encoded.Len() {
		t.Errorf("%d bytes are counted, want %d", unsent(), encoded.Len())
	}
	encoded.Free()
	if unsent() != 0 {
		t.Errorf("%d bytes are counted after sending", unsent())
	}
	must.Get(newCodec(memory).Marshal(reply))
	eventually(t, "a dropped reply is no longer counted", func() bool {
		runtime.GC()
		return unsent() == 0
	})
}

func TestRangeIsMetered(t *testing.T) {
	kv := pb.NewKVClient(serve(t, &mirror{read: func(ctx context.Context) (*pb.RangeResponse, error) {
		return &pb.RangeResponse{}, statemachine.Charge(ctx, maxReplyBytes+1)
	}}, Options{}).dial())
	if _, err := kv.Range(t.Context(), &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("z")}); !errors.Is(err, errReplyTooLarge) {
		t.Errorf("got %v", err)
	}
}
