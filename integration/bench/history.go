package main

import (
	"fmt"
	"strconv"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// historyLoads go through much stored data in one request.
var historyLoads = []load{
	{name: "backlog", about: "a watch from the first revision catches up with 100,000 keys", run: backlog(100_000, 1)},
	{name: "backlog-16", about: "backlog, over 16 ranges", run: backlog(100_000, 16)},
	{name: "backlog-sorted", about: "backlog-16, with the keys written in order", run: sortedBacklog},
	{name: "backlog-5x", about: "backlog, with 500,000 keys", run: backlog(500_000, 1)},
	{name: "revoke-16", about: "the revocation of one lease with 250,000 keys, over 16 ranges", run: largeRevoke(250_000, 16)},
}

func backlog(keys, ranges int) func(*trial) {
	return func(t *trial) {
		c := t.startRanges(1)
		t.fill(keys, 256)
		if ranges > 1 {
			c.Split(boundaries(ranges)...)
		}
		t.watchAll(keys)
	}
}

func sortedBacklog(t *trial) {
	const keys, batch = 100_000, 125
	t.startRanges(16)
	t.each(keys/batch, 3, func(client *clientv3.Client, n int) error {
		return t.putUnder(client, fmt.Sprintf("%04x/", n<<16/(keys/batch)), batch, randomValue(256))
	})
	t.watchAll(keys)
}

// putUnder stores some keys with one prefix, in one Txn.
func (t *trial) putUnder(client *clientv3.Client, prefix string, count int, value string, options ...clientv3.OpOption) error {
	var puts []clientv3.Op
	for i := range count {
		puts = append(puts, clientv3.OpPut(prefix+strconv.Itoa(i), value, options...))
	}
	_, err := client.Txn(t.ctx).Then(puts...).Commit()
	return err
}

func (t *trial) watchAll(keys int) {
	t.wantKeys(keys)
	t.timed(elapsed, func() {
		replies := t.client(0).Watch(t.ctx, "", clientv3.WithPrefix(), clientv3.WithRev(1))
		for seen := 0; seen < keys; {
			reply := <-replies
			if len(reply.Events) == 0 {
				t.Fatalf("the watch ended after %d events: %v", seen, reply.Err())
			}
			seen += len(reply.Events)
		}
	})
}

func largeRevoke(keys, ranges int) func(*trial) {
	return func(t *trial) {
		t.startRanges(ranges)
		lease, err := t.client(0).Grant(t.ctx, 3600)
		t.must(err)
		const batch = 125
		t.each(keys/batch, 12, func(client *clientv3.Client, n int) error {
			return t.putUnder(client, key(n), batch, "", clientv3.WithLease(lease.ID))
		})
		t.wantKeys(keys)
		t.timed(elapsed, func() {
			_, err := t.client(0).Revoke(t.ctx, lease.ID)
			t.must(err)
			t.wantKeys(0) // Every node has applied it.
		})
		left, err := t.client(0).Get(t.ctx, "", clientv3.WithPrefix(), clientv3.WithCountOnly())
		t.must(err)
		if left.Count > 0 {
			t.Fatalf("%d keys outlived their lease", left.Count)
		}
	}
}
