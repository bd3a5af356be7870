package backup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// bulkValue is large enough that a few keys make a chunk, and 256 a batch.
func bulkValue(key string, round int) []byte {
	return fmt.Appendf(nil, "<%s in round %d>%s", key, round, strings.Repeat(".", 4<<10))
}

func bulkKeys(count, round int) (kvs []*mvccpb.KeyValue) {
	for i := range count {
		kvs = append(kvs, &mvccpb.KeyValue{Key: []byte(key(i)), Value: bulkValue(key(i), round)})
	}
	return kvs
}

// chunkKeys is how many keys ingest puts.
const chunkKeys = 50

func ingest(ctx context.Context, client *clientv3.Client, round int) error {
	var puts wire.Puts
	for _, kv := range bulkKeys(chunkKeys, round) {
		puts = puts.Append(kv.Key, kv.Value)
	}
	_, err := wire.NewBulkClient(client.ActiveConnection()).Ingest(ctx, &wire.IngestRequest{Puts: puts})
	return rpctypes.Error(err)
}

func chunkFiles(n *testcluster.Node) []string {
	return must.Get(filepath.Glob(filepath.Join(n.Config.DataDir, "chunk.*")))
}

func damageChunks(t *testing.T, n *testcluster.Node) {
	t.Helper()
	if len(chunkFiles(n)) == 0 {
		t.Fatalf("%s has no chunk", n.Config.Name)
	}
	for _, path := range chunkFiles(n) {
		must.Succeed(t, os.Truncate(path, 1000))
	}
}

// wantBulk checks that every running node holds the keys of a round, all alike, and then keeps no chunk.
func wantBulk(t *testing.T, c *testcluster.Cluster, count, round int) (kvs []*mvccpb.KeyValue) {
	t.Helper()
	c.WaitReady()
	c.WaitReplicated()
	for i, n := range c.Running() {
		got := keysAt(t, c.Client(n), 0)
		if i == 0 {
			kvs = got
		}
		wantSame(t, got, kvs)
		must.Await(t, n.Config.Name+" to purge its chunks", func() bool { return len(chunkFiles(n)) == 0 })
	}
	if len(kvs) != count {
		t.Fatalf("got %d keys, want %d", len(kvs), count)
	}
	for i, kv := range kvs {
		if !bytes.Equal(kv.Value, bulkValue(key(i), round)) {
			t.Fatalf("got %.100s, want round %d", kv, round)
		}
	}
	return kvs
}

// TestLargeImportIsIngested guards I6: the values stay out of the log, and yet are writes like any other.
func TestLargeImportIsIngested(t *testing.T) {
	for name, shape := range map[string]struct {
		nodes      int
		boundaries []string
	}{"one node": {1, nil}, "three nodes": {3, nil}, "split": {3, []string{key(100), key(400)}}} {
		t.Run(name, func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				const keys = 600
				c := testcluster.Start(t, testcluster.Options{Nodes: shape.nodes})
				c.Split(shape.boundaries...)
				client, ctx := c.Client(), t.Context()
				old, kept := must.Get(client.Grant(ctx, 1000)).ID, must.Get(client.Grant(ctx, 1000)).ID
				before := must.Get(client.Put(ctx, key(0), "old", clientv3.WithLease(old))).Header.Revision
				last := bulkKeys(keys, 2)
				last[7].Lease = int64(kept)
				rand.New(rand.NewPCG(1, 2)).Shuffle(keys, func(i, j int) { last[i], last[j] = last[j], last[i] })
				events := watch(t, client, before+1)
				if n := must.Get(importFrom(t, client, strings.NewReader(listingOf(bulkKeys(keys, 1)...)+listingOf(last...)))); n != 2*keys {
					t.Fatalf("%d keys are reported", n)
				}
				must.Get(client.Revoke(ctx, old))

				got := wantBulk(t, c, keys, 2)
				if got[0].Version != 3 || got[0].CreateRevision != before || got[1].Version != 2 || got[1].CreateRevision <= before || got[7].Lease != int64(kept) {
					t.Fatalf("got %.100s, %.100s and %.100s", got[0], got[1], got[7])
				}
				newest, revision := map[string]*mvccpb.KeyValue{}, before
				for seen := 0; seen < 2*keys; {
					for _, event := range must.Get(events.Recv()).Events {
						if event.Kv.ModRevision < revision {
							t.Fatalf("got %.100s after revision %d", event.Kv, revision)
						}
						newest[string(event.Kv.Key)], revision, seen = event.Kv, event.Kv.ModRevision, seen+1
					}
				}
				for _, kv := range got {
					wantSame(t, []*mvccpb.KeyValue{newest[string(kv.Key)]}, []*mvccpb.KeyValue{kv})
				}
				for _, n := range c.Nodes {
					for _, name := range []string{"journal.0", "journal.1"} {
						if bytes.Contains(must.Get(os.ReadFile(filepath.Join(n.Config.DataDir, name))), bulkValue(key(1), 1)) {
							t.Fatalf("%s of %s holds an imported value", name, n.Config.Name)
						}
					}
				}
			})
		})
	}
}

