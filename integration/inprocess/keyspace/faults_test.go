package keyspace_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// bank moves money between accounts, and checks the total in every read and after every revision.
type bank struct {
	cluster
	// tolerant allows the errors that a crash causes.
	tolerant  bool
	transfers atomic.Int64
	stop      context.CancelFunc
	workers   sync.WaitGroup
}

const (
	accounts = 12
	balance  = 100
)

func account(i int) string { return fmt.Sprintf("account/%02d", i) }

func openBank(c cluster, tolerant bool) *bank {
	b := &bank{cluster: c, tolerant: tolerant}
	var opened int64
	for i := range accounts {
		opened = c.put(c.Nodes[0], account(i), strconv.Itoa(balance))
	}
	ctx, stop := context.WithCancel(c.t.Context())
	b.stop = stop
	for i, n := range c.Nodes {
		client := c.Client(n)
		b.workers.Go(func() { b.work(ctx, client, rand.New(rand.NewPCG(uint64(i), 0))) })
		b.workers.Go(func() { b.audit(ctx, client, opened) })
	}
	return b
}

func (b *bank) work(ctx context.Context, client *clientv3.Client, random *rand.Rand) {
	for ctx.Err() == nil {
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		if err := b.transfer(ctx, client, random); err != nil && ctx.Err() == nil && !b.tolerant {
			b.t.Errorf("transfer: %v", err)
		}
	}
}

func (b *bank) transfer(ctx context.Context, client *clientv3.Client, random *rand.Rand) error {
	all, err := client.Get(ctx, "account/", clientv3.WithPrefix())
	if err != nil {
		return err
	}
	total, amounts := 0, make([]int, len(all.Kvs))
	for i, kv := range all.Kvs {
		amounts[i], _ = strconv.Atoi(string(kv.Value))
		total += amounts[i]
	}
	if total != accounts*balance || len(amounts) != accounts {
		b.t.Errorf("revision %d holds %s", all.Header.Revision, listing(all))
		return nil
	}
	pair, amount := random.Perm(accounts), random.IntN(10)
	unchanged := func(i int) clientv3.Cmp {
		return clientv3.Compare(clientv3.ModRevision(account(i)), "=", all.Kvs[i].ModRevision)
	}
	resp, err := client.Txn(ctx).If(unchanged(pair[0]), unchanged(pair[1])).Then(
		clientv3.OpPut(account(pair[0]), strconv.Itoa(amounts[pair[0]]-amount)),
		clientv3.OpPut(account(pair[1]), strconv.Itoa(amounts[pair[1]]+amount)),
	).Commit()
	if err == nil && resp.Succeeded {
		b.transfers.Add(1)
	}
	return err
}

func (b *bank) audit(ctx context.Context, client *clientv3.Client, last int64) {
	amounts := map[string]int{}
	for next := watchAll(ctx, client, last); ctx.Err() == nil; {
		events, err := next()
		if err != nil {
			if ctx.Err() == nil && !b.tolerant {
				b.t.Errorf("watch: %v", err)
			}
			time.Sleep(100 * time.Millisecond)
			next = watchAll(ctx, client, last)
		}
		if len(events)%2 != 0 {
			b.t.Errorf("a watcher got part of a transfer: %v", events)
			return
		}
		for pair := range slices.Chunk(events, 2) {
			change := 0
			for _, event := range pair {
				amount, _ := strconv.Atoi(string(event.Kv.Value))
				change += amount - balance - amounts[string(event.Kv.Key)]
				amounts[string(event.Kv.Key)] = amount - balance
			}
			if revision := pair[0].Kv.ModRevision; change != 0 || revision <= last || pair[1].Kv.ModRevision != revision {
				b.t.Errorf("after revision %d a watcher got %v, which changes the total by %d", last, pair, change)
				return
			}
			last = pair[0].Kv.ModRevision
		}
	}
}

// progress waits until some more transfers have gone through.
func (b *bank) progress() {
	b.t.Helper()
	target := b.transfers.Load() + 8
	must.Eventually(b.t, func() error {
		if b.transfers.Load() < target {
			return errors.New("transfers have stopped")
		}
		return nil
	})
}

func (b *bank) close() {
	b.stop()
	b.workers.Wait()
}

// R5, R6: splits, merges, transfers of leadership and a new node cause no
// error, and a watch across ranges gets each event once, in order.
func TestReshapingCausesNoError(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		b := openBank(c, false)
		defer b.close()
		for round := range 3 {
			for _, i := range []int{6, 2, 9} {
				b.progress()
				c.Split(account(i))
			}
			for i, key := range []string{"", account(2), account(6), account(9)} {
				b.progress()
				c.TransferLeader(c.rangeOf(key).ID(), c.Nodes[(round+i)%3])
			}
			for _, i := range []int{6, 9, 2} {
				b.progress()
				must.Succeed(t, on(c.Nodes[round]).Merge(t.Context(), []byte(account(i))))
			}
		}
		c.Split(account(2), account(4), account(6), account(8))
		added := c.AddNode()
		must.Eventually(t, func() error {
			if len(added.Parts().RaftStore.Replicas()) == 0 {
				return errors.New("nothing has moved to the new node")
			}
			return nil
		})
		for range 5 {
			b.progress()
		}
	})
}

