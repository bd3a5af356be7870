package keyspace

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/wire"
)

// testBatcher takes each batch as soon as it is due, unless sent is nil.
type testBatcher struct {
	*batcher
	sent chan<- *batch
}

func newTestBatcher(sent chan<- *batch) testBatcher {
	return testBatcher{&batcher{budget: &quota.Pool{Size: budgetBytes}}, sent}
}

func (q testBatcher) dispatch(ready readiness) {
	for q.sent != nil && ready != notReady {
		var b *batch
		b, ready = q.take()
		q.sent <- b
	}
}

func (q testBatcher) submit(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	p := newProposal(ctx, commands, control)
	q.dispatch(q.add(p))
	return p.wait()
}

func (q testBatcher) complete(b *batch, reply *wire.Results, err error) {
	q.dispatch(q.finish(b, reply, err))
}

func putOf(value []byte) []*wire.Command {
	return []*wire.Command{{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte("key"), Value: value}}}}
}

func TestBatcherBatchesWhatArrivesMeanwhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sent := make(chan *batch, 10)
		q := newTestBatcher(sent)
		abandoned, abandon := context.WithCancel(t.Context())
		var clients sync.WaitGroup
		for i := range 6 {
			ctx := t.Context()
			if i == 3 {
				ctx = abandoned
			}
			clients.Go(func() {
				reply, err := q.submit(ctx, putOf([]byte{byte(i)}), nil)
				if i != 3 && (err != nil || reply.Results[0].Revision != int64(i)) {
					t.Errorf("client %d got %v, %v", i, reply, err)
				}
			})
			synctest.Wait()
		}
		abandon()
		for _, want := range []int{1, 4} {
			b, reply := <-sent, &wire.Results{}
			for _, c := range b.entry.Commands {
				reply.Results = append(reply.Results, &wire.Result{Revision: int64(c.GetPut().Value[0])})
			}
			if len(reply.Results) != want || len(sent) > 0 {
				t.Errorf("a batch of %d with %d behind it, want one of %d alone", len(reply.Results), len(sent), want)
			}
			q.complete(b, reply, nil)
		}
		clients.Wait()
	})
}

func TestOnlyALockJoinsTheCommandsBeforeIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newTestBatcher(nil)
		lock, split := &wire.Control{Kind: &wire.Control_Lock{Lock: &wire.Round{}}}, &wire.Control{Kind: &wire.Control_Split{Split: &wire.Split{}}}
		for _, e := range []*wire.Entry{{Commands: putOf(nil)}, {Control: lock}, {Commands: putOf(nil)}, {Control: split}} {
			go func() { _, _ = q.submit(t.Context(), e.Commands, e.Control) }()
			synctest.Wait()
		}
		for _, want := range []*wire.Entry{{Commands: putOf(nil), Control: lock}, {Commands: putOf(nil)}, {Control: split}} {
			b, _ := q.take()
			if !proto.Equal(b.entry, want) {
				t.Errorf("the batch is %v, want %v", b.entry, want)
			}
			q.complete(b, &wire.Results{}, nil)
		}
	})
}

// R6: past the budget a write gets "too many requests", and only what was never sent is refused.
func TestBatcherIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sent := make(chan *batch, 2*maxInFlight)
		q := newTestBatcher(sent)
		const fit, extra = 127, 5
		value, outcomes := make([]byte, budgetBytes/(fit+1)), make(chan error, fit+extra)
		for range fit + extra {
			go func() {
				reply, err := q.submit(t.Context(), putOf(value), nil)
				outcomes <- errors.Join(err, refusalError(reply.Refusal))
			}()
			synctest.Wait()
		}
		expect := func(count int, want error) {
			t.Helper()
			if synctest.Wait(); len(outcomes) != count {
				t.Fatalf("%d writes have ended, want %d with %v", len(outcomes), count, want)
			}
			for range count {
				if err := <-outcomes; !errors.Is(err, want) {
					t.Errorf("got %v, want %v", err, want)
				}
			}
		}
		expect(extra, rpctypes.ErrGRPCRequestTooManyRequests)
		q.close()
		expect(fit-maxInFlight, errRetry)
		for range maxInFlight {
			q.complete(<-sent, nil, rpctypes.ErrGRPCLeaderChanged)
		}
		expect(maxInFlight, rpctypes.ErrGRPCLeaderChanged)
		if used := q.budget.Used(); used != 0 {
			t.Errorf("%d bytes are still counted", used)
		}
	})
}

// K4: one connection cannot fill the budget.
func TestBatcherKeepsRoomForOtherConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newTestBatcher(nil)
		defer q.close()
		value := make([]byte, 1<<20)
		flood := func(count int) (accepted int) {
			ctx, refused := context.WithValue(t.Context(), quota.ClientKey{}, quota.NewClient()), make(chan *wire.Results, count)
			for range count {
				go func() {
					reply, _ := q.submit(ctx, putOf(value), nil)
					refused <- reply
				}()
				synctest.Wait()
			}
			return count - len(refused)
		}
		if first, second := flood(200), flood(3); first != 95 || second != 3 {
			t.Errorf("%d and %d writes wait, want 95 and 3", first, second)
		}
	})
}

// K4: an entry's replies are all in memory at once.
func TestLargeRepliesDoNotShareAnEntry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newTestBatcher(nil)
		defer q.close()
		for range 5 {
			go func() { _, _ = q.submit(t.Context(), []*wire.Command{{MaxReplyBytes: maxBatchReplyBytes / 2}}, nil) }()
		}
		synctest.Wait()
		b, _ := q.take()
		defer q.complete(b, &wire.Results{}, nil)
		if len(b.entry.Commands) != 2 {
			t.Errorf("the entry has %d commands, want 2", len(b.entry.Commands))
		}
	})
}
