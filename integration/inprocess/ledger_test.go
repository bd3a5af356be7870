package inprocess

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// ledger writes keys that are each put once, and remembers what it was told.
type ledger struct {
	t       *testing.T
	client  *clientv3.Client
	cancel  context.CancelFunc
	writers sync.WaitGroup

	mu     sync.Mutex
	acked  map[string]int64
	errors []error
}

// startLedger writes from several goroutines until stop is called.
func startLedger(t *testing.T, client *clientv3.Client, writers int) *ledger {
	ctx, cancel := context.WithCancel(context.Background())
	l := &ledger{t: t, client: client, cancel: cancel, acked: map[string]int64{}}
	t.Cleanup(l.stop)
	for w := range writers {
		l.writers.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				l.write(fmt.Sprintf("ledger/%d/%d", w, i))
				time.Sleep(20 * time.Millisecond) // The pace of the load, which also lets simulated time pass.
			}
		})
	}
	return l
}

func (l *ledger) write(key string) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	resp, err := l.client.Put(ctx, key, key)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.errors = append(l.errors, err)
	} else {
		l.acked[key] = resp.Header.Revision
	}
}

func (l *ledger) stop() {
	l.cancel()
	l.writers.Wait()
}

func (l *ledger) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acked)
}

// advance waits until n more writes have been acknowledged.
func (l *ledger) advance(n int) {
	l.t.Helper()
	want := l.count() + n
	must.Eventually(l.t, func() error {
		if got := l.count(); got < want {
			return fmt.Errorf("%d writes acknowledged, want %d", got, want)
		}
		return nil
	})
}

// audit stops writing, and checks through client that no write was lost or applied twice.
func (l *ledger) audit(client *clientv3.Client) {
	l.t.Helper()
	l.stop()
	var resp *clientv3.GetResponse
	must.Eventually(l.t, func() (err error) {
		resp, err = client.Get(l.t.Context(), "ledger/", clientv3.WithPrefix())
		return err
	})
	found := 0
	for _, kv := range resp.Kvs {
		revision, acked := l.acked[string(kv.Key)]
		if kv.Version != 1 || string(kv.Value) != string(kv.Key) || acked && kv.ModRevision != revision {
			l.t.Fatalf("got %v, acknowledged at revision %d", kv, revision)
		}
		if acked {
			found++
		}
	}
	if found != len(l.acked) {
		l.t.Fatalf("%d of %d acknowledged writes are left", found, len(l.acked))
	}
}

// waitWhole waits until range 1's voters are the running nodes, with one root at one index.
func waitWhole(t *testing.T, c *testcluster.Cluster) {
	t.Helper()
	must.Eventually(t, func() error {
		roots := map[string]bool{}
		for _, n := range c.Running() {
			r := n.Replica(wire.FirstRange)
			if r == nil {
				return fmt.Errorf("%s has no replica", n.Config.Name)
			}
			state, err := r.State()
			if err != nil {
				return fmt.Errorf("%s: %w", n.Config.Name, err)
			}
			if desc := state.Desc(); len(desc.Replicas) != len(c.Running()) || len(desc.Voters()) != len(desc.Replicas) {
				return fmt.Errorf("%s has %v", n.Config.Name, desc)
			}
			roots[fmt.Sprint(state.View().Root())] = true
		}
		if len(roots) != 1 {
			return fmt.Errorf("%d different roots", len(roots))
		}
		return nil
	})
}

func waitLogged(t *testing.T, c *testcluster.Cluster, text string) {
	t.Helper()
	must.Await(t, "a log line with: "+text, func() bool { return c.Logged(text) })
}