// A power cut during a split or a merge leaves it done or not done, with one owner for each key and no lock.
func TestCrashesWhileReshaping(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		b := openBank(c, true)
		defer b.close()
		random := rand.New(rand.NewPCG(1, 0))
		for round := range 9 {
			driver, key := on(c.Nodes[round%3]), []byte(account(1+random.IntN(3)*4))
			victims := c.Nodes[random.IntN(3):][:1]
			if round%3 == 2 {
				victims = c.Nodes
			}
			var reshaping sync.WaitGroup
			reshaping.Go(func() {
				if driver.Merge(t.Context(), key) != nil {
					_ = driver.Split(t.Context(), key, true) // The crash may cut it short.
				}
			})
			// Simulated time stands still while a node works, so count its steps instead.
			for range random.IntN(6) {
				select {
				case <-c.Nodes[0].Replica(wire.FirstRange).Changed():
				case <-time.After(100 * time.Millisecond):
				}
			}
			for _, n := range victims {
				n.Crash()
			}
			reshaping.Wait()
			for _, n := range victims {
				n.Start()
			}
			c.WaitReady()
			b.progress()
		}
		b.close()
		must.Eventually(t, c.settled)
	})
}

// settled returns nil if every node's replicas are unlocked, and own each key once.
func (c cluster) settled() error {
	for _, n := range c.Nodes {
		var ranges []*wire.Descriptor
		for _, r := range n.Parts().RaftStore.Replicas() {
			state, err := r.State()
			if err != nil || state.Locked() {
				return fmt.Errorf("range %d on %s is locked or unavailable: %v", r.RangeID(), n.Config.Name, err)
			}
			ranges = append(ranges, state.Desc())
		}
		slices.SortFunc(ranges, func(a, b *wire.Descriptor) int { return slices.Compare(a.Start, b.Start) })
		for i, d := range ranges {
			if !slices.Equal(d.End, ranges[(i+1)%len(ranges)].Start) {
				return fmt.Errorf("%s holds %v", n.Config.Name, ranges)
			}
		}
	}
	return nil
}

// R1: a node that slept through a split, or through the end of a merge, does not serve the old value.
func TestStalledLeaderServesNothingOld(t *testing.T) {
	for _, change := range []string{"split", "merge"} {
		t.Run(change, func(t *testing.T) {
			withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
				c.Split("m")
				c.put(c.Nodes[0], "z", "old")
				stalled, other := c.Nodes[2], c.Nodes[0]
				right := c.rangeOf("z").ID()
				c.TransferLeader(wire.FirstRange, other)
				c.TransferLeader(right, stalled)
				// Range 1's news, the merge included, reaches the stalled node only through its applier.
				resume, paused := make(chan struct{}), make(chan struct{})
				if change == "split" {
					stalled.Isolate()
					c.Split("t")
				} else {
					first := stalled.Replica(wire.FirstRange)
					// A merge is refused while a replica is behind.
					must.Await(t, "the node to catch up", func() bool {
						return first.Status().AppliedIndex == other.Replica(wire.FirstRange).Status().LastIndex
					})
					go pauseApplying(t, first, paused, resume)
					<-paused
					must.Succeed(t, on(other).Merge(t.Context(), []byte("m")))
				}
				c.put(other, "z", "new")
				read := make(chan string, 1)
				go func() {
					resp, err := on(stalled).Range(t.Context(), &pb.RangeRequest{Key: []byte("z")})
					read <- fmt.Sprint(resp.GetKvs(), err)
				}()
				time.Sleep(time.Second)
				stalled.Reconnect()
				close(resume)
				if got := <-read; !strings.Contains(got, "new") {
					t.Errorf("the stalled node read %s", got)
				}
				must.Eventually(t, c.settled)
			})
		})
	}
}

// L6: a replica that skips a split by a snapshot keeps no key that it does not own.
func TestSnapshotSkipsASplit(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		c.put(c.Nodes[0], "z", "deleted later")
		absent := c.Nodes[2]
		absent.Stop()
		c.Split("m")
		must.Get(on(c.Nodes[0]).DeleteRange(t.Context(), &pb.DeleteRangeRequest{Key: []byte("z")}))
		missed := must.Get(c.Leader(wire.FirstRange).Replica(wire.FirstRange).State()).View().State().AppliedIndex
		value := strings.Repeat("v", 1<<20)
		must.Eventually(t, func() error {
			revision := c.put(c.Nodes[0], "a", value)
			must.Get(on(c.Nodes[0]).Compact(t.Context(), &pb.CompactionRequest{Revision: revision, Physical: true}))
			for _, n := range c.Running() {
				if n.Replica(wire.FirstRange).Storage().FirstIndex() <= missed {
					return errors.New("the log still holds the split")
				}
			}
			return nil
		})
		c.put(c.Nodes[0], "a", "")
		absent.Start()
		absent.WaitReady()
		must.Eventually(t, c.settled)
		for _, r := range absent.Parts().RaftStore.Replicas() {
			state := must.Get(r.State())
			for _, kv := range must.Get(state.At(state.Revision()).Part(t.Context(), &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})).Kvs {
				if !state.Desc().Contains(kv.Key) {
					t.Errorf("range %d keeps %s", r.RangeID(), kv.Key)
				}
			}
		}
		c.wantListing(c.Client(absent), "a=")
	})
}

// pauseApplying keeps a replica from applying, as a repair that finds no source would.
func pauseApplying(t *testing.T, r *raftstore.Replica, paused chan<- struct{}, resume <-chan struct{}) {
	_ = r.Replace(t.Context(), func(context.Context) (*storage.Stage, error) {
		close(paused)
		select {
		case <-resume:
		case <-t.Context().Done():
		}
		return nil, errors.New("nothing to install")
	})
}
