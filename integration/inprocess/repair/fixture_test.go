package repair_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

const deadAfter = 20 * time.Second

// cluster is whole nodes on a simulated clock. Their own scrubs and
// comparisons run only while a test waits.
type cluster struct {
	*testcluster.Cluster
	t     *testing.T
	nodes []*node
}

type node struct {
	*testcluster.Node
	t      *testing.T
	client *clientv3.Client
}

// simulate runs test on a cluster that holds the given number of keys.
func simulate(t *testing.T, keys int, test func(*testing.T, *cluster)) {
	simulateNodes(t, 3, keys, test)
}

// aloneAndReplicated runs test on one node, and on three.
func aloneAndReplicated(t *testing.T, keys int, test func(*testing.T, *cluster)) {
	t.Parallel()
	for _, nodes := range []int{1, 3} {
		t.Run(fmt.Sprint(nodes, " nodes"), func(t *testing.T) { simulateNodes(t, nodes, keys, test) })
	}
}

func simulateNodes(t *testing.T, nodes, keys int, test func(*testing.T, *cluster)) {
	simulateWith(t, nodes, keys, func(*config.Config) {}, test)
}

func simulateWith(t *testing.T, nodes, keys int, configure func(*config.Config), test func(*testing.T, *cluster)) {
	t.Parallel()
	testcluster.Simulate(t, func(t *testing.T) {
		c := &cluster{t: t, Cluster: testcluster.Start(t, testcluster.Options{
			Nodes: nodes,
			Configure: func(cfg *config.Config) {
				cfg.Repair.CheckInterval, cfg.Ranges.DeadAfter = 3*time.Second, deadAfter
				configure(cfg)
			},
		})}
		for _, n := range c.Nodes {
			c.nodes = append(c.nodes, &node{n, t, c.Client(n)})
		}
		c.each(func(n *node) {
			must.Await(t, "the first scrub", func() bool { return n.service().Report().ScrubbedAt != 0 })
		})
		var puts []clientv3.Op
		for i := range keys {
			puts = append(puts, clientv3.OpPut(keyName(i), valueOf(i)))
		}
		c.apply(puts...)
		test(t, c)
	})
}

func keyName(i int) string    { return fmt.Sprintf("key-%05d", i) }
func valueOf(i int) string    { return fmt.Sprintf("<value of %05d>", i) }
func treeKey(k string) string { return storage.KVPrefix + k }

func itemOf(tree mst.Tree, key string) *mst.Item { return new(must.Get(tree.Get(key))) }

// eachVersion visits the versions in a span of tree keys.
func eachVersion(t *testing.T, tree mst.Tree, start, end string, visit func(key string, v mst.Version)) {
	t.Helper()
	must.Succeed(t, tree.Ascend(start, end, func(item mst.Item) error {
		return item.All(func(v mst.Version) error { visit(item.Key(), v); return nil })
	}))
}

func (c *cluster) each(do func(*node)) {
	for _, n := range c.nodes {
		do(n)
	}
}

func (n *node) service() *antientropy.Service { return n.Parts().Repair }
func (n *node) first() *raftstore.Replica     { return n.Replica(wire.FirstRange) }
func (n *node) view() *storage.View           { return n.first().Storage().View() }

// Start returns once the node runs its replicas, which need not serve.
func (n *node) Start() {
	n.t.Helper()
	n.Node.Start()
	must.Await(n.t, "the node to start", func() bool { return n.first() != nil })
}

// roles returns range 1's leader, and then its followers.
func (c *cluster) roles() (leader, follower, other *node) {
	c.t.Helper()
	i := slices.Index(c.Nodes, c.Leader(wire.FirstRange))
	return c.nodes[i], c.nodes[(i+1)%len(c.nodes)], c.nodes[(i+2)%len(c.nodes)]
}

// apply runs operations on distinct keys, and waits until every running node has applied them.
func (c *cluster) apply(ops ...clientv3.Op) {
	c.t.Helper()
	leader, _, _ := c.roles()
	for txn := range slices.Chunk(ops, 100) {
		_, err := leader.client.Txn(c.t.Context()).Then(txn...).Commit()
		must.Succeed(c.t, err)
	}
	c.settle()
}

func (c *cluster) settle() {
	c.t.Helper()
	leader, _, _ := c.roles()
	index := leader.view().State().AppliedIndex
	for _, n := range c.Running() {
		must.Await(c.t, "an entry to be applied", func() bool { return n.Replica(wire.FirstRange).Status().AppliedIndex >= index })
	}
}

