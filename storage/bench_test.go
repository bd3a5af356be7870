package storage_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

func onRealDisk(dir string, _ storage.Options) (*storage.Engine, error) {
	return storage.Open(dir, storage.Options{})
}

func benchKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = kv(fmt.Sprintf("/bench/%016x", rand.Uint64()))
	}
	return keys
}

// putAll applies n puts of 256 bytes in batches of 64, and flushes them.
func putAll(b *testing.B, r *storage.Replica, keys []string, n int) {
	value := make([]byte, 256)
	for i := 0; i < n; {
		batch := r.Begin()
		for end := min(n, i+64); i < end; i++ {
			batch.AppendVersion(keys[i%len(keys)], value, func(mst.Version, bool) (mst.Version, bool) { return mst.Version{Rev: int64(i + 1)}, true })
		}
		_, err := batch.Commit(ctx)
		must.Succeed(b, err)
	}
	must.Succeed(b, r.Flush(ctx))
}

// BenchmarkPut uses few keys, so that it measures storage and not the index.
func BenchmarkPut(b *testing.B) {
	_, r := bootstrapped(b, onRealDisk)
	b.ReportAllocs()
	b.ResetTimer()
	putAll(b, r, benchKeys(16), b.N)
}

func BenchmarkValue(b *testing.B) {
	_, r := bootstrapped(b, onRealDisk)
	keys := benchKeys(100_000)
	putAll(b, r, keys, len(keys))
	view, versions := r.View(), make([]mst.Version, len(keys))
	rand.Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
	for i, key := range keys {
		versions[i] = item(view.Tree(), key).Latest()
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i = (i + 1) % len(keys) {
		if _, err := view.Value(ctx, keys[i], versions[i]); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkOpen(b *testing.B) {
	n, r := bootstrapped(b, onRealDisk)
	putAll(b, r, benchKeys(500_000), 500_000)
	b.ReportAllocs()
	for b.Loop() {
		must.Succeed(b, n.Close())
		n.restart()
	}
}
