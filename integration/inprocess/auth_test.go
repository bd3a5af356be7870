package inprocess

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// secure turns auth on. It returns a client of root on the first node, and on
// each node one of "ann", whose role "dev" has no permissions yet.
func secure(t *testing.T, c *testcluster.Cluster) (root *clientv3.Client, anns []*clientv3.Client) {
	ctx, admin := t.Context(), c.Client(c.Nodes[0])
	must.Get(admin.RoleAdd(ctx, "dev"))
	for user, role := range map[string]string{"root": "root", "ann": "dev"} {
		must.Get(admin.UserAdd(ctx, user, "secret"))
		must.Get(admin.UserGrantRole(ctx, user, role))
	}
	must.Get(admin.AuthEnable(ctx))
	login := func(user string, nodes []*testcluster.Node) (clients []*clientv3.Client) {
		resp, err := admin.Authenticate(ctx, user, "secret")
		must.Succeed(t, err)
		for _, n := range nodes {
			cfg := c.ClientConfig(n)
			cfg.Token = resp.Token
			clients = append(clients, c.Connect(cfg))
		}
		return clients
	}
	return login("root", c.Nodes[:1])[0], login("ann", c.Nodes)
}

// TestRevokedPermissionHoldsEverywhere guards R1. One token is used on every
// node, one of which holds no replica and learns of changes late.
func TestRevokedPermissionHoldsEverywhere(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		c.AddNode()
		ctx := t.Context()
		root, anns := secure(t, c)

		const key = leasedPrefix + "7"
		lease, err := root.Grant(ctx, 1000)
		must.Succeed(t, err)
		must.Get(root.Put(ctx, leasedPrefix+"8", "", clientv3.WithLease(lease.ID)))
		for _, ann := range anns {
			for name, try := range map[string]func() error{
				"put": func() error { _, err := ann.Put(ctx, key, ""); return err },
				"get": func() error { _, err := ann.Get(ctx, key); return err },
				"delete across ranges": func() error {
					_, err := ann.Delete(ctx, leasedPrefix, clientv3.WithRange(leasedPrefix+"8"))
					return err
				},
				"list leases": func() error { _, err := ann.Leases(ctx); return err },
				"watch": func() error {
					if _, created := watchKey(t, ann, key); created.Canceled {
						return rpctypes.ErrPermissionDenied
					}
					return nil
				},
			} {
				end := clientv3.GetPrefixRangeEnd(leasedPrefix)
				must.Get(root.RoleGrantPermission(ctx, "dev", leasedPrefix, end, clientv3.PermissionType(clientv3.PermReadWrite)))
				must.Succeed(t, try())
				open, _ := watchKey(t, ann, key)

				must.Get(root.RoleRevokePermission(ctx, "dev", leasedPrefix, end))
				if err := try(); !errors.Is(err, rpctypes.ErrPermissionDenied) {
					t.Fatalf("%s on %s: %v", name, ann.Endpoints(), err)
				}
				must.Get(root.Put(ctx, key, "hidden"))
				got, err := open.Recv()
				if err == nil && len(got.Events) == 0 { // progress
					got, err = open.Recv()
				}
				if err == nil || !strings.Contains(err.Error(), "permission denied") {
					t.Fatalf("an open watch on %s got %v, %v", ann.Endpoints(), got, err)
				}
			}
		}
	})
}

// R1: a serializable read may be old, but shows nothing written after its caller lost the permission.
func TestSerializableReadHidesLaterWrites(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		c.AddNode()
		ctx := t.Context()
		root, anns := secure(t, c)
		const key = leasedPrefix + "7"
		for _, ann := range anns {
			// A node's own polling would often hide the fault.
			for range 4 {
				must.Get(root.RoleGrantPermission(ctx, "dev", key, "", clientv3.PermissionType(clientv3.PermRead)))
				must.Get(root.Put(ctx, key, "shown"))
				must.Get(ann.Get(ctx, key))
				time.Sleep(150 * time.Millisecond) // the node's last revision is now too old to use
				must.Get(root.RoleRevokePermission(ctx, "dev", key, ""))
				must.Get(root.Put(ctx, key, "hidden"))
				if got, err := ann.Get(ctx, key, clientv3.WithSerializable()); err == nil && string(got.Kvs[0].Value) != "shown" {
					t.Fatalf("%s showed %v", ann.Endpoints(), got.Kvs)
				}
			}
		}
	})
}

// R1: a key that joins a lease after its revocation was let in is not deleted without permission.
func TestRevocationChecksKeysAsItDeletes(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		ctx := t.Context()
		root, anns := secure(t, c)
		const own, other = leasedPrefix + "4", leasedPrefix + "7"
		must.Get(root.RoleGrantPermission(ctx, "dev", own, "", clientv3.PermissionType(clientv3.PermReadWrite)))
		lease, err := root.Grant(ctx, 1000)
		must.Succeed(t, err)
		must.Get(anns[0].Put(ctx, own, "", clientv3.WithLease(lease.ID)))

		// This is what ann's node sends once it has checked the lease's one key.
		late := &wire.Command{Op: &wire.Command_RevokeLease{RevokeLease: &wire.RevokeLease{
			Id: int64(lease.ID), Writable: &wire.Writable{Spans: []*wire.KeySpan{{Start: []byte(own), End: []byte(own + "\x00")}}},
		}}}
		must.Get(root.Put(ctx, other, "", clientv3.WithLease(lease.ID)))
		if _, err := c.Nodes[1].Parts().Keyspace.Submit(ctx, late); !errors.Is(err, statemachine.ErrStaleAccess) {
			t.Fatalf("the late revocation got %v", err)
		}
		time.Sleep(time.Second) // expiry would finish a revocation that had begun
		if n := countLeased(t, root); n != 2 {
			t.Fatalf("%d keys are left after a refused revocation", n)
		}

		must.Get(root.Put(ctx, other, ""))
		must.Get(anns[1].Revoke(ctx, lease.ID))
		if n := countLeased(t, root); n != 1 {
			t.Fatalf("%d keys are left after the revocation", n)
		}
		if _, err := root.Put(ctx, own, "", clientv3.WithLease(lease.ID)); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			t.Fatalf("a put with the revoked lease got %v", err)
		}
	})
}

// R1: a node that was cut off while a role was revoked does not act for its former holder once it is back.
func TestCutOffNodeDoesNotActForAFormerRoot(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, ctx := testcluster.Start(t, testcluster.Options{}), t.Context()
		root, anns := secure(t, c)
		cutOff := slices.Index(c.Nodes, c.Running(c.Nodes[0], c.Leader(wire.FirstRange))[0])
		must.Get(root.UserGrantRole(ctx, "ann", "root"))
		must.Get(anns[cutOff].Put(ctx, "key", ""))
		must.Get(anns[cutOff].Get(ctx, "key"))

		c.Nodes[cutOff].Isolate()
		must.Get(root.UserRevokeRole(ctx, "ann", "root"))
		time.AfterFunc(2*time.Second, c.Nodes[cutOff].Reconnect)
		if _, err := anns[cutOff].Compact(ctx, 2); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Fatalf("the compaction got %v", err)
		}
	})
}