// compact drops all history.
func (c *cluster) compact() {
	c.t.Helper()
	leader, _, _ := c.roles()
	_, err := leader.client.Compact(c.t.Context(), must.Get(leader.first().State()).Revision())
	must.Succeed(c.t, err)
	must.Await(c.t, "history to go", func() bool {
		totals := leader.view().Tree().Totals()
		return totals.Versions == totals.Keys
	})
	c.settle()
}

// leaveBehind stops a follower, and overwrites 20 keys of 10,000 bytes until the
// others' logs no longer reach its own. It returns where that ends.
func (c *cluster) leaveBehind(follower *node) (last uint64) {
	c.t.Helper()
	last = follower.first().Storage().LastIndex()
	follower.Stop()
	must.Await(c.t, "the logs to be cut", func() bool {
		for i := range 20 {
			c.apply(clientv3.OpPut(fmt.Sprint("hot", i), strings.Repeat("x", 10_000)))
		}
		c.compact()
		return !slices.ContainsFunc(c.Running(), func(n *testcluster.Node) bool {
			stored := n.Replica(wire.FirstRange).Storage()
			must.Succeed(c.t, stored.Flush(c.t.Context()))
			return stored.FirstIndex() <= last+1
		})
	})
	return last
}

// load keeps writing until the test ends.
func (c *cluster) load() {
	ctx, client := c.t.Context(), c.Client()
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			_, _ = client.Put(ctx, fmt.Sprint("load", i%50), "x") // Some fail while the leader changes.
			time.Sleep(50 * time.Millisecond)
		}
	})
	c.t.Cleanup(writer.Wait)
}

// get reads a key from the node's own replica.
func (n *node) get(ctx context.Context, key string) (string, error) {
	reply, err := n.client.Get(ctx, key, clientv3.WithSerializable())
	if err != nil || len(reply.Kvs) == 0 {
		return "", err
	}
	return string(reply.Kvs[0].Value), nil
}

// diverge changes a replica's records behind the log's back, with valid checksums.
func (n *node) diverge(id wire.RangeID, edit func(*storage.Stage)) {
	n.t.Helper()
	r := n.Replica(id)
	must.Succeed(n.t, r.Replace(n.t.Context(), func(context.Context) (*storage.Stage, error) {
		state := r.Storage().View().State()
		stage := must.Get(r.Storage().Stage(state.Desc))
		edit(stage)
		return stage, stage.SealAsIs(state)
	}))
}

// dropping returns an edit that removes the filled keys with the given numbers.
func dropping(keys ...int) func(*storage.Stage) {
	return func(stage *storage.Stage) {
		for _, i := range keys {
			key := treeKey(keyName(i))
			if err := stage.Remove(context.Background(), key, itemOf(must.Get(stage.Tree()), key).Latest()); err != nil {
				panic(err)
			}
		}
	}
}

// spoil inverts every copy of text in the node's file.
func (n *node) spoil(text string) {
	n.t.Helper()
	n.spoilEnd(text, len(text))
}

// spoilEnd is spoil for only so many of text's last bytes.
func (n *node) spoilEnd(text string, count int) {
	n.t.Helper()
	n.spoilPart(text, len(text)-count, len(text))
}

// spoilPart is spoil for only the bytes of text[from:to].
func (n *node) spoilPart(text string, from, to int) {
	n.t.Helper()
	if p := n.Parts(); p != nil {
		must.Succeed(n.t, p.Engine.Flush(n.t.Context()))
	}
	path := filepath.Join(n.Config.DataDir, "store.db")
	data, file := must.Get(os.ReadFile(path)), must.Get(os.OpenFile(path, os.O_WRONLY, 0))
	defer file.Close()
	if !bytes.Contains(data, []byte(text)) {
		n.t.Fatalf("%s does not hold %q", path, text)
	}
	for at := bytes.Index(data, []byte(text)); at >= 0; at = bytes.Index(data, []byte(text)) {
		for i := from; i < to; i++ {
			data[at+i] ^= 0xff
		}
		must.Get(file.WriteAt(data[at:at+len(text)], int64(at)))
	}
}

// unspoil undoes spoil.
func (n *node) unspoil(text string) {
	n.t.Helper()
	inverted := []byte(text)
	for i := range inverted {
		inverted[i] ^= 0xff
	}
	n.spoil(string(inverted))
}

