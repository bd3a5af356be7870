package api_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

// background starts a call that is expected to wait, and lets it get that far.
func background(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	time.Sleep(time.Second)
	return done
}

func TestLockQueue(t *testing.T) {
	simulate(t, func(t *testing.T, c *testcluster.Cluster) {
		client, ctx := c.Client(), t.Context()
		locks := lockpb.NewLockClient(client.ActiveConnection())
		lock := func(ctx context.Context, lease clientv3.LeaseID) <-chan error {
			return background(func() error {
				_, err := locks.Lock(ctx, &lockpb.LockRequest{Name: []byte("l"), Lease: int64(lease)})
				return err
			})
		}
		session := must.Get(concurrency.NewSession(client))
		defer session.Close()
		holder := concurrency.NewMutex(session, "l")
		must.Succeed(t, holder.Lock(ctx))

		impatient, giveUp := context.WithCancel(ctx)
		doomedLease, secondLease := must.Get(client.Grant(ctx, 600)).ID, must.Get(client.Grant(ctx, 600)).ID
		gaveUp, doomed, second, third := lock(impatient, 0), lock(ctx, doomedLease), lock(ctx, secondLease), lock(ctx, 0)
		// In this order: a waiter looks at its own key only when the one ahead goes.
		must.Get(client.Revoke(ctx, doomedLease))
		giveUp()
		if err := <-gaveUp; status.Code(err) != codes.Canceled {
			t.Errorf("the caller that gave up got %v", err)
		}
		if err := <-doomed; err == nil || !strings.Contains(err.Error(), "session is expired") {
			t.Errorf("the caller whose lease ended got %v", err)
		}
		time.Sleep(time.Second)
		if len(second)+len(third) > 0 {
			t.Fatal("the lock has two holders")
		}
		must.Succeed(t, holder.Unlock(ctx))
		time.Sleep(time.Second)
		if len(second) != 1 || len(third) != 0 {
			t.Fatal("the lock did not go to the next in line alone")
		}
		must.Get(client.Revoke(ctx, secondLease))
		must.Succeed(t, errors.Join(<-second, <-third))
	})
}

func TestElection(t *testing.T) {
	simulate(t, func(t *testing.T, c *testcluster.Cluster) {
		elections, ctx, name := electionpb.NewElectionClient(c.Client().ActiveConnection()), t.Context(), []byte("e")
		observer := must.Get(elections.Observe(ctx, &electionpb.LeaderRequest{Name: name}))
		synctest.Wait()
		first := must.Get(elections.Campaign(ctx, &electionpb.CampaignRequest{Name: name, Value: []byte("a")})).Leader
		second := background(func() error {
			_, err := elections.Campaign(ctx, &electionpb.CampaignRequest{Name: name, Value: []byte("c")})
			return err
		})
		must.Get(elections.Proclaim(ctx, &electionpb.ProclaimRequest{Leader: first, Value: []byte("b")}))
		must.Get(elections.Resign(ctx, &electionpb.ResignRequest{Leader: first}))
		must.Succeed(t, <-second)
		if _, err := elections.Proclaim(ctx, &electionpb.ProclaimRequest{Leader: first}); status.Convert(err).Message() != "election: not leader" {
			t.Errorf("proclaiming after resigning: %v", err)
		}
		for _, want := range []string{"a", "b", "c"} {
			if got := must.Get(observer.Recv()).Kv.Value; string(got) != want {
				t.Errorf("observed %q, want %q", got, want)
			}
		}
	})
}

// enableAuth returns clients for root, and for a user who may read "w/".
func enableAuth(t *testing.T, c *testcluster.Cluster) (root, reader *clientv3.Client) {
	setup, ctx := c.Client(), t.Context()
	for _, name := range []string{"root", "reader"} {
		must.Get(setup.UserAdd(ctx, name, "password"))
		must.Get(setup.RoleAdd(ctx, name))
		must.Get(setup.UserGrantRole(ctx, name, name))
	}
	must.Get(setup.RoleGrantPermission(ctx, "reader", "w/", "w0", clientv3.PermissionType(clientv3.PermRead)))
	must.Get(setup.AuthEnable(ctx))
	login := func(name string) *clientv3.Client {
		config := c.ClientConfig()
		config.Username, config.Password = name, "password"
		return c.Connect(config)
	}
	return login("root"), login("reader")
}