func TestImportOutlastsSplitsAndLeaderChanges(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		const keys = 3000
		c := testcluster.Start(t, testcluster.Options{})
		c.Network.SetFaults(testcluster.NetworkFaults{Random: rand.New(rand.NewPCG(1, 2)), Latency: 10 * time.Millisecond, Loss: 0.02})
		client, done := c.Client(c.Nodes[0]), make(chan error, 1)
		importer := &backup.Importer{Conn: client.ActiveConnection()}
		c.TransferLeader(wire.FirstRange, c.Nodes[1])
		go func() {
			_, err := importer.Import(t.Context(), strings.NewReader(listingOf(bulkKeys(keys, 1)...)))
			done <- err
		}()
		must.Await(t, "a chunk on the leader", func() bool { return len(chunkFiles(c.Nodes[1])) > 0 })
		c.Nodes[1].Crash()
		c.Split(key(2900), key(1000))
		c.Nodes[1].Start()
		c.TransferLeader(wire.FirstRange, c.Nodes[1])
		must.Succeed(t, <-done)
		c.Network.SetFaults(testcluster.NetworkFaults{})
		wantBulk(t, c, keys, 1)
	})
}

// TestIngestIsCutAtABoundaryThatItsNodeDidNotKnow sends it through a node that has missed a split.
func TestIngestIsCutAtABoundaryThatItsNodeDidNotKnow(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		c.TransferLeader(wire.FirstRange, c.Nodes[0])
		c.WaitSettled()
		client, resume := c.Client(c.Nodes[2]), c.Nodes[2].DropRaftMessages(wire.FirstRange)
		c.Split(key(chunkKeys / 2))
		must.Succeed(t, ingest(t.Context(), client, 1))
		resume()
		if got := wantBulk(t, c, chunkKeys, 1); got[0].Version != 1 || got[0].ModRevision == got[chunkKeys-1].ModRevision {
			t.Fatalf("got %.100s and %.100s", got[0], got[chunkKeys-1])
		}
	})
}

// TestPowerCutAtEveryStepOfAnIngest guards I6 with the real replay. The ingest is all or nothing, and all once acknowledged.
func TestPowerCutAtEveryStepOfAnIngest(t *testing.T) {
	for _, nodes := range []int{1, 3} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Nodes: nodes})
			must.Succeed(t, ingest(t.Context(), c.Client(), 0))
			for cut, round, finished := 0, 0, false; !finished; cut++ {
				c.WaitSettled()
				client := c.Client()
				for _, n := range c.Nodes {
					n.Disk.CutPowerAfter(cut)
				}
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				err := ingest(ctx, client, cut+1)
				<-ctx.Done()
				cancel()
				finished = !slices.ContainsFunc(c.Nodes, func(n *testcluster.Node) bool { return n.Disk.Failed() })
				for _, n := range c.Nodes {
					n.CutPower()
				}
				for _, n := range c.Nodes {
					n.Stop()
				}
				for _, n := range c.Nodes {
					n.Start()
				}
				c.WaitReady()
				if err == nil || !bytes.Equal(keysAt(t, c.Client(), 0)[0].Value, bulkValue(key(0), round)) {
					round = cut + 1
				}
				wantBulk(t, c, chunkKeys, round)
			}
		})
	}
}

