package inprocess

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// watchLeased watches the keys of all ranges, with their previous values.
func watchLeased(t *testing.T, client *clientv3.Client) pb.Watch_WatchClient {
	ctx, cancel := context.WithTimeout(t.Context(), 5*must.Timeout)
	t.Cleanup(cancel)
	stream := must.Get(pb.NewWatchClient(client.ActiveConnection()).Watch(ctx))
	must.Succeed(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{
		Key: []byte(leasedPrefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(leasedPrefix)), PrevKv: true,
	}}}))
	must.Get(stream.Recv())
	return stream
}

// putDeleteCompact compacts at each delete.
func putDeleteCompact(t *testing.T, client *clientv3.Client, rounds int, options ...clientv3.CompactOption) {
	for i := range rounds {
		key := fmt.Sprint(leasedPrefix, i%10)
		must.Get(client.Put(t.Context(), key, "v"))
		deleted := must.Get(client.Delete(t.Context(), key))
		if i < rounds-1 {
			must.Get(client.Compact(t.Context(), deleted.Header.Revision))
		} else {
			must.Get(client.Compact(t.Context(), deleted.Header.Revision, options...))
		}
	}
}

func wantPutsAndDeletes(t *testing.T, stream pb.Watch_WatchClient, rounds int) {
	t.Helper()
	for seen := 0; seen < 2*rounds; {
		reply := must.Get(stream.Recv())
		if reply.Canceled {
			t.Fatalf("after %d events: %v", seen, reply)
		}
		for _, event := range reply.Events {
			if isDelete := seen%2 == 1; isDelete != (event.Kv.Version == 0) || isDelete != (event.PrevKv != nil) {
				t.Fatalf("event %d is %v", seen, event)
			}
			seen++
		}
	}
}

func TestWatchersOfAnAbsentNodeOutlastCompaction(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		leader := c.Leader(wire.FirstRange)
		follower, withoutReplica := c.Running(leader)[0], c.AddNode()
		c.WaitSettled()
		for _, absent := range []*testcluster.Node{follower, withoutReplica, leader} {
			stream, writer := watchLeased(t, c.Client(absent)), c.Client(c.Running(absent)...)
			absent.Isolate()
			time.Sleep(5 * time.Second)
			began := time.Now()
			putDeleteCompact(t, writer, 10, clientv3.WithCompactPhysical())
			if took := time.Since(began); took > 3*time.Second {
				t.Errorf("compacting waited %v for %s", took, absent.Config.Name)
			}
			time.Sleep(3 * time.Second)
			absent.Reconnect()
			wantPutsAndDeletes(t, stream, 10)
			absent.WaitReady()
		}
	})
}

func TestWatchersGetPreviousValuesWhileCompactionFollows(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		c.AddNode()
		var streams []pb.Watch_WatchClient
		for _, n := range c.Nodes {
			streams = append(streams, watchLeased(t, c.Client(n)))
		}
		putDeleteCompact(t, c.Client(), 50, clientv3.WithCompactPhysical())
		for _, stream := range streams {
			wantPutsAndDeletes(t, stream, 50)
		}
	})
}

func TestAbsentNodeHoldsHistoryForALimitedTime(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		leader := c.Leader(wire.FirstRange)
		follower := c.Running(leader)[0]
		watchLeased(t, c.Client(follower))
		follower.Crash()
		putDeleteCompact(t, c.Client(leader), 1)
		time.Sleep(32 * time.Second)
		if state := must.Get(leader.Replica(wire.FirstRange).State()); state.Swept() != state.Compacted() {
			t.Errorf("history is removed up to %d, and compacted up to %d", state.Swept(), state.Compacted())
		}
	})
}

