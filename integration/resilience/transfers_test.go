package resilience

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

const (
	accounts       = 40
	openingBalance = 1000
	accountPrefix  = "account/"
)

func account(i int) string { return fmt.Sprintf("%s%02d", accountPrefix, i) }

// TestTransfersKeepTheirTotal guards R1, R2 and R5 on five nodes, while ranges split, merge and move and nodes are killed.
func TestTransfersKeepTheirTotal(t *testing.T) {
	needFlotilla(t)
	t.Parallel()
	c, random := cluster.Start(t, cluster.Options{Nodes: 5, Config: map[string]any{"ranges.replicas": 3}}), newRandom(t)
	client := c.Client()
	var deposits []clientv3.Op
	for i := range accounts {
		deposits = append(deposits, clientv3.OpPut(account(i), strconv.Itoa(openingBalance)))
	}
	_, err := client.Txn(t.Context()).Then(deposits...).Commit()
	must.Succeed(t, err)

	transfers, audits, watchers := newLoad(t), newLoad(t), newLoad(t)
	var copies []*watchedCopy
	for i, n := range c.Nodes {
		client := c.Client(n)
		transfers.repeat(func(ctx context.Context) error { return transfer(ctx, client) })
		audits.repeat(func(ctx context.Context) error { return audit(ctx, client, i%2 == 0) })
	}
	for _, n := range c.Nodes[:2] {
		copied, client := &watchedCopy{}, c.Client(n)
		copies = append(copies, copied)
		watchers.clients.Go(func() {
			if err := copied.follow(watchers.ctx, client); watchers.ctx.Err() == nil {
				t.Errorf("the watcher at %s: %v", n.Name, err)
			}
		})
	}

	r := reshaper{t, c, random}
	for _, change := range slices.Repeat([]func() []string{r.split, r.split, r.move, r.merge}, 3) {
		transfers.advance(20)
		cluster.Eventually(t, "a change of ranges", func(context.Context) error {
			_, err := c.Run(change()...)
			return err
		})
	}
	for _, change := range slices.Repeat([]func() []string{r.split, r.move, r.merge}, 2) {
		r.killDuring(change())
		transfers.advance(50)
		audits.advance(20)
		c.Start()
		c.WaitReady()
	}
	transfers.stop()
	audits.stop()

	// A last write to every account shows that the watchers missed nothing.
	last, err := client.Txn(t.Context()).Then(deposits...).Commit()
	must.Succeed(t, err)
	for _, copied := range copies {
		cluster.Eventually(t, "a watcher to catch up", func(context.Context) error {
			if revision := copied.revision.Load(); revision != last.Header.Revision {
				return fmt.Errorf("it is at %d of %d", revision, last.Header.Revision)
			}
			return nil
		})
	}
	waitUntilVerified(t, c)
}

func balance(kv *mvccpb.KeyValue) int {
	amount, _ := strconv.Atoi(string(kv.Value)) // anything else upsets the total
	return amount
}

func transfer(ctx context.Context, client *clientv3.Client) error {
	var unchanged []clientv3.Cmp
	var writes []clientv3.Op
	order, amount := rand.Perm(accounts), 1+rand.IntN(50)
	for i, change := range []int{-amount, amount} {
		key := account(order[i])
		reply, err := client.Get(ctx, key)
		if err != nil {
			return err
		}
		if len(reply.Kvs) != 1 {
			return fmt.Errorf("%w: %s is missing at revision %d", errWrong, key, reply.Header.Revision)
		}
		unchanged = append(unchanged, clientv3.Compare(clientv3.ModRevision(key), "=", reply.Kvs[0].ModRevision))
		writes = append(writes, clientv3.OpPut(key, strconv.Itoa(balance(reply.Kvs[0])+change)))
	}
	_, err := client.Txn(ctx).If(unchanged...).Then(writes...).Commit()
	return err
}

func audit(ctx context.Context, client *clientv3.Client, serializable bool) error {
	options := []clientv3.OpOption{clientv3.WithPrefix()}
	if serializable {
		options = append(options, clientv3.WithSerializable())
	}
	reply, err := client.Get(ctx, accountPrefix, options...)
	if err != nil {
		return err
	}
	if serializable && reply.Header.Revision == 1 {
		return nil // from before the deposits
	}
	return checkTotal(reply.Kvs, reply.Header.Revision)
}

