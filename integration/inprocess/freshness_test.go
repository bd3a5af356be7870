package inprocess

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// These keys lie in the first and the last range of wholeAndSplit's stores.
const (
	firstKey = leasedPrefix + "1"
	lastKey  = leasedPrefix + "7"
)

// followTime is long enough for a node to ask the clock about what it has applied.
const followTime = 30 * time.Millisecond

// waitFollowed waits until followTime has passed without an election. The placement
// controller evens out leaders at times of its own, and undoes what leadRange has done.
func waitFollowed(t *testing.T, c *testcluster.Cluster) {
	t.Helper()
	must.Await(t, "a time without elections", func() bool {
		before := c.Layout()
		time.Sleep(followTime)
		synctest.Wait()
		return c.Layout() == before
	})
}

// putApplied writes the keys in one revision, and returns it once every replica
// that can hear of it has applied it. No simulated time passes.
func putApplied(t *testing.T, client *clientv3.Client, value string, keys ...string) int64 {
	t.Helper()
	var puts []clientv3.Op
	for _, key := range keys {
		puts = append(puts, clientv3.OpPut(key, value))
	}
	resp, err := client.Txn(t.Context()).Then(puts...).Commit()
	must.Succeed(t, err)
	synctest.Wait()
	return resp.Header.Revision
}

// listLocally returns the values of a serializable list, and its revision.
func listLocally(t *testing.T, client *clientv3.Client) (values string, revision int64) {
	t.Helper()
	resp, err := client.Get(t.Context(), leasedPrefix, clientv3.WithPrefix(), clientv3.WithSerializable())
	must.Succeed(t, err)
	for _, kv := range resp.Kvs {
		values += string(kv.Value)
	}
	return values, resp.Header.Revision
}

func replicaFor(n *testcluster.Node, key string) *raftstore.Replica {
	for _, r := range n.Parts().RaftStore.Replicas() {
		if state, err := r.State(); err == nil && state.Desc().Contains([]byte(key)) {
			return r
		}
	}
	return nil
}

// leadRange makes n the leader of the range that holds key.
func leadRange(t *testing.T, c *testcluster.Cluster, key string, n *testcluster.Node) {
	t.Helper()
	must.Await(t, "a replica", func() bool { return replicaFor(n, key) != nil })
	c.TransferLeader(replicaFor(n, key).RangeID(), n)
}

func awaitNoLeader(t *testing.T, n *testcluster.Node) {
	t.Helper()
	must.Await(t, "the loss of the leader", func() bool {
		leader, _ := n.Parts().Keyspace.Leader()
		return leader == 0
	})
}

// revisionsShown has, for each kind of reply, a call that returns the newest revision that it shows.
func revisionsShown(ctx context.Context, client *clientv3.Client, lease int64) map[string]func() (int64, error) {
	conn := client.ActiveConnection()
	kv, leases, maintenance := pb.NewKVClient(conn), pb.NewLeaseClient(conn), pb.NewMaintenanceClient(conn)
	header := func(resp interface{ GetHeader() *pb.ResponseHeader }, err error) (int64, error) {
		return resp.GetHeader().GetRevision(), err
	}
	newest := func(resp *pb.RangeResponse, err error) (revision int64, _ error) {
		for _, kv := range resp.GetKvs() {
			revision = max(revision, kv.ModRevision)
		}
		return min(revision, resp.GetHeader().GetRevision()), err
	}
	get := &pb.RangeRequest{Key: []byte(lastKey), Serializable: true}
	list := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Serializable: true}
	return map[string]func() (int64, error){
		"get":  func() (int64, error) { return newest(kv.Range(ctx, get)) },
		"list": func() (int64, error) { return newest(kv.Range(ctx, list)) },
		"txn": func() (int64, error) {
			resp, err := client.Txn(ctx).Then(clientv3.OpGet(firstKey, clientv3.WithSerializable()), clientv3.OpGet(lastKey, clientv3.WithSerializable())).Commit()
			if err != nil {
				return 0, err
			}
			return newest(resp.Responses[1].GetResponseRange(), nil)
		},
		"stream": func() (int64, error) {
			stream, err := kv.RangeStream(ctx, list)
			if err != nil {
				return 0, err
			}
			chunk, err := stream.Recv()
			return newest(chunk.GetRangeResponse(), err)
		},
		"keep-alive": func() (int64, error) {
			resp, err := client.KeepAliveOnce(ctx, clientv3.LeaseID(lease))
			if err != nil {
				return 0, err
			}
			return resp.Revision, nil
		},
		"empty delete": func() (int64, error) {
			return header(kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: []byte("absent")}))
		},
		"grant": func() (int64, error) { return header(leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 600})) },
		"time to live": func() (int64, error) {
			return header(leases.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: lease}))
		},
		"leases":      func() (int64, error) { return header(leases.LeaseLeases(ctx, &pb.LeaseLeasesRequest{})) },
		"status":      func() (int64, error) { return header(maintenance.Status(ctx, &pb.StatusRequest{})) },
		"alarms":      func() (int64, error) { return header(maintenance.Alarm(ctx, &pb.AlarmRequest{})) },
		"hash":        func() (int64, error) { return header(maintenance.HashKV(ctx, &pb.HashKVRequest{})) },
		"auth status": func() (int64, error) { return header(pb.NewAuthClient(conn).AuthStatus(ctx, &pb.AuthStatusRequest{})) },
	}
}