// A request with a key in field 1 is valid for most calls, and an empty one for the rest.
func TestEveryCallChecksAuth(t *testing.T) {
	simulate(t, func(t *testing.T, c *testcluster.Cluster) {
		enableAuth(t, c)
		conn := c.Client().ActiveConnection()
		open := map[string]bool{"Authenticate": true, "AuthStatus": true, "Watch": true}
		requests := map[string]any{
			"Txn":      &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("k")}}},
			"Proclaim": &electionpb.ProclaimRequest{Leader: &electionpb.LeaderKey{Key: []byte("k")}},
			"Resign":   &electionpb.ResignRequest{Leader: &electionpb.LeaderKey{Key: []byte("k")}},
		}
		for _, service := range []grpc.ServiceDesc{
			pb.KV_ServiceDesc, pb.Lease_ServiceDesc, pb.Auth_ServiceDesc, pb.Cluster_ServiceDesc, pb.Maintenance_ServiceDesc,
			lockpb.Lock_ServiceDesc, electionpb.Election_ServiceDesc,
		} {
			var methods []string
			for _, method := range service.Methods {
				methods = append(methods, method.MethodName)
			}
			for _, stream := range service.Streams {
				methods = append(methods, stream.StreamName)
			}
			for _, method := range methods {
				request, special := requests[method]
				if !special {
					request = &pb.RangeRequest{Key: []byte("k")}
				}
				call := must.Get(conn.NewStream(t.Context(), &grpc.StreamDesc{}, "/"+service.ServiceName+"/"+method))
				must.Succeed(t, call.SendMsg(request))
				if err := call.RecvMsg(&emptypb.Empty{}); !open[method] && rpctypes.ErrorDesc(err) != rpctypes.ErrUserEmpty.Error() {
					t.Errorf("%s without credentials: %v", method, err)
				}
			}
		}
	})
}

// R1: an open watch gets nothing written after its permission was revoked.
func TestOpenWatchLosesItsPermission(t *testing.T) {
	simulateWholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		// Any client but clientv3 has its watcher cancelled, and keeps its stream.
		plain := must.Get(grpc.NewClient("passthrough:///"+c.Nodes[0].Config.Client.Listen,
			grpc.WithContextDialer(c.Dial), grpc.WithTransportCredentials(insecure.NewCredentials())))
		defer plain.Close()
		early := rawWatch{must.Get(pb.NewWatchClient(plain).Watch(t.Context())), t}.create("w/", 0)
		root, reader := enableAuth(t, c)
		var streams []rawWatch
		w := &writer{t: t, client: root}
		for range c.Nodes {
			streams = append(streams, openWatch(t, reader).create("w/", 0))
		}
		w.put(1, "public")
		for _, stream := range streams {
			stream.wantInOrder(1, w.revisions, 0)
		}
		must.Get(root.RoleRevokePermission(t.Context(), "reader", "w/", "w0"))
		w.put(1, "secret")
		if reply := must.Get(early.Recv()); !reply.Canceled || !strings.Contains(reply.CancelReason, "user name is empty") {
			t.Errorf("the watch without credentials got %v", reply)
		}
		for i, stream := range streams {
			if reply, err := stream.Recv(); status.Code(err) != codes.Unavailable {
				t.Errorf("stream %d got %v, %v", i, reply, err)
			}
		}
	})
}

func TestMaintenance(t *testing.T) {
	simulate(t, func(t *testing.T, c *testcluster.Cluster) {
		ctx, leader := t.Context(), c.Leader(wire.FirstRange)
		heir := c.Running(leader)[0]
		at := func(node *testcluster.Node) pb.MaintenanceClient {
			return pb.NewMaintenanceClient(c.Client(node).ActiveConnection())
		}
		move := &pb.MoveLeaderRequest{TargetID: uint64(heir.ID())}
		if _, err := at(heir).MoveLeader(ctx, move); !errors.Is(err, rpctypes.ErrGRPCNotLeader) {
			t.Errorf("MoveLeader on a follower: %v", err)
		}
		must.Get(at(leader).MoveLeader(ctx, move))

		client := c.Client()
		empty := must.Get(at(heir).Hash(ctx, &pb.HashRequest{})).Hash
		must.Get(client.Put(ctx, "k", "v"))
		alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: 7, Alarm: pb.AlarmType_NOSPACE}
		must.Get(at(leader).Alarm(ctx, alarm))
		hashes := map[uint32]bool{empty: true}
		for _, node := range c.Nodes {
			must.Get(at(node).Defragment(ctx, &pb.DefragmentRequest{}))
			hashes[must.Get(at(node).HashKV(ctx, &pb.HashKVRequest{})).Hash] = true
			if alarms := must.Get(at(node).Alarm(ctx, &pb.AlarmRequest{})).Alarms; len(alarms) != 1 || alarms[0].MemberID != 7 {
				t.Errorf("the alarms are %v", alarms)
			}
			got := must.Get(at(node).Status(ctx, &pb.StatusRequest{}))
			if got.Leader != move.TargetID || got.Header.MemberId != uint64(node.ID()) || got.DbSize == 0 || got.RaftAppliedIndex == 0 || len(got.Errors) != 1 {
				t.Errorf("the status is %v", got)
			}
		}
		if len(hashes) != 2 {
			t.Errorf("got hashes %v, want one before the put and one after", hashes)
		}
		if _, err := client.Put(ctx, "k", "v"); !errors.Is(err, rpctypes.ErrNoSpace) {
			t.Errorf("a put under the alarm: %v", err)
		}
		must.Get(client.AlarmDisarm(ctx, &clientv3.AlarmMember{}))
		must.Get(client.Put(ctx, "k", "v"))

		c.AddNode()
		left := must.Get(c.Client(heir).MemberRemove(ctx, uint64(leader.ID()))).Members
		if len(left) != 3 || len(left[0].ClientURLs) != 1 || left[0].Name == "" {
			t.Errorf("the members are %v", left)
		}
	})
}
