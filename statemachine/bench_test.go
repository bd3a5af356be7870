package statemachine_test

import (
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// scatter makes n puts that go round the keys, in no order of theirs.
func scatter(r *machinetest.Range, n, keys, valueSize int) {
	value := make([]byte, valueSize)
	for i := 0; i < n; {
		entry := &wire.Entry{}
		for ; i < n && len(entry.Commands) < 4096; i++ {
			entry.Commands = append(entry.Commands, putCommand(&pb.PutRequest{Key: fmt.Appendf(nil, "key/%08x", uint32(i%keys)*2654435761), Value: value}))
		}
		r.Apply(1, entry, false)
	}
}

// BenchmarkPaging reads pages of 500 keys at a past revision.
func BenchmarkPaging(b *testing.B) {
	const keys = 200_000
	r := machinetest.New(b)
	scatter(r, keys, keys, 256)
	page := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Limit: 500, Revision: r.State().Revision()}
	scatter(r, keys/100, keys, 256)
	must.Succeed(b, r.Store().Flush(b.Context()))
	b.ReportAllocs()
	var times []time.Duration
	for b.Loop() {
		began := time.Now()
		resp := must.Get(statemachine.Range(b.Context(), latest(r.State()), page))
		times = append(times, time.Since(began))
		if page.Key = []byte{0}; resp.More {
			page.Key = statemachine.SpanOf(resp.Kvs[len(resp.Kvs)-1].Key, nil).End
		}
	}
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2].Microseconds()), "µs/median-page")
}

// BenchmarkSweep reports how long the steps of a sweep keep writes waiting, from an empty cache.
func BenchmarkSweep(b *testing.B) {
	for name, shape := range map[string]struct{ versions, keys int }{
		"one key": {200_000, 1}, "every key": {200_000, 100_000}, "few keys": {220_000, 200_000},
	} {
		b.Run(name, func(b *testing.B) {
			var steps []time.Duration
			for range b.N {
				r := machinetest.New(b)
				scatter(r, shape.versions, shape.keys, 100)
				point := r.State().Revision()
				r.Do(compact(point))
				for r.Restart(0); r.State().Swept() < point; {
					began := time.Now()
					r.Do(sweep(point))
					steps = append(steps, time.Since(began))
				}
			}
			slices.Sort(steps)
			b.ReportMetric(steps[len(steps)/2].Seconds()*1000, "ms/median-step")
			b.ReportMetric(steps[len(steps)-1].Seconds()*1000, "ms/longest-step")
		})
	}
}

// BenchmarkDeleteAll reports what one entry that deletes many keys costs for each.
func BenchmarkDeleteAll(b *testing.B) {
	const keys = 200_000
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	for range b.N {
		r := machinetest.New(b)
		scatter(r, keys, keys, 10)
		r.Restart(1 << 20)
		before, batch, began := heap(), r.State().View().Replica().Begin(), time.Now()
		must.Get(r.State().Begin(batch, nil).Apply(b.Context(), 1, &wire.Entry{Commands: []*wire.Command{deleteAll()}}, true))
		b.ReportMetric(float64(time.Since(began))/keys, "ns/key")
		b.ReportMetric((heap()-before)/keys, "B/key")
		runtime.KeepAlive(batch)
	}
}

// BenchmarkReplay reads a backup's history, with about as many windows as 50 million keys have with a cache of 256 MiB.
func BenchmarkReplay(b *testing.B) {
	const keys = 700_000
	r := machinetest.New(b)
	scatter(r, keys, keys, 10)
	r.Restart(4 << 20)
	history, _ := r.State().History(-1, r.State().Revision())
	for b.Loop() {
		must.Succeed(b, history.Replay(b.Context(), 1, func(*wire.Change) error { return nil }))
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*keys), "ns/key")
}