// TestAbsentFollowerGetsAnIngest guards I6: it fetches the chunk if any replica has it, and else pulls the state.
func TestAbsentFollowerGetsAnIngest(t *testing.T) {
	for name, damaged := range map[string]int{"from the leader": 0, "from a follower": 1, "by a pull": 2} {
		t.Run(name, func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				c := testcluster.Start(t, testcluster.Options{})
				c.TransferLeader(wire.FirstRange, c.Nodes[0])
				c.WaitSettled()
				c.Nodes[2].Stop()
				must.Succeed(t, ingest(t.Context(), c.Client(), 1))
				time.Sleep(time.Minute)
				for _, n := range c.Nodes[:damaged] {
					damageChunks(t, n)
				}
				c.Nodes[2].Start()
				wantBulk(t, c, chunkKeys, 1)
				if pulled := c.Logged("lacks the imported keys"); pulled != (damaged == 2) {
					t.Fatalf("the follower has pulled the state: %v", pulled)
				}
			})
		})
	}
}

// TestIngestGoesIntoTheLogWhereItsChunkDoesNotFit guards K2. The followers' journals have room, but their disks have none.
func TestIngestGoesIntoTheLogWhereItsChunkDoesNotFit(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		c.WaitSettled()
		leader := c.Leader(wire.FirstRange)
		followers := c.Running(leader)
		for _, n := range followers {
			n.Disk.SetFull(true)
		}
		must.Succeed(t, ingest(t.Context(), c.Client(leader), 1))
		leader.Crash()
		for _, n := range followers {
			n.Crash()
		}
		for _, n := range followers {
			n.Start()
		}
		wantBulk(t, c, chunkKeys, 1)
	})
}

func TestIngestWithNoQuorumFails(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		leader := c.Leader(wire.FirstRange)
		leader.Isolate()
		if keys, err := importFrom(t, c.Client(leader), strings.NewReader(listingOf(bulkKeys(300, 1)...))); err == nil || keys > 0 {
			t.Fatalf("got %d keys, and %v", keys, err)
		}
		leader.Reconnect()
		wantBulk(t, c, 0, 0)
	})
}

// TestLoneNodeWaitsForItsOnlyChunk guards I6 and K1: it never skips the entry, until an operator accepts the loss.
func TestLoneNodeWaitsForItsOnlyChunk(t *testing.T) {
	for _, remedy := range []string{"the file returns", "recover"} {
		t.Run(remedy, func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				c := testcluster.Start(t, testcluster.Options{Nodes: 1})
				n, ctx := c.Nodes[0], t.Context()
				must.Succeed(t, ingest(ctx, c.Client(), 1))
				c.WaitSettled()
				must.Succeed(t, ingest(ctx, c.Client(), 2))
				acknowledged := keysAt(t, c.Client(), 0)
				n.Crash()
				path := chunkFiles(n)[0]
				sound := must.Get(os.ReadFile(path))
				damageChunks(t, n)
				n.Start()
				time.Sleep(time.Minute)
				if cause := n.Replica(wire.FirstRange).Status().QuarantineCause; !strings.Contains(cause, filepath.Base(path)) {
					t.Fatalf("the replica is quarantined because %q", cause)
				}
				if remedy != "recover" {
					must.Succeed(t, os.WriteFile(path, sound, 0o600))
					wantSame(t, wantBulk(t, c, chunkKeys, 2), acknowledged)
					return
				}
				controller := n.Parts().Controller
				must.Succeed(t, controller.Recover(ctx, must.Get(controller.PlanRecovery(ctx))))
				wantBulk(t, c, chunkKeys, 1)
				if _, err := c.Client().Get(ctx, key(0), clientv3.WithRev(acknowledged[0].ModRevision)); !errors.Is(err, rpctypes.ErrCompacted) {
					t.Fatalf("a read at the lost revision: got %v", err)
				}
				if kept := must.Get(filepath.Glob(filepath.Join(n.Config.DataDir, "set-aside", "*", "chunk.*"))); len(kept) != 1 {
					t.Fatalf("set aside: %q", kept)
				}
			})
		})
	}
}

// TestSurvivorRecoversAnIngestThatItHadNotFlushed guards I6.
func TestSurvivorRecoversAnIngestThatItHadNotFlushed(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		c.WaitSettled()
		leader, ctx := c.Leader(wire.FirstRange), t.Context()
		survivor := c.Running(leader)[0]
		c.Running(leader)[1].Crash()
		must.Succeed(t, ingest(ctx, c.Client(leader), 1))
		survivor.Crash()
		leader.Crash()
		survivor.Start()
		time.Sleep(10 * time.Second)
		controller := survivor.Parts().Controller
		must.Succeed(t, controller.Recover(ctx, must.Get(controller.PlanRecovery(ctx))))
		wantBulk(t, c, chunkKeys, 1)
	})
}

