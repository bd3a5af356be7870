package main

import (
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// pauseLoads time the slowest write beside the store's own work.
var pauseLoads = []load{
	pauseLoad("checkpoint", "the slowest of 500,000 puts among 2,000,000 keys, which span several index checkpoints", checkpointPause),
	pauseLoad("compact-one", "the slowest put while 2,000,000 versions of one key are compacted", compactionPause(overwriteOneKey)),
	pauseLoad("compact-many", "the same with one old version of each of 2,000,000 keys", compactionPause(overwriteManyKeys)),
}

func pauseLoad(name, about string, run func(*trial)) load {
	return load{name: name, about: about, run: run, slow: true, flotillaOnly: true, targets: targets{pause: {Below: 100}}}
}

// checkpointPause relies on a checkpoint after 200,000 writes at the latest.
func checkpointPause(t *trial) {
	t.start(cluster.Options{})
	d := dataset{t.scaled(2_000_000), 100}
	t.load(d)
	revision := func() int64 {
		reply, err := t.client(0).Get(t.ctx, d.key(0))
		t.must(err)
		return reply.Header.Revision
	}
	t.record(pause, t.driveWhile(64, t.overwrites(d), func() {
		for last := revision() + int64(t.scaled(500_000)); revision() < last; {
			time.Sleep(100 * time.Millisecond)
		}
	}).percentile(100))
}

func compactionPause(makeHistory func(t *trial, versions int)) func(*trial) {
	return func(t *trial) {
		t.start(cluster.Options{})
		makeHistory(t, t.scaled(2_000_000))
		revision := t.wantKeys(1)
		t.record(pause, t.driveWhile(8, t.randomPuts(256), func() {
			t.timed(choreTime, func() {
				_, err := t.client(0).Compact(t.ctx, revision, clientv3.WithCompactPhysical())
				t.must(err)
			})
			// The records leave the file a few seconds after they have left the index.
			time.Sleep(4 * t.duration)
		}).percentile(100))
	}
}

func overwriteOneKey(t *trial, versions int) {
	t.each(versions+1, 256, func(client *clientv3.Client, i int) error {
		_, err := client.Put(t.ctx, "hot", value(i, 100))
		return err
	})
}

func overwriteManyKeys(t *trial, versions int) {
	for range 2 {
		t.load(dataset{versions, 100})
	}
}
