package main

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

// Keys and values are windows on one random text, so making one costs nothing, and values do not compress.
const (
	keyCount = 1 << 22
	keySize  = 32
)

var (
	keyText   = hex.EncodeToString(randomBytes((keyCount + keySize) / 2))
	valueText = string(randomBytes(4 << 20))
)

func randomBytes(size int) []byte {
	b := make([]byte, size)
	rand.Read(b)
	return b
}

func key(i int) string           { return keyText[i : i+keySize] }
func randomKey(among int) string { return key(mathrand.IntN(among)) }
func value(i, size int) string   { return valueText[i*size%(len(valueText)-size):][:size] }
func randomValue(size int) string {
	return value(mathrand.IntN(keyCount), size)
}

// boundaries divides the keys evenly.
func boundaries(ranges int) (keys []string) {
	for i := 1; i < ranges; i++ {
		keys = append(keys, fmt.Sprintf("%04x", i<<16/ranges))
	}
	return keys
}

// operation is one client's request. It is called again as soon as it returns.
type operation func() error

// sample is what happened between the end of the warm-up and the end of a load.
type sample struct {
	latencies []time.Duration // sorted
	took      time.Duration
	cpu       []time.Duration // by server
}

// drive runs a closed loop of clients for the set duration.
func (t *trial) drive(clients int, prepare func(client int) operation) sample {
	return t.driveWhile(clients, prepare, func() { time.Sleep(t.duration) })
}

// driveWhile counts the operations that end while measured runs, and times those that were under way at its end too.
func (t *trial) driveWhile(clients int, prepare func(client int) operation, measured func()) sample {
	var measuring, over atomic.Bool
	defer over.Store(true)
	var group errgroup.Group
	latencies := make([][]time.Duration, clients)
	for client := range clients {
		op := prepare(client)
		group.Go(func() error {
			own := make([]time.Duration, 0, 1<<18/clients)
			for last := time.Now(); !over.Load(); {
				if err := op(); err != nil {
					return err
				}
				now := time.Now()
				if measuring.Load() {
					own = append(own, now.Sub(last))
				}
				last = now
			}
			latencies[client] = own
			return nil
		})
	}
	time.Sleep(t.duration / 3)
	start, cpu := time.Now(), t.serverCPU()
	measuring.Store(true)
	measured()
	over.Store(true)
	t.must(group.Wait())
	s := sample{took: time.Since(start), cpu: t.serverCPUSince(cpu), latencies: slices.Concat(latencies...)}
	slices.Sort(s.latencies)
	return s
}

// percentile is in milliseconds.
func (s sample) percentile(percent int) float64 {
	return s.latencies[(len(s.latencies)-1)*percent/100].Seconds() * 1e3
}

// recordThroughput counts each operation as the given number of units.
func (t *trial) recordThroughput(s sample, units int) {
	var cpu time.Duration
	for _, used := range s.cpu {
		cpu += used
	}
	count := float64(len(s.latencies) * units)
	t.record(rate, count/s.took.Seconds())
	t.record(p99, s.percentile(99))
	t.record(cpuPerOp, cpu.Seconds()*1e6/count)
}

func (t *trial) recordLatency(s sample) {
	t.record(median, s.percentile(50))
	t.record(p99, s.percentile(99))
}

// each calls do for every number below count, from several clients.
func (t *trial) each(count, clients int, do func(client *clientv3.Client, i int) error) {
	var group errgroup.Group
	for client := range clients {
		group.Go(func() error {
			for i := client; i < count; i += clients {
				if err := do(t.client(client), i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	t.must(group.Wait())
}

// fill stores the first keys, each with its value.
func (t *trial) fill(keys, valueSize int) {
	t.fillWith(keys, func(i int) clientv3.Op { return clientv3.OpPut(key(i), value(i, valueSize)) })
}

func (t *trial) fillWith(keys int, put func(i int) clientv3.Op) {
	const batch = 128
	t.each((keys+batch-1)/batch, 12, func(client *clientv3.Client, n int) error {
		var puts []clientv3.Op
		for i := n * batch; i < min(keys, (n+1)*batch); i++ {
			puts = append(puts, put(i))
		}
		_, err := client.Txn(t.ctx).Then(puts...).Commit()
		return err
	})
}

// wantKeys reads through every client, so that a figure never comes from a store that lost its data.
func (t *trial) wantKeys(atLeast int) (revision int64) {
	for _, client := range t.clients {
		reply, err := client.Get(t.ctx, "", clientv3.WithPrefix(), clientv3.WithCountOnly())
		t.must(err)
		if reply.Count < int64(atLeast) {
			t.Fatalf("%v holds %d keys, want %d", client.Endpoints(), reply.Count, atLeast)
		}
		revision = reply.Header.Revision
	}
	return revision
}

// readAll pages through a store of exactly so many keys, and fails unless each, with its place in key order, is valid.
func (t *trial) readAll(client *clientv3.Client, keys int, valid func(i int, kv *mvccpb.KeyValue) bool) {
	read := 0
	for from, more := "\x00", true; more; {
		page, err := client.Get(t.ctx, from, clientv3.WithFromKey(), clientv3.WithLimit(8192))
		t.must(err)
		for _, kv := range page.Kvs {
			if !valid(read, kv) {
				t.Fatalf("key %d, %q, or its value is not what was stored", read, kv.Key)
			}
			read++
		}
		if more = page.More; more {
			from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
		}
	}
	if read != keys {
		t.Fatalf("read %d keys, want %d", read, keys)
	}
}