// A node shows a write in any reply once its replica has applied it, and at once if it has no replica.
func TestRepliesShowAppliedWrites(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		c.AddNode()
		c.WaitSettled()
		ctx, writer := t.Context(), c.Client(c.Nodes[0])
		lease, err := writer.Grant(ctx, 600)
		must.Succeed(t, err)
		for _, n := range c.Nodes[1:] {
			for name, shown := range revisionsShown(ctx, c.Client(n), int64(lease.ID)) {
				// The first call leaves the node an answer of the clock that is young, and yet out of date.
				for range 2 {
					want := putApplied(t, writer, name, lastKey)
					if got, err := shown(); got < want || err != nil {
						t.Errorf("%s on %s shows revision %d after a write at %d (%v)", name, n.Config.Name, got, want, err)
					}
				}
			}
		}
	})
}

// R2, R4: what a node knows without asking, for a watch with no leader or a
// sample of history.retention, follows its replicas and is final.
func TestKnownRevisionFollowsReplicas(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		c.WaitSettled()
		ctx, writer := t.Context(), c.Client(c.Nodes[0])
		for _, n := range c.Nodes[1:] {
			reader := c.Client(n)
			listLocally(t, reader)
			old := putApplied(t, writer, "old", lastKey)
			want := putApplied(t, writer, "new", lastKey)
			if got, _, err := n.Parts().Keyspace.Revision(ctx, false); got != want || err != nil {
				t.Errorf("%s knows revision %d after a write at %d (%v)", n.Config.Name, got, want, err)
			}
			if idle, err := reader.Get(ctx, firstKey, clientv3.WithSerializable()); err != nil || idle.Header.Revision != want {
				t.Errorf("%s read an idle range as %v after a write at %d (%v)", n.Config.Name, idle, want, err)
			}
			_, err := writer.Compact(ctx, want)
			must.Succeed(t, err)
			synctest.Wait()
			if _, err := reader.Get(ctx, lastKey, clientv3.WithRev(old), clientv3.WithSerializable()); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Errorf("%s, asked for a revision that it knows to be compacted: %v", n.Config.Name, err)
			}
		}
	})
}

// A node that is cut off lists all that it had applied, though nobody had read there. It
// need not wait for anyone, and an idle range holds it back neither before an election nor after.
func TestCutOffNodeListsWhatItApplied(t *testing.T) {
	for _, elect := range []bool{false, true} {
		t.Run(fmt.Sprint("election ", elect), func(t *testing.T) {
			wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
				writer, survivor := c.Client(c.Nodes[0]), c.Nodes[2]
				for _, key := range []string{firstKey, leasedPrefix + "4", lastKey} {
					leadRange(t, c, key, c.Nodes[0])
				}
				putApplied(t, writer, "a", firstKey)
				waitFollowed(t, c)
				if elect {
					leadRange(t, c, firstKey, c.Nodes[1])
					waitFollowed(t, c)
				}
				want := putApplied(t, writer, "b", lastKey)
				waitFollowed(t, c)
				survivor.Isolate()
				reader, began := c.Client(survivor), time.Now()
				if values, revision := listLocally(t, reader); values != "ab" || revision != want || time.Since(began) > 0 {
					t.Errorf("listed %q at %d in %v, want revision %d", values, revision, time.Since(began), want)
				}
				awaitNoLeader(t, survivor)
				if values, revision := listLocally(t, reader); values != "ab" || revision != want {
					t.Errorf("with no leader, listed %q at %d, want revision %d", values, revision, want)
				}
				if _, created := watchKey(t, reader, lastKey); created.Header.Revision != want {
					t.Errorf("with no leader, a watch began at %d, want %d", created.Header.Revision, want)
				}
			})
		})
	}
}

