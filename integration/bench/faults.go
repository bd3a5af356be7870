package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

const mebibyte = 1 << 20

func restart(t *trial) {
	const keys = 500_000
	c := t.start(cluster.Options{})
	t.fill(keys, 256)
	t.wantKeys(keys)
	c.Kill()
	t.timed(elapsed, func() {
		c.Start()
		c.WaitReady()
	})
	t.wantKeys(keys)
	t.recordMemory(memory, c)
	for _, n := range c.Nodes {
		t.readAll(c.Client(n), keys, func(int, *mvccpb.KeyValue) bool { return true })
	}
	t.recordMemory(readMemory, c)
}

func (t *trial) recordMemory(m measure, c *cluster.Cluster) {
	var total float64
	for _, n := range c.Nodes {
		total += t.anonymousMiB(n.PID())
	}
	t.record(m, total/float64(len(c.Nodes)))
}

// failover starts a new put every 2 ms, since one sent to the dead leader may hang until it times out.
func failover(t *trial) {
	c := t.start(cluster.Options{})
	t.each(1000, 16, t.putAmong(keyCount))
	leader, client := c.Leader(), c.Client(c.Followers()...)
	t.each(10, 1, func(_ *clientv3.Client, i int) error { return t.putAmong(keyCount)(client, i) })

	written, again := make(chan time.Time, 1), time.NewTicker(2*time.Millisecond)
	defer again.Stop()
	killed := time.Now()
	leader.Kill()
	for time.Since(killed) < must.Timeout {
		go func() {
			if t.putAmong(keyCount)(client, 0) == nil {
				select {
				case written <- time.Now():
				default:
				}
			}
		}()
		select {
		case at := <-written:
			t.record(pause, at.Sub(killed).Seconds()*1e3)
			return
		case <-again.C:
		}
	}
	t.Fatalf("no write succeeded within %v", must.Timeout)
}

func (t *trial) putAmong(keys int) func(*clientv3.Client, int) error {
	return func(client *clientv3.Client, _ int) error {
		_, err := client.Put(t.ctx, randomKey(keys), randomValue(256))
		return err
	}
}

func (t *trial) status(n *cluster.Node) (status *pb.StatusResponse) {
	cluster.Eventually(t, n.Name+"'s status", func(ctx context.Context) (err error) {
		status, err = pb.NewMaintenanceClient(n.Conn()).Status(ctx, &pb.StatusRequest{})
		return err
	})
	return status
}

func (t *trial) waitForApplied(n *cluster.Node, index uint64) {
	cluster.Eventually(t, n.Name+" to catch up", func(context.Context) error {
		if applied := t.status(n).RaftAppliedIndex; applied < index {
			return fmt.Errorf("it has applied %d of %d", applied, index)
		}
		return nil
	})
}

func catchUp(t *trial) {
	const keys = 300_000
	c := t.start(cluster.Options{Proxy: true})
	t.fill(keys, 256)
	leader, followers := c.Leader(), c.Followers()
	lagging := followers[0]
	t.waitForApplied(lagging, t.status(leader).RaftAppliedIndex)
	lagging.Kill()

	t.clients = []*clientv3.Client{c.Client(leader)}
	t.each(60_000, 256, t.putAmong(keys/100))
	_, err := t.client(0).Compact(t.ctx, t.wantKeys(keys), clientv3.WithCompactPhysical())
	t.must(err)

	index, before, start := t.status(leader).RaftAppliedIndex, lagging.PeerBytes(), time.Now()
	lagging.Start()
	t.waitForApplied(lagging, index)
	took := time.Since(start)
	followers[1].Kill()
	t.each(1, 1, t.putAmong(keys)) // commits only with the node that lagged
	t.record(traffic, float64(lagging.PeerBytes()-before)/mebibyte)
	t.record(elapsed, took.Seconds())
}

func heal(t *trial) {
	const keys = 50_000
	c := t.start(cluster.Options{})
	t.fill(keys, 256)
	verify := func(context.Context) error {
		out, err := c.Run("verify")
		if err != nil {
			return fmt.Errorf("%w\n%s", err, out)
		}
		return nil
	}
	cluster.Eventually(t, "verify to pass before any damage", verify)
	measureHealing := func(m measure, damage func(dir string) error) {
		victim := c.Followers()[0]
		t.must(victim.Stop())
		t.must(damage(victim.DataDir))
		t.timed(m, func() {
			victim.Start()
			victim.WaitReady()
			cluster.Eventually(t, "verify to pass", verify)
		})
	}
	measureHealing(healFlips, flipValueBits)
	measureHealing(healWipe, os.RemoveAll)
	t.wantKeys(keys)
}

// flipValueBits damages every stored copy of the first 30 values.
func flipValueBits(dir string) error {
	path := filepath.Join(dir, "store.db")
	file, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	for i := range 30 {
		good := []byte(value(i, 256))
		if !bytes.Contains(file, good) {
			return fmt.Errorf("%s lacks value %d", path, i)
		}
		bad := bytes.Clone(good)
		bad[100] ^= 4
		file = bytes.ReplaceAll(file, good, bad)
	}
	return os.WriteFile(path, file, 0o600)
}

func saturated(t *trial) {
	c := t.start(cluster.Options{})
	term, log := t.status(c.Leader()).RaftTerm, filepath.Join(cluster.Dir(t, "busy"), "log")
	for range 4 * runtime.NumCPU() {
		cluster.StartProcess(t, exec.Command("sh", "-c", "while :; do :; done"), log)
	}
	s := t.driveWhile(256, func(i int) operation {
		put := t.randomPuts(256)(i)
		return func() error {
			_ = put() // an election fails some puts, and is counted below
			return t.ctx.Err()
		}
	}, func() { time.Sleep(3 * t.duration) })
	t.record(elections, float64(t.status(c.Leader()).RaftTerm-term))
	t.record(p99, s.percentile(99))
}