func TestIngestObeysPermissionsAlarmsAndLimits(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		client, ctx := c.Client(), t.Context()
		want := func(what string, got, want error) {
			t.Helper()
			if !errors.Is(got, want) {
				t.Fatalf("%s: got %v, want %v", what, got, want)
			}
		}
		send := func(puts wire.Puts) error {
			_, err := wire.NewBulkClient(client.ActiveConnection()).Ingest(ctx, &wire.IngestRequest{Puts: puts})
			return err
		}
		if err := send(wire.Puts{}.Append([]byte("b"), nil).Append([]byte("a"), nil)); status.Code(err) != codes.InvalidArgument {
			t.Fatalf("out of order: got %v", err)
		}
		want("too large", send(wire.Puts{}.Append([]byte("a"), make([]byte, 3<<19))), rpctypes.ErrGRPCRequestTooLarge)

		alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: uint64(c.Nodes[0].ID()), Alarm: pb.AlarmType_NOSPACE}
		must.Get(pb.NewMaintenanceClient(client.ActiveConnection()).Alarm(ctx, alarm))
		want("under an alarm", ingest(ctx, client, 1), rpctypes.ErrNoSpace)
		must.Get(client.AlarmDisarm(ctx, &clientv3.AlarmMember{}))

		must.Get(client.RoleAdd(ctx, "writer"))
		for _, span := range [][2]string{{key(0), key(10)}, {key(11), key(chunkKeys)}} {
			must.Get(client.RoleGrantPermission(ctx, "writer", span[0], span[1], clientv3.PermissionType(clientv3.PermWrite)))
		}
		as := map[string]*clientv3.Client{"root": nil, "writer": nil}
		for name := range as {
			must.Get(client.UserAdd(ctx, name, "secret"))
			must.Get(client.UserGrantRole(ctx, name, name))
		}
		must.Get(client.AuthEnable(ctx))
		for name := range as {
			config := c.ClientConfig()
			config.Username, config.Password = name, "secret"
			as[name] = c.Connect(config)
		}
		want("with no user", ingest(ctx, client, 1), rpctypes.ErrUserEmpty)
		want("with one key forbidden", ingest(ctx, as["writer"], 1), rpctypes.ErrPermissionDenied)
		wantSame(t, keysAt(t, as["root"], 0), nil)
		must.Get(as["root"].RoleGrantPermission(ctx, "writer", key(10), "", clientv3.PermissionType(clientv3.PermWrite)))
		want("with each key allowed", ingest(ctx, as["writer"], 1), nil)
	})
}

// TestImportStopsAtAFullNode guards K2.
func TestImportStopsAtAFullNode(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{Nodes: 1})
		n, disk, ctx := c.Nodes[0], &storagetest.Disk{}, t.Context()
		disk.SetCapacity(64 << 20)
		must.Succeed(t, n.StartOn(disk))
		c.WaitReady()
		client, input := c.Client(), listingOf(bulkKeys(2500, 1)...)
		var err error
		for round := 0; err == nil && round < 10; round++ {
			_, err = importFrom(t, client, strings.NewReader(input))
		}
		if free := must.Get(disk.Free(n.Config.DataDir)); !errors.Is(err, rpctypes.ErrNoSpace) || free < 0 {
			t.Fatalf("got %v, with %d bytes free", err, free)
		}
		must.Get(client.Delete(ctx, "", clientv3.WithPrefix()))
	})
}

// withoutBulk is a server that has only etcd's calls.
type withoutBulk struct{ grpc.ClientConnInterface }

func (w withoutBulk) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	if method == wire.Bulk_Ingest_FullMethodName {
		return status.Error(codes.Unimplemented, "unknown service")
	}
	return w.ClientConnInterface.Invoke(ctx, method, request, reply, options...)
}

func TestLargeImportFallsBackToTxns(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		importer := &backup.Importer{Conn: withoutBulk{c.Client().ActiveConnection()}}
		must.Get(importer.Import(t.Context(), strings.NewReader(listingOf(bulkKeys(300, 1)...))))
		wantBulk(t, c, 300, 1)
	})
}
