package inprocess

import (
	"context"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

// pastTokenTTL is longer than an unused token lasts.
const pastTokenTTL = 5*time.Minute + 10*time.Second

// loginOnce returns a client of the first node that has a token of its own, and cannot get another.
func loginOnce(t *testing.T, c *testcluster.Cluster, user string) *clientv3.Client {
	time.Sleep(time.Second) // tokens of the same second are equal
	cfg := c.ClientConfig(c.Nodes[0])
	cfg.Token = must.Get(c.Client().Authenticate(t.Context(), user, "secret")).Token
	return c.Connect(cfg)
}

// lockAs asks for the lock "queue" with a new lease.
func lockAs(ctx context.Context, client *clientv3.Client) (*lockpb.LockResponse, error) {
	lease, err := client.Grant(ctx, 3600)
	if err != nil {
		return nil, err
	}
	return lockpb.NewLockClient(client.ActiveConnection()).Lock(ctx, &lockpb.LockRequest{Name: []byte("queue"), Lease: int64(lease.ID)})
}

func TestOpenCallsKeepTheirTokens(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, ctx := testcluster.Start(t, testcluster.Options{Nodes: 1}), t.Context()
		secure(t, c)
		login := func() *clientv3.Client { return loginOnce(t, c, "root") }
		idle, watching, renewing, observing, waiting := login(), login(), login(), login(), login()

		held := must.Get(lockAs(ctx, idle))
		watches, _ := watchKey(t, watching, "key")
		lease := must.Get(renewing.Grant(ctx, 3600))
		renewals := must.Get(pb.NewLeaseClient(renewing.ActiveConnection()).LeaseKeepAlive(ctx))
		leaders := must.Get(electionpb.NewElectionClient(observing.ActiveConnection()).Observe(ctx, &electionpb.LeaderRequest{Name: []byte("queue")}))
		must.Get(leaders.Recv())
		granted := make(chan *lockpb.LockResponse, 1)
		go func() {
			lock, err := lockAs(ctx, waiting)
			if err != nil {
				t.Errorf("the wait for the lock: %v", err)
			}
			granted <- lock
		}()

		time.Sleep(pastTokenTTL)
		if _, created := watchKey(t, idle, "key"); !created.Canceled {
			t.Error("a new stream revived an expired token")
		}
		must.Succeed(t, watches.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("other")}}}))
		if created := must.Get(watches.Recv()); created.Canceled {
			t.Errorf("a watch on the open stream: %v", created)
		}
		must.Succeed(t, renewals.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease.ID)}))
		must.Get(renewals.Recv())
		must.Get(login().Delete(ctx, string(held.Key)))
		lock := <-granted
		if next := must.Get(leaders.Recv()); string(next.Kv.Key) != string(lock.GetKey()) {
			t.Errorf("the observer saw %v", next)
		}
		must.Get(lockpb.NewLockClient(waiting.ActiveConnection()).Unlock(ctx, &lockpb.UnlockRequest{Key: lock.GetKey()}))
	})
}

func TestFailedWaiterLeavesTheQueue(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		ctx := t.Context()
		root, _ := secure(t, c)
		queued := func() int64 { return must.Get(root.Get(ctx, "queue/", clientv3.WithPrefix())).Count }
		for _, cause := range []struct {
			name   string
			happen func(giveUp func())
		}{
			{"giving up", func(giveUp func()) { giveUp() }},
			{"a revoked permission", func(func()) { must.Get(root.RoleRevokePermission(ctx, "dev", "queue/", "queue0")) }},
			{"a changed password", func(func()) { must.Get(root.UserChangePassword(ctx, "ann", "new")) }},
		} {
			must.Get(root.RoleGrantPermission(ctx, "dev", "queue/", "queue0", clientv3.PermissionType(clientv3.PermReadWrite)))
			ann, held := loginOnce(t, c, "ann"), must.Get(lockAs(ctx, root))
			waiting, giveUp := context.WithCancel(ctx)
			failed := make(chan error)
			go func() { _, err := lockAs(waiting, ann); failed <- err }()
			must.Await(t, "the waiter's key", func() bool { return queued() == 2 })
			cause.happen(giveUp)
			time.Sleep(time.Second)
			must.Get(root.Delete(ctx, string(held.Key)))
			if err := <-failed; err == nil || queued() != 0 {
				t.Fatalf("after %s the waiter got %v, and %d keys are queued", cause.name, err, queued())
			}
			giveUp()
		}
	})
}