// This one runs in real time: clientv3's watcher would stop a simulated clock.
func TestGoClientWatchesThroughAuthChanges(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Options{Nodes: 1})
	ctx, cancel := context.WithTimeout(t.Context(), must.Timeout)
	defer cancel()
	login := func(user string) *clientv3.Client {
		cfg := c.ClientConfig()
		cfg.Username, cfg.Password = user, "secret"
		return c.Connect(cfg)
	}
	root, ann := login("root"), login("ann")
	must.Get(root.RoleAdd(ctx, "dev"))
	for user, role := range map[string]string{"root": "root", "ann": "dev"} {
		must.Get(root.UserAdd(ctx, user, "secret"))
		must.Get(root.UserGrantRole(ctx, user, role))
	}
	watch := func(client *clientv3.Client, key string) clientv3.WatchChan {
		events := client.Watch(ctx, key, clientv3.WithCreatedNotify())
		if created := <-events; !created.Created || created.Err() != nil {
			t.Fatalf("a watch of %q got %v", key, created.Err())
		}
		return events
	}
	// next puts the key, and returns nil if the watcher's next event is that put.
	next := func(events clientv3.WatchChan, key string) error {
		revision := must.Get(root.Put(ctx, key, "")).Header.Revision
		for reply := range events {
			if len(reply.Events) > 0 && (len(reply.Events) > 1 || reply.Events[0].Kv.ModRevision != revision) {
				t.Fatalf("got %v, want revision %d", reply.Events, revision)
			}
			if !reply.IsProgressNotify() {
				return reply.Err()
			}
		}
		t.Fatalf("the watch of %q ended in silence", key)
		return nil
	}
	wantError := func(err error, text string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Fatalf("got %v, want %q", err, text)
		}
	}
	for _, key := range []string{"a", "b"} {
		must.Get(root.RoleGrantPermission(ctx, "dev", key, "", clientv3.PermissionType(clientv3.PermRead)))
	}
	must.Get(root.Put(ctx, "a", "before the watch"))
	a, b, anonymous := watch(ann, "a"), watch(ann, "b"), watch(c.Client(), "c")

	must.Get(root.AuthEnable(ctx))
	must.Succeed(t, next(a, "a"))
	wantError(next(anonymous, "c"), "user name is empty")

	must.Get(root.AuthDisable(ctx))
	must.Get(root.AuthEnable(ctx))
	must.Get(root.Compact(ctx, must.Get(root.Put(ctx, "other", "")).Header.Revision))
	must.Succeed(t, next(a, "a"))
	must.Succeed(t, next(b, "b"))

	must.Get(root.UserChangePassword(ctx, "ann", "secret"))
	added := watch(ann, "b")
	must.Succeed(t, next(a, "a"))

	must.Get(root.UserChangePassword(ctx, "ann", "new"))
	ann.Password = "new"
	must.Succeed(t, next(a, "a"))

	must.Get(root.RoleRevokePermission(ctx, "dev", "b", ""))
	wantError(next(b, "b"), "permission denied")
	wantError(next(added, "b"), "permission denied")
	must.Succeed(t, next(a, "a"))

	must.Get(root.UserDelete(ctx, "ann"))
	wantError(next(a, "a"), "authentication failed")
}

// In real time too. A lost value takes the same way to the caller.
func TestGoClientSeesWhyHistoryCannotBeSent(t *testing.T) {
	t.Parallel()
	c := testcluster.New(t, testcluster.Options{Nodes: 1})
	c.Nodes[0].Memory = 64 << 20
	c.Nodes[0].Start()
	c.WaitReady()
	client := c.Client()
	ctx, cancel := context.WithTimeout(t.Context(), must.Timeout)
	defer cancel()
	const keys = 12
	var start int64
	for i := range keys {
		start = must.Get(client.Put(ctx, fmt.Sprint("k", i), strings.Repeat("v", 1<<20))).Header.Revision + 1
	}
	whole := client.Watch(ctx, "k", clientv3.WithPrefix(), clientv3.WithRev(start), clientv3.WithPrevKV())
	bare := client.Watch(ctx, "k", clientv3.WithPrefix(), clientv3.WithRev(start))
	must.Get(client.Delete(ctx, "k", clientv3.WithPrefix()))
	if reply := <-whole; reply.Err() == nil || !strings.Contains(reply.Err().Error(), "too large") {
		t.Errorf("the watcher of previous values got %d events and %v", len(reply.Events), reply.Err())
	}
	if reply := <-bare; len(reply.Events) != keys {
		t.Errorf("the other watcher got %d events and %v", len(reply.Events), reply.Err())
	}
}
