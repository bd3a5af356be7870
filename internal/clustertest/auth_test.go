package clustertest

import (
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/internal/testcluster"
)

// TestRevokedPermissionHoldsEverywhere guards R1. One token is used on every
// node, one of which holds no replica and learns of changes late.
func TestRevokedPermissionHoldsEverywhere(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		c.AddNode()
		ctx, admin := t.Context(), c.Client(c.Nodes[0])
		done := func(_ any, err error) { t.Helper(); noError(t, err) }
		done(admin.RoleAdd(ctx, "dev"))
		for user, role := range map[string]string{"root": "root", "ann": "dev"} {
			done(admin.UserAdd(ctx, user, "secret"))
			done(admin.UserGrantRole(ctx, user, role))
		}
		done(admin.AuthEnable(ctx))
		login := func(user string, nodes []*testcluster.Node) (clients []*clientv3.Client) {
			resp, err := admin.Authenticate(ctx, user, "secret")
			noError(t, err)
			for _, n := range nodes {
				cfg := c.ClientConfig(n)
				cfg.Token = resp.Token
				clients = append(clients, c.Connect(cfg))
			}
			return clients
		}
		root := login("root", c.Nodes[:1])[0]

		const key = leasedPrefix + "7"
		for _, ann := range login("ann", c.Nodes) {
			for name, try := range map[string]func() error{
				"put": func() error { _, err := ann.Put(ctx, key, ""); return err },
				"get": func() error { _, err := ann.Get(ctx, key); return err },
				"delete across ranges": func() error {
					_, err := ann.Delete(ctx, leasedPrefix, clientv3.WithPrefix())
					return err
				},
				"watch": func() error {
					if _, created := watchKey(t, ann, key); created.Canceled {
						return rpctypes.ErrPermissionDenied
					}
					return nil
				},
			} {
				end := clientv3.GetPrefixRangeEnd(leasedPrefix)
				done(root.RoleGrantPermission(ctx, "dev", leasedPrefix, end, clientv3.PermissionType(clientv3.PermReadWrite)))
				noError(t, try())
				open, _ := watchKey(t, ann, key)

				done(root.RoleRevokePermission(ctx, "dev", leasedPrefix, end))
				if err := try(); !errors.Is(err, rpctypes.ErrPermissionDenied) {
					t.Fatalf("%s on %s: %v", name, ann.Endpoints(), err)
				}
				done(root.Put(ctx, key, "hidden"))
				if got, err := open.Recv(); !got.GetCanceled() || len(got.Events) > 0 {
					t.Fatalf("an open watch on %s got %v, %v", ann.Endpoints(), got, err)
				}
			}
		}
	})
}
