package inprocess

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const leasedPrefix = "leased/"

// wholeAndSplit runs test on one range, and on three that divide the leased keys.
func wholeAndSplit(t *testing.T, test func(*testing.T, *testcluster.Cluster)) {
	testcluster.WholeAndSplit(t, []string{leasedPrefix + "3", leasedPrefix + "6"}, test)
}

func countLeased(t *testing.T, client *clientv3.Client) int64 {
	t.Helper()
	resp, err := client.Get(t.Context(), leasedPrefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	must.Succeed(t, err)
	return resp.Count
}

// watchKey does without clientv3's watcher, which stops simulated time.
func watchKey(t *testing.T, client *clientv3.Client, key string) (_ pb.Watch_WatchClient, created *pb.WatchResponse) {
	t.Helper()
	stream, err := pb.NewWatchClient(client.ActiveConnection()).Watch(t.Context())
	must.Succeed(t, err)
	must.Succeed(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}}))
	created, err = stream.Recv()
	must.Succeed(t, err)
	return stream, created
}

// attachKeys puts keys 0 to n-1, each with the lease that leaseOf gives it.
func attachKeys(t *testing.T, client *clientv3.Client, n int, leaseOf func(i int) clientv3.LeaseID) {
	t.Helper()
	var puts []clientv3.Op
	for i := range n {
		puts = append(puts, clientv3.OpPut(fmt.Sprint(leasedPrefix, i), "", clientv3.WithLease(leaseOf(i))))
		if len(puts) == 128 || i == n-1 {
			_, err := client.Txn(t.Context()).Then(puts...).Commit()
			must.Succeed(t, err)
			puts = nil
		}
	}
}

func TestLeaseEndsThroughLeaderChanges(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		client, start := c.Client(), time.Now()
		dropped, err := client.Grant(t.Context(), 6)
		must.Succeed(t, err)
		kept, err := client.Grant(t.Context(), 6)
		must.Succeed(t, err)
		_, err = client.KeepAlive(t.Context(), kept.ID)
		must.Succeed(t, err)
		attachKeys(t, client, 10, func(i int) clientv3.LeaseID { return []clientv3.LeaseID{dropped.ID, kept.ID}[i%2] })

		for turn := range 10 {
			time.Sleep(time.Until(start.Add(time.Duration(turn)*2*time.Second + 1900*time.Millisecond)))
			left, age := countLeased(t, client), time.Since(start)
			if age < 6*time.Second && left != 10 || age > 11*time.Second && left != 5 {
				t.Fatalf("%d keys are left after %v", left, age)
			}
			leader := c.Leader(wire.FirstRange)
			must.Succeed(t, leader.Replica(wire.FirstRange).TransferLeader(t.Context(), c.Running(leader)[0].ID()))
		}
	})
}

func TestLeaseOutlastsAnOutage(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		client := c.Client()
		lease, err := client.Grant(t.Context(), 20)
		must.Succeed(t, err)
		attachKeys(t, client, 10, func(int) clientv3.LeaseID { return lease.ID })
		time.Sleep(5 * time.Second)
		for _, n := range c.Nodes {
			n.Crash()
		}
		time.Sleep(time.Minute)
		for _, n := range c.Nodes {
			n.Start()
		}
		c.WaitReady()

		client = c.Client()
		left, err := client.TimeToLive(t.Context(), lease.ID, clientv3.WithAttachedKeys())
		must.Succeed(t, err)
		if left.TTL < 10 || left.TTL > 15 || len(left.Keys) != 10 {
			t.Fatalf("%d s and %d keys are left", left.TTL, len(left.Keys))
		}
		time.Sleep(17 * time.Second)
		if left := countLeased(t, client); left != 0 {
			t.Fatalf("%d keys outlived their lease", left)
		}
	})
}

// manyKeys is smaller for a split store, where a lease's first key costs a cross-range commit.
func manyKeys(t *testing.T) int {
	if strings.HasSuffix(t.Name(), "/split") {
		return 10_000
	}
	return 100_000
}

func TestManyLeasesExpireTogether(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		const ttl = 5
		leases := manyKeys(t)
		client, store := c.Client(), c.Leader(wire.FirstRange).Parts().Keyspace
		var grants []*wire.Command
		for id := int64(1); id <= int64(leases); id++ {
			grants = append(grants, &wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: id, TTL: ttl}}})
			if len(grants) == 1000 {
				_, err := store.SubmitAll(t.Context(), grants)
				must.Succeed(t, err)
				grants = nil
			}
		}
		attachKeys(t, client, leases, func(i int) clientv3.LeaseID { return clientv3.LeaseID(i + 1) })

		// Other requests are served between the first expiry and the last.
		ctx, cancel := context.WithTimeout(t.Context(), 3*ttl*time.Second)
		defer cancel()
		first, _ := watchKey(t, client, leasedPrefix+"0")
		_, err := first.Recv()
		must.Succeed(t, err)
		served := 0
		for ; countLeased(t, client) > 0; served++ {
			_, err := client.Put(ctx, "other", "")
			must.Succeed(t, err)
			if served >= 3 {
				time.Sleep(100 * time.Millisecond)
			}
		}
		if served == 0 {
			t.Fatal("nothing was served until all had expired")
		}
	})
}

