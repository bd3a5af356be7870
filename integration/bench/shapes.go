package main

import (
	"errors"
	"fmt"
	"math/rand/v2"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// shapeLoads make the kinds of request that the main loads leave out.
var shapeLoads = []load{
	{name: "prefix", about: "64 clients read prefixes of about 12 keys, among 50,000", run: prefixReads(64, 3)},
	{name: "scan", about: "2 clients read all of 50,000 keys in one reply", run: prefixReads(2, 0)},
	{name: "big-txn", about: "8 clients put 128 keys in a Txn", run: largeTxns},
	{name: "mutex", about: "16 clients take turns at one lock", run: lockTurns},
	{name: "watchers", about: "the time to start 10,000 watchers, each of one key; then 100 clients put those keys", run: keyWatchers},
	{name: "few", about: "8 clients put", run: puts(8, 256, 1)},
	{name: "few-16", about: "few, over 16 ranges", run: puts(8, 256, 16)},
}

func prefixReads(clients, prefixSize int) func(*trial) {
	const keys = 50_000
	return func(t *trial) {
		t.start(cluster.Options{})
		t.fill(keys, 256)
		t.recordThroughput(t.drive(clients, func(i int) operation {
			client := t.client(i)
			return func() error {
				reply, err := client.Get(t.ctx, randomKey(keys)[:prefixSize], clientv3.WithPrefix())
				if err == nil && (reply.Count == 0 || len(reply.Kvs) != int(reply.Count)) {
					return fmt.Errorf("a prefix has %d keys, and the count %d", len(reply.Kvs), reply.Count)
				}
				return err
			}
		}), 1)
	}
}

func largeTxns(t *trial) {
	const size = 128
	t.start(cluster.Options{})
	t.recordThroughput(t.drive(8, func(i int) operation {
		client, puts := t.client(i), make([]clientv3.Op, size)
		return func() error {
			first := rand.IntN(keyCount - size)
			for n := range puts {
				puts[n] = clientv3.OpPut(key(first+n), randomValue(100))
			}
			_, err := client.Txn(t.ctx).Then(puts...).Commit()
			return err
		}
	}), 1)
}

func lockTurns(t *trial) {
	t.start(cluster.Options{})
	t.recordThroughput(t.drive(16, func(i int) operation {
		session, err := concurrency.NewSession(t.client(i))
		t.must(err)
		lock := concurrency.NewMutex(session, "lock")
		return func() error {
			if err := lock.Lock(t.ctx); err != nil {
				return err
			}
			return lock.Unlock(t.ctx)
		}
	}), 1)
}

func keyWatchers(t *trial) {
	const writers, keysEach = 100, 100
	t.start(cluster.Options{})
	watches := make([]clientv3.WatchChan, writers*keysEach)
	heard := func(n int) error {
		if reply, open := <-watches[n]; !open || reply.Canceled {
			return errors.New("a watch ended")
		}
		return nil
	}
	t.timed(elapsed, func() {
		t.each(len(watches), 30, func(client *clientv3.Client, n int) error {
			watches[n] = client.Watch(t.ctx, key(n), clientv3.WithPrevKV(), clientv3.WithCreatedNotify())
			return heard(n)
		})
	})
	t.recordThroughput(t.drive(writers, func(i int) operation {
		client := t.client(i)
		return func() error {
			n := i*keysEach + rand.IntN(keysEach)
			if _, err := client.Put(t.ctx, key(n), randomValue(256)); err != nil {
				return err
			}
			return heard(n)
		}
	}), 1)
}
