package mst

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"testing"
)

const benchKeys = 500_000

func kubernetesKey(i int) string {
	h := uint64(i) * 0x9e3779b97f4a7c15
	return fmt.Sprintf("kv\x00/registry/pods/namespace-%03d/deployment-%03d-%x", h>>56, h>>48&15, h>>16&0xffffffff)
}

func forKeyShapes(b *testing.B, run func(b *testing.B, keys []string)) {
	for name, key := range map[string]func(int) string{"random": randomKey, "kubernetes": kubernetesKey} {
		keys := make([]string, benchKeys)
		for i := range keys {
			keys[i] = key(i)
		}
		b.Run(name, func(b *testing.B) { run(b, keys) })
	}
}

func treeOf(keys []string) Tree { return filled(len(keys), func(i int) string { return keys[i] }) }

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func BenchmarkBuild(b *testing.B) {
	forKeyShapes(b, func(b *testing.B, keys []string) {
		before := liveHeap()
		var tree Tree
		for b.Loop() {
			tree = treeOf(keys)
		}
		b.ReportMetric((liveHeap()-before)/float64(tree.Totals().Keys), "heap-B/key")
		runtime.KeepAlive(tree)
		runtime.KeepAlive(keys)
	})
}

func BenchmarkGet(b *testing.B) {
	forKeyShapes(b, func(b *testing.B, keys []string) {
		tree := treeOf(keys)
		for i := 0; b.Loop(); i++ {
			_, _ = tree.Get(keys[i%len(keys)])
		}
	})
}

func BenchmarkAppend(b *testing.B) {
	forKeyShapes(b, func(b *testing.B, keys []string) {
		tree := treeOf(keys[:len(keys)/2])
		for _, batch := range []int{1, 100} {
			b.Run(fmt.Sprint("batch", batch), func(b *testing.B) {
				b.ReportAllocs()
				e := tree.Edit()
				for i := 0; b.Loop(); i++ {
					if e.Append(keys[rand.IntN(len(keys))], Version{Rev: int64(benchKeys + i)}); i%batch == 0 {
						e.tree()
					}
				}
			})
		}
	})
}

func BenchmarkRoot(b *testing.B) {
	forKeyShapes(b, func(b *testing.B, keys []string) {
		for b.Loop() {
			b.StopTimer()
			e := roomy.New(1).Edit()
			for _, key := range keys {
				e.Insert(key, Version{Rev: 1})
			}
			runtime.GC()
			b.StartTimer()
			e.tree().Root()
		}
		b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(keys)), "ns/key")
	})
}

// BenchmarkCheckpoint stores, and then reads with no cache, 100,000 random changes.
func BenchmarkCheckpoint(b *testing.B) {
	const changes = 100_000
	d := newDisk(0)
	tree := d.reopen(fill(d.New(1), benchKeys, randomKey))
	b.Run("write", func(b *testing.B) {
		for b.Loop() {
			b.StopTimer()
			tree = touched(tree, changes, randomKey)
			b.StartTimer()
			d.store(tree)
		}
		b.ReportMetric(float64(b.Elapsed())/float64(b.N*changes), "ns/change")
	})
	b.Run("read", func(b *testing.B) {
		for i := 0; b.Loop(); i++ {
			_, _ = tree.Get(randomKey(i % benchKeys))
		}
	})
}

func BenchmarkChanges(b *testing.B) {
	tree, skip := filled(1_000_000, randomKey), func(Change) error { return nil }
	b.Run("last50", func(b *testing.B) {
		for b.Loop() {
			_ = new(Backlog).Changes(tree.View, "kv\x00", "kv\x01", 1_000_000-50, skip)
		}
	})
	b.Run("replay", func(b *testing.B) {
		for b.Loop() {
			_ = tree.Replay(Replay{Through: math.MaxInt64}, skip)
		}
	})
}