func TestRevokeLeaseWithManyKeys(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		keys := manyKeys(t)
		client := c.Client()
		lease, err := client.Grant(t.Context(), 600)
		must.Succeed(t, err)
		attachKeys(t, client, keys, func(int) clientv3.LeaseID { return lease.ID })
		others := startLedger(t, client, 2)
		revoked, err := client.Revoke(t.Context(), lease.ID)
		must.Succeed(t, err)
		others.advance(2)
		others.audit(client)

		before, err := client.Get(t.Context(), leasedPrefix, clientv3.WithPrefix(), clientv3.WithCountOnly(), clientv3.WithRev(revoked.Header.Revision-1))
		must.Succeed(t, err)
		if after := countLeased(t, client); before.Count != int64(keys) || after != 0 || len(others.errors) > 0 {
			t.Fatalf("%d keys before the revocation and %d after; others got %v", before.Count, after, others.errors)
		}
	})
}

// TestKeepAliveWaitsForRevocation guards R1: a lease is not called gone while its
// keys are there, and the other leases of the stream do not wait with it.
func TestKeepAliveWaitsForRevocation(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		ctx, c := t.Context(), testcluster.Start(t, testcluster.Options{Nodes: 1})
		node, client := c.Nodes[0], c.Client()
		must.Succeed(t, node.Parts().Keyspace.Split(ctx, []byte("m"), true))
		doomed, kept := must.Get(client.Grant(ctx, 600)).ID, must.Get(client.Grant(ctx, 600)).ID
		for _, key := range []string{"a", "z"} {
			must.Get(client.Put(ctx, key, "", clientv3.WithLease(doomed)))
		}
		must.Get(client.Get(ctx, "z"))

		var background sync.WaitGroup
		defer background.Wait()
		paused := make(chan struct{})
		pause, resume := context.WithCancel(ctx)
		defer resume()
		right := node.Replica(must.Get(node.Parts().Keyspace.Directory(ctx))[1].ID())
		background.Go(func() {
			_ = right.Replace(ctx, func(context.Context) (*storage.Stage, error) { // It applies nothing meanwhile.
				close(paused)
				<-pause.Done()
				return nil, pause.Err()
			})
		})
		<-paused
		background.Go(func() { _, _ = client.Revoke(ctx, doomed) }) // If it times out, expiry finishes it.
		must.Await(t, "the revocation to begin", func() bool {
			return must.Get(node.Replica(wire.FirstRange).State()).Lease(int64(doomed)).GetRevoking()
		})

		stream := must.Get(pb.NewLeaseClient(client.ActiveConnection()).LeaseKeepAlive(ctx))
		want := func(id clientv3.LeaseID, ttl int64) {
			t.Helper()
			if got := must.Get(stream.Recv()); got.ID != int64(id) || got.TTL != ttl {
				t.Fatalf("lease %d was renewed for %d s, want lease %d for %d s", got.ID, got.TTL, id, ttl)
			}
		}
		for range 2 {
			must.Succeed(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(doomed)}))
			time.Sleep(time.Second)
			must.Succeed(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(kept)}))
			want(kept, 600)
		}
		must.Succeed(t, stream.CloseSend())
		if ttl, listed := must.Get(client.TimeToLive(ctx, doomed)).TTL, must.Get(client.Leases(ctx)).Leases; ttl < 0 || len(listed) != 2 {
			t.Errorf("with its keys still there, the lease has a TTL of %d, and the list is %v", ttl, listed)
		}

		resume()
		want(doomed, 0)
		if left := must.Get(client.Get(ctx, "", clientv3.WithPrefix())).Kvs; len(left) > 0 {
			t.Errorf("the lease is gone, and these are not: %v", left)
		}
		want(doomed, 0)
		if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
			t.Errorf("the stream ended with %v", err)
		}
	})
}

// TestOneOfManyRevocationsSucceeds guards R1 for a lease whose keys span ranges.
func TestOneOfManyRevocationsSucceeds(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		ctx, c := t.Context(), testcluster.Start(t, testcluster.Options{Nodes: 1})
		client := c.Client()
		c.Split("m")
		for range 20 {
			lease := must.Get(client.Grant(ctx, 600)).ID
			must.Get(client.Put(ctx, "z", "", clientv3.WithLease(lease)))
			outcomes := make(chan error, 8)
			for range cap(outcomes) {
				go func() {
					_, err := client.Revoke(ctx, lease)
					outcomes <- err
				}()
			}
			succeeded := 0
			for range cap(outcomes) {
				if err := <-outcomes; err == nil {
					succeeded++
				} else if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
					t.Error(err)
				}
			}
			if succeeded != 1 {
				t.Fatalf("%d revocations of one lease succeeded", succeeded)
			}
		}
	})
}
