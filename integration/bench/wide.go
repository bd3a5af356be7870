package main

import (
	"math/rand/v2"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// wideLoads look for slow corners: none may be worse than on etcd, but for the Txn across ranges, which takes more rounds.
func wideLoads() []load {
	wide := []load{
		{name: "put-1m", about: "8 clients put 1 MiB values", run: puts(8, mebibyte, 1)},
		{name: "long-keys", about: "256 clients put and get among 100,000 keys that share their first 1,000 bytes", run: longKeys},
		{name: "hot-key", about: "256 clients put and get one key", run: hotKey},
		{name: "connections", about: "1,000 clients put and get, each on a connection of its own", run: manyConnections},
		{name: "tls-auth", about: "256 clients put and get over TLS, as a user with a role", run: secured},
		{name: "delete", about: "one DeleteRange of 200,000 keys", run: largeDelete(1)},
		{name: "delete-16", about: "delete, over 16 ranges", run: largeDelete(16)},
		{name: "leases", about: "256 clients grant 100,000 leases, and put a key under each", run: manyLeases(100_000, 1)},
		{name: "leases-16", about: "the same with 20,000 leases, over 16 ranges", run: manyLeases(20_000, 16)},
		{name: "compact", about: "put, while 200,000 old versions are compacted away", run: compactUnderLoad},
		{name: "scrub", about: "put, while 200,000 keys are checked: by flotilla verify, or by HashKV on every etcd", run: scrubUnderLoad},
		{name: "get-10x", about: "get, among 1,000,000 keys", run: gets(1_000_000, 1)},
	}
	wide = slices.Concat(wide, historyLoads, shapeLoads)
	for i := range wide {
		wide[i].targets = targets{rate: noWorse, p99: noWorse, elapsed: noWorse}
	}
	wide = append(wide, load{name: "txn-16", about: "128 clients put two random keys in a Txn, over 16 ranges", run: crossRangeTxns})
	for i := range wide {
		wide[i].slow, wide[i].optional = true, true
	}
	return wide
}

// putAndGet has each client put a key and then get it.
func (t *trial) putAndGet(clients int, pick func() string) {
	t.recordThroughput(t.drive(clients, func(i int) operation {
		client := t.client(i)
		return func() error {
			k := pick()
			if _, err := client.Put(t.ctx, k, randomValue(256)); err != nil {
				return err
			}
			return t.getStored(client, k)
		}
	}), 2)
}

func anyKey() string { return randomKey(keyCount) }

func longKeys(t *trial) {
	prefix := strings.Repeat("/registry/", 100)
	t.start(cluster.Options{})
	t.putAndGet(256, func() string { return prefix + randomKey(100_000) })
}

func hotKey(t *trial) {
	t.start(cluster.Options{})
	t.putAndGet(256, func() string { return "hot" })
}

func manyConnections(t *trial) {
	const clients = 1000
	t.connections = clients/3 + 1
	t.start(cluster.Options{})
	t.each(clients, clients, t.putAmong(keyCount)) // connects them all
	t.putAndGet(clients, anyKey)
}

func secured(t *trial) {
	const name, password = "app", "secret"
	c := t.start(cluster.Options{TLS: true})
	admin, done := t.client(0), func(_ any, err error) { t.must(err) }
	for _, user := range []string{"root", name} {
		done(admin.UserAdd(t.ctx, user, password))
		done(admin.RoleAdd(t.ctx, user))
		done(admin.UserGrantRole(t.ctx, user, user))
	}
	done(admin.RoleGrantPermission(t.ctx, name, "0", "g", clientv3.PermissionType(clientv3.PermReadWrite)))
	done(admin.AuthEnable(t.ctx))
	c.WaitReady()
	t.connect(clientv3.Config{TLS: c.TLS(), Username: name, Password: password})
	t.putAndGet(256, anyKey)
}

func largeDelete(ranges int) func(*trial) {
	const keys = 200_000
	return func(t *trial) {
		t.startRanges(ranges)
		t.fill(keys, 256)
		t.wantKeys(keys)
		t.timed(elapsed, func() {
			reply, err := t.client(0).Delete(t.ctx, "", clientv3.WithPrefix())
			t.must(err)
			if reply.Deleted != keys {
				t.Fatalf("deleted %d keys, want %d", reply.Deleted, keys)
			}
			t.wantKeys(0) // Every node has applied it.
		})
	}
}

func manyLeases(leases, ranges int) func(*trial) {
	return func(t *trial) {
		t.startRanges(ranges)
		t.timed(elapsed, func() {
			t.each(leases, 256, func(client *clientv3.Client, i int) error {
				lease, err := client.Grant(t.ctx, 600)
				if err == nil {
					_, err = client.Put(t.ctx, key(i), value(i, 256), clientv3.WithLease(lease.ID))
				}
				return err
			})
		})
	}
}

func compactUnderLoad(t *trial) {
	const keys = 100_000
	t.start(cluster.Options{})
	for range 3 {
		t.fill(keys, 256)
	}
	revision := t.wantKeys(keys)
	t.putDuring(func() {
		_, err := t.client(0).Compact(t.ctx, revision, clientv3.WithCompactPhysical())
		t.must(err)
	})
}

func scrubUnderLoad(t *trial) {
	c := t.start(cluster.Options{})
	t.fill(200_000, 256)
	t.putDuring(func() {
		if t.system == cluster.Flotilla {
			_, err := c.Run("verify")
			t.must(err)
			return
		}
		t.each(len(t.endpoints), len(t.endpoints), func(client *clientv3.Client, i int) error {
			_, err := client.HashKV(t.ctx, t.endpoints[i], 0)
			return err
		})
	})
}

// putDuring measures puts for as long as a chore takes.
func (t *trial) putDuring(chore func()) {
	t.recordThroughput(t.driveWhile(256, t.randomPuts(256), func() { t.timed(choreTime, chore) }), 1)
}

func crossRangeTxns(t *trial) {
	t.startRanges(16)
	t.recordThroughput(t.drive(128, func(i int) operation {
		client := t.client(i)
		return func() error {
			n := rand.IntN(keyCount - 1)
			_, err := client.Txn(t.ctx).Then(clientv3.OpPut(key(n), randomValue(256)), clientv3.OpPut(key(n+1), randomValue(256))).Commit()
			return err
		}
	}), 1)
}