// recover does what `flotilla recover` does, once the plan has something to do.
func (n *node) recover(edit func(*wire.RecoveryPlan)) error {
	n.t.Helper()
	var plan *wire.RecoveryPlan
	must.Await(n.t, "a recovery plan", func() bool {
		plan, _ = n.Parts().Controller.PlanRecovery(n.t.Context())
		return len(plan.GetRanges())+len(plan.GetDisputes()) > 0
	})
	if edit != nil {
		edit(plan)
	}
	return n.Parts().Controller.Recover(n.t.Context(), plan)
}

// awaitAlarm waits until the node has an alarm of that kind for range 1, and returns its cause.
func (n *node) awaitAlarm(kind wire.RangeAlarm_Kind) (cause string) {
	n.t.Helper()
	must.Await(n.t, "the alarm "+kind.String(), func() bool {
		alarm := n.service().Report().RangeAlarms[uint64(wire.FirstRange)]
		cause = alarm.GetCause()
		return alarm.GetKind() == kind
	})
	return cause
}

// spoilValue leaves the record of key i recognizable, and spoilRecord does not.
func (n *node) spoilValue(i int) { n.spoil(valueOf(i)) }

func (n *node) spoilRecord(i int) {
	n.t.Helper()
	key := treeKey(keyName(i))
	n.spoilPart(key+valueOf(i), 0, len(key))
}

// headerOf returns the part of a record that identifies it. Other rows may hold its key too.
func (n *node) headerOf(key string) string {
	record := must.Get(n.view().Record(key, itemOf(n.view().Tree(), key).Latest()))
	return string(record[:len(record)-len(record.Value())])
}

// The index is rebuilt at the next start after the loss of its counters, and once it is read after that of its pages.
const indexCounters, indexPages = "counters", "index page"

// spoilRows damages every row of a kind in a stopped node's file.
func (n *node) spoilRows(kind string) {
	n.t.Helper()
	rows := must.Get(storagetest.FindPlaces(n.Config.DataDir))[kind]
	file := must.Get(os.OpenFile(filepath.Join(n.Config.DataDir, rows[0].File), os.O_WRONLY, 0))
	defer file.Close()
	for _, row := range rows {
		must.Get(file.WriteAt([]byte("spoiled!"), int64(row.End-8)))
	}
}

func (n *node) verify() *wire.RangeVerdict {
	return n.service().Verifier.Begin().Verify(n.t.Context(), n.view().State().Desc)
}

// wantHealed waits until every range passes verify and no alarm is left. It then
// checks that each node holds the filled keys, and has kept its identity.
func (c *cluster) wantHealed(keys int) {
	c.t.Helper()
	for _, r := range c.nodes[0].Parts().RaftStore.Replicas() {
		must.Eventually(c.t, func() error {
			if verdict := c.nodes[0].service().Verifier.Begin().Verify(c.t.Context(), r.Storage().View().State().Desc); verdict.Problem != "" {
				return fmt.Errorf("verify: %v", verdict)
			}
			return nil
		})
	}
	c.each(func(n *node) {
		must.Await(c.t, "alarms to clear", func() bool { return !n.service().Alarmed() })
		if storage.HasSetAside(n.Config.DataDir) {
			c.t.Errorf("%s has set its files aside", n.Config.Name)
		}
		for i := range keys {
			if !n.holds(i) {
				c.t.Fatalf("%s lacks a sound copy of %s", n.Config.Name, keyName(i))
			}
		}
	})
}

// holds reports whether the node can read a filled key without asking another.
func (n *node) holds(i int) bool {
	key := treeKey(keyName(i))
	for _, r := range n.Parts().Engine.Replicas() {
		if item := itemOf(r.View().Tree(), key); item.Len() > 0 {
			record, err := r.View().Record(key, item.Latest())
			return err == nil && string(record.Value()) == valueOf(i)
		}
	}
	return false
}

// awaitRepair waits until the node has pulled for a reason that holds the given text.
func (n *node) awaitRepair(reason string) (repair *wire.Repair) {
	n.t.Helper()
	must.Await(n.t, "a repair because of "+reason, func() bool {
		for _, repair = range n.service().Report().Recent {
			if strings.Contains(repair.Reason, reason) {
				return n.Replica(wire.RangeID(repair.RangeId)).Storage().QuarantineCause() == ""
			}
		}
		return false
	})
	return repair
}