// withPartialPartition gives a store whose third node hears the last range, and not
// range 1, once deafen has been called.
func withPartialPartition(t *testing.T, test func(t *testing.T, c *testcluster.Cluster, deafen func())) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		c.Split(lastKey)
		c.WaitSettled()
		test(t, c, func() {
			leadRange(t, c, firstKey, c.Nodes[0])
			leadRange(t, c, lastKey, c.Nodes[1])
			c.WaitReplicated()
			_, err := c.Nodes[2].Parts().Keyspace.Access(t.Context(), true)
			must.Succeed(t, err)
			c.Network.Block(c.Nodes[0].Host, c.Nodes[2].Host, true)
		})
	})
}

func requireApplied(t *testing.T, n *testcluster.Node, key string, revision int64) {
	t.Helper()
	must.Await(t, "the write on "+n.Config.Name, func() bool {
		state, err := replicaFor(n, key).State()
		return err == nil && state.Revision() >= revision
	})
}

// R1: a node that has applied half of a Txn shows none of it.
func TestHalfAppliedTxnIsHidden(t *testing.T) {
	withPartialPartition(t, func(t *testing.T, c *testcluster.Cluster, deafen func()) {
		writer, deaf := c.Client(c.Nodes[1]), c.Nodes[2]
		putApplied(t, writer, "1", firstKey, lastKey)
		deafen()
		requireApplied(t, deaf, lastKey, putApplied(t, writer, "2", firstKey, lastKey))
		for range 2 {
			if values, _ := listLocally(t, c.Client(deaf)); values != "11" {
				t.Errorf("listed %q", values)
			}
			awaitNoLeader(t, deaf)
		}
	})
}

// R1: a node that gets a range's writes, and has missed that a permission was withdrawn, hides them.
func TestMissedRevocationHidesLaterWrites(t *testing.T) {
	withPartialPartition(t, func(t *testing.T, c *testcluster.Cluster, deafen func()) {
		ctx, deaf := t.Context(), c.Nodes[2]
		root, anns := secure(t, c)
		_, err := root.RoleGrantPermission(ctx, "dev", lastKey, "", clientv3.PermissionType(clientv3.PermRead))
		must.Succeed(t, err)
		putApplied(t, root, "shown", lastKey)
		deafen()
		_, err = root.RoleRevokePermission(ctx, "dev", lastKey, "")
		must.Succeed(t, err)
		requireApplied(t, deaf, lastKey, putApplied(t, root, "hidden", lastKey))
		awaitNoLeader(t, deaf)
		if got, err := anns[2].Get(ctx, lastKey, clientv3.WithSerializable()); err != nil || string(got.Kvs[0].Value) != "shown" {
			t.Errorf("read %v (%v)", got, err)
		}
	})
}

// Keeping up with one busy range, and reading the idle ones, wakes none of them.
func TestFreshReadsLeaveIdleRangesAsleep(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		c.Split(lastKey)
		c.WaitSettled()
		// With one leader on each of two nodes, the placement controller moves neither.
		leadRange(t, c, firstKey, c.Nodes[0])
		leadRange(t, c, lastKey, c.Nodes[1])
		c.WaitSettled()
		writer, reader := c.Client(c.Nodes[0]), c.Client(c.Nodes[2])
		asleep := func(id wire.RangeID) bool { return c.Leader(id).Replica(id).Status().Quiescent }
		idle := replicaFor(c.Nodes[0], lastKey).RangeID()
		must.Await(t, "sleep", func() bool { return asleep(idle) })
		for range 30 {
			want := putApplied(t, writer, "a", firstKey)
			if _, revision := listLocally(t, reader); revision != want || !asleep(idle) {
				t.Fatalf("listed revision %d after a write at %d; the idle range is asleep: %v", revision, want, asleep(idle))
			}
			time.Sleep(100 * time.Millisecond)
		}
		must.Await(t, "range 1 to sleep", func() bool { return asleep(wire.FirstRange) })
	})
}
