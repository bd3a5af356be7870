package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

func (t *trial) randomPuts(valueSize int) func(int) operation {
	return func(i int) operation {
		client := t.client(i)
		return func() error {
			_, err := client.Put(t.ctx, randomKey(keyCount), randomValue(valueSize))
			return err
		}
	}
}

func puts(clients, valueSize, ranges int) func(*trial) {
	return func(t *trial) {
		t.startRanges(ranges)
		t.recordThroughput(t.drive(clients, t.randomPuts(valueSize)), 1)
	}
}

func onePut(t *trial) {
	t.start(cluster.Options{})
	turn := 0
	t.recordLatency(t.drive(1, func(int) operation {
		return func() error {
			turn++
			_, err := t.client(turn).Put(t.ctx, randomKey(keyCount), randomValue(256))
			return err
		}
	}))
}

func gets(keys, ranges int) func(*trial) {
	return func(t *trial) {
		t.startRanges(ranges)
		t.fill(keys, 256)
		t.recordThroughput(t.drive(256, func(i int) operation {
			client := t.client(i)
			return func() error { return t.getStored(client, randomKey(keys)) }
		}), 1)
	}
}

func (t *trial) getStored(client *clientv3.Client, key string) error {
	reply, err := client.Get(t.ctx, key)
	if err == nil && len(reply.Kvs) != 1 {
		return errors.New("a stored key is missing")
	}
	return err
}

// compareAndSwap updates as Kubernetes does. Each client owns its keys, so every swap must succeed.
func compareAndSwap(t *trial) {
	const keysEach = 64
	t.start(cluster.Options{})
	t.recordThroughput(t.drive(128, func(i int) operation {
		client := t.client(i)
		var revisions [keysEach]int64
		return func() error {
			n := rand.IntN(keysEach)
			k := key(i*keysEach + n)
			reply, err := client.Txn(t.ctx).
				If(clientv3.Compare(clientv3.ModRevision(k), "=", revisions[n])).
				Then(clientv3.OpPut(k, randomValue(1024))).
				Else(clientv3.OpGet(k)).
				Commit()
			if err != nil {
				return err
			}
			if !reply.Succeeded {
				return errors.New("an uncontended swap failed")
			}
			revisions[n] = reply.Header.Revision
			return nil
		}
	}), 1)
}

func pagedList(t *trial) {
	const keys, pageSize = 200_000, 500
	t.start(cluster.Options{})
	t.fill(keys, 256)
	past := t.wantKeys(keys)
	t.fill(keys/100, 256)

	var pages sample
	start, listed := time.Now(), 0
	for from, more := "\x00", true; more; {
		asked := time.Now()
		page, err := t.client(len(pages.latencies)).Get(t.ctx, from, clientv3.WithFromKey(), clientv3.WithLimit(pageSize), clientv3.WithRev(past))
		t.must(err)
		pages.latencies = append(pages.latencies, time.Since(asked))
		if page.Count != int64(keys-listed) || len(page.Kvs) != pageSize || page.More != (page.Count > pageSize) {
			t.Fatalf("after %d keys, a page has %d keys, count %d and more %v", listed, len(page.Kvs), page.Count, page.More)
		}
		listed += pageSize
		from, more = string(page.Kvs[pageSize-1].Key)+"\x00", page.More
	}
	t.record(elapsed, time.Since(start).Seconds())
	slices.Sort(pages.latencies)
	t.record(p99, pages.percentile(99))
}

func watches(writers, watchers int) func(*trial) {
	return func(t *trial) { t.recordThroughput(t.driveWatched(writers, watchers), watchers) }
}

func watchLatency(t *trial) { t.recordLatency(t.driveWatched(1, 1)) }

// driveWatched times each put until the last watcher has its event. A writer's key is its number.
func (t *trial) driveWatched(writers, watchers int) sample {
	t.start(cluster.Options{})
	seen, heardByAll := make([]atomic.Int64, writers), make([]chan struct{}, writers)
	for i := range heardByAll {
		heardByAll[i] = make(chan struct{}, 1)
	}
	ended := make(chan struct{}, watchers)
	for i := range watchers {
		replies := t.client(i+1).Watch(t.ctx, "", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		<-replies
		go func() {
			for reply := range replies {
				for _, event := range reply.Events {
					if writer := event.Kv.Key[0]; seen[writer].Add(1)%int64(watchers) == 0 {
						heardByAll[writer] <- struct{}{}
					}
				}
			}
			ended <- struct{}{}
		}()
	}
	return t.drive(writers, func(i int) operation {
		client, k := t.client(i), string([]byte{byte(i)})
		return func() error {
			if _, err := client.Put(t.ctx, k, randomValue(256)); err != nil {
				return err
			}
			select {
			case <-heardByAll[i]:
				return nil
			case <-ended:
				return errors.New("a watch ended")
			}
		}
	})
}

func renewals(t *trial) {
	leases := make([]*pb.LeaseKeepAliveRequest, 5000)
	t.start(cluster.Options{})
	t.each(len(leases), 256, func(client *clientv3.Client, i int) error {
		lease, err := client.Grant(t.ctx, 600)
		if err == nil {
			leases[i] = &pb.LeaseKeepAliveRequest{ID: int64(lease.ID)}
		}
		return err
	})
	t.recordThroughput(t.drive(256, func(i int) operation {
		stream, err := pb.NewLeaseClient(t.client(i).ActiveConnection()).LeaseKeepAlive(t.ctx)
		t.must(err)
		return func() error {
			if err := stream.Send(leases[rand.IntN(len(leases))]); err != nil {
				return err
			}
			reply, err := stream.Recv()
			if err == nil && reply.TTL <= 0 {
				return errors.New("a lease is gone")
			}
			return err
		}
	}), 1)
}

func gateway(t *trial) {
	const clients, keys = 64, 10_000
	t.start(cluster.Options{})
	t.fill(keys, 256)
	paths := [2]string{"/v3/kv/put", "/v3/kv/range"}
	bodies := make([][2][]byte, keys)
	for i := range bodies {
		write, writeErr := json.Marshal(&pb.PutRequest{Key: []byte(key(i)), Value: []byte(value(i, 256))})
		read, readErr := json.Marshal(&pb.RangeRequest{Key: []byte(key(i))})
		t.must(errors.Join(writeErr, readErr))
		bodies[i] = [2][]byte{write, read}
	}
	web := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients, DisableCompression: true}}
	t.Cleanup(web.CloseIdleConnections)
	t.recordThroughput(t.drive(clients, func(i int) operation {
		server := "http://" + t.endpoints[i%len(t.endpoints)]
		urls := [2]string{server + paths[0], server + paths[1]}
		return func() error {
			kind := rand.IntN(2)
			reply, err := web.Post(urls[kind], "application/json", bytes.NewReader(bodies[rand.IntN(keys)][kind]))
			if err != nil {
				return err
			}
			if _, err = io.Copy(io.Discard, reply.Body); reply.StatusCode != http.StatusOK {
				err = fmt.Errorf("%s: %s", urls[kind], reply.Status)
			}
			return errors.Join(err, reply.Body.Close())
		}
	}), 1)
}
