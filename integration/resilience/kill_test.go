package resilience

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestKillLosesNothing guards S3 and R6: through kill -9 of one node or of all, every acknowledged write stays at
// its revision, and no write is applied twice or in part.
func TestKillLosesNothing(t *testing.T) {
	t.Parallel()
	for store, boundaries := range map[string][]string{"whole": nil, "split": {"a/4", "z"}} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			c := cluster.Start(t, cluster.Options{})
			c.Split(boundaries...)
			l, written := newLoad(t), &ledger{acknowledged: map[string]int64{}}
			for writer := range 9 {
				l.repeat(written.writer(writer, c.Client(c.Nodes[writer%3])))
			}
			for _, victims := range []func() []*cluster.Node{
				func() []*cluster.Node { return []*cluster.Node{c.Leader()} },
				func() []*cluster.Node { return c.Followers()[:1] },
				c.Running,
				func() []*cluster.Node { return []*cluster.Node{c.Leader()} },
				c.Running,
			} {
				l.advance(300)
				for _, n := range victims() {
					n.Kill()
				}
				if len(c.Running()) > 0 {
					l.advance(300)
				}
				c.Start()
				c.WaitReady()
			}
			l.advance(300)
			l.stop()
			for _, n := range c.Nodes {
				written.check(t, c.Client(n))
			}
			waitUntilVerified(t, c)
		})
	}
}

// ledger records writes, each to a key of its own under a/. Those named ".../pair" have a twin under z/.
type ledger struct {
	mu           sync.Mutex
	acknowledged map[string]int64 // the revision, by key
}

func twinOf(key string) (twin string, paired bool) {
	return map[byte]string{'a': "z", 'z': "a"}[key[0]] + key[1:], strings.HasSuffix(key, "/pair")
}

func (l *ledger) writer(id int, client *clientv3.Client) func(context.Context) error {
	count := 0
	return func(ctx context.Context) error {
		count++
		key := fmt.Sprintf("a/%d/%d", id, count)
		write := clientv3.OpPut(key, key)
		if count%3 == 0 {
			key += "/pair"
			twin, _ := twinOf(key)
			write = clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut(key, key), clientv3.OpPut(twin, twin)}, nil)
		}
		reply, err := client.Do(ctx, write)
		if err != nil {
			return err
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		if write.IsPut() {
			l.acknowledged[key] = reply.Put().Header.Revision
		} else {
			l.acknowledged[key] = reply.Txn().Header.Revision
		}
		return nil
	}
}

func (l *ledger) check(t *testing.T, client *clientv3.Client) {
	t.Helper()
	reply, err := client.Get(t.Context(), "", clientv3.WithPrefix())
	must.Succeed(t, err)
	stored, writeAt := map[string]*mvccpb.KeyValue{}, map[int64]string{}
	for _, kv := range reply.Kvs {
		stored[string(kv.Key)] = kv
	}
	for key, kv := range stored {
		if kv.Version != 1 || string(kv.Value) != key {
			t.Fatalf("%v: written once, found %v", client.Endpoints(), kv)
		}
		if twin, paired := twinOf(key); paired && stored[twin].GetModRevision() != kv.ModRevision {
			t.Fatalf("%v: a Txn left %v and %v", client.Endpoints(), kv, stored[twin])
		}
		if other, taken := writeAt[kv.ModRevision]; taken && other != key[1:] {
			t.Fatalf("%v: %s and %s share revision %d", client.Endpoints(), key[1:], other, kv.ModRevision)
		}
		writeAt[kv.ModRevision] = key[1:]
	}
	for key, revision := range l.acknowledged {
		if stored[key].GetModRevision() != revision {
			t.Fatalf("%v: %s was acknowledged at revision %d, found %v", client.Endpoints(), key, revision, stored[key])
		}
	}
}

func TestEtcdctlThroughALeaderKill(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	useEveryNode := func() {
		for _, n := range c.Running() {
			for _, step := range []struct{ args, input, want string }{
				{"put colour red", "", "OK"},
				{"txn", "value(\"colour\") = \"red\"\n\nput colour blue\n\n\n", "SUCCESS OK"},
				{"get colour", "", "colour blue"},
				{"del colour", "", "1"},
			} {
				cmd := exec.CommandContext(t.Context(), cluster.Etcdctl(t), strings.Fields("--command-timeout=30s --endpoints="+n.ClientAddr+" "+step.args)...)
				cmd.Stdin = strings.NewReader(step.input)
				out, err := cluster.Output(cmd)
				if got := strings.Join(strings.Fields(out), " "); err != nil || got != step.want {
					t.Fatalf("%s: etcdctl %s: %q, %v; want %q", n.Name, step.args, got, err, step.want)
				}
			}
		}
	}
	useEveryNode()
	c.Leader().Kill()
	c.Leader()
	useEveryNode()
}