func checkTotal(kvs []*mvccpb.KeyValue, revision int64) error {
	total := 0
	for _, kv := range kvs {
		total += balance(kv)
	}
	if len(kvs) != accounts || total != accounts*openingBalance {
		return fmt.Errorf("%w: %d accounts hold %d at revision %d", errWrong, len(kvs), total, revision)
	}
	return nil
}

// watchedCopy is the accounts as a watcher knows them.
type watchedCopy struct{ revision atomic.Int64 }

// follow checks the total after every revision, and that each account's versions come once and in order.
func (w *watchedCopy) follow(ctx context.Context, client *clientv3.Client) error {
	copied := map[string]*mvccpb.KeyValue{}
	for reply := range client.Watch(ctx, accountPrefix, clientv3.WithPrefix(), clientv3.WithRev(1)) {
		if err := reply.Err(); err != nil {
			return err
		}
		for i, event := range reply.Events {
			kv := event.Kv
			if before := copied[string(kv.Key)]; kv.Version != before.GetVersion()+1 || kv.ModRevision <= w.revision.Load() {
				return fmt.Errorf("%v came after %v and revision %d", kv, before, w.revision.Load())
			}
			copied[string(kv.Key)] = kv
			if i+1 < len(reply.Events) && reply.Events[i+1].Kv.ModRevision == kv.ModRevision {
				continue
			}
			if err := checkTotal(slices.Collect(maps.Values(copied)), kv.ModRevision); err != nil {
				return err
			}
			w.revision.Store(kv.ModRevision)
		}
	}
	return ctx.Err()
}

// reshaper makes up command lines that change the ranges.
type reshaper struct {
	t      *testing.T
	c      *cluster.Cluster
	random *rand.Rand
}

type listedRange struct {
	ID       uint64
	Start    []byte
	Replicas []listedReplica
}

type listedReplica struct{ Node string }

func (r reshaper) list() (ranges []listedRange) {
	cluster.Eventually(r.t, "the list of ranges", func(context.Context) error {
		out, err := r.c.Run("range", "list", "--output", "json")
		if err != nil {
			return err
		}
		return json.Unmarshal([]byte(out), &ranges)
	})
	return ranges
}

func (r reshaper) split() []string {
	ranges := r.list()
	for {
		key := account(1 + r.random.IntN(accounts-1))
		if !slices.ContainsFunc(ranges, func(listed listedRange) bool { return string(listed.Start) == key }) {
			return []string{"range", "split", key}
		}
	}
}

func (r reshaper) merge() []string {
	later := r.list()[1:]
	return []string{"range", "merge", string(later[r.random.IntN(len(later))].Start)}
}

func (r reshaper) move() []string {
	ranges := r.list()
	moved := ranges[r.random.IntN(len(ranges))]
	from, to := moved.Replicas[r.random.IntN(len(moved.Replicas))].Node, ""
	for _, i := range r.random.Perm(len(r.c.Nodes)) {
		if name := r.c.Nodes[i].Name; !slices.Contains(moved.Replicas, listedReplica{name}) {
			to = name
		}
	}
	return []string{"range", "move", fmt.Sprint(moved.ID), from, to}
}

// killDuring kills a node, often the clock's, at a random moment of a command, which may then fail or never end.
func (r reshaper) killDuring(args []string) {
	victim := r.c.Leader()
	if r.random.IntN(2) == 0 {
		victim = r.c.Nodes[r.random.IntN(len(r.c.Nodes))]
	}
	r.t.Logf("killing %s during %q", victim.Name, args)
	cmd := exec.CommandContext(r.t.Context(), cluster.Flotilla.Binary(r.t), append(args, "--endpoints", strings.Join(r.c.Endpoints(), ","))...)
	must.Succeed(r.t, cmd.Start())
	go func() { _ = cmd.Wait() }()
	time.Sleep(time.Duration(10+r.random.IntN(40)) * time.Millisecond)
	victim.Kill()
}
