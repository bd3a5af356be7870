package migration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

func login(t *testing.T, c *cluster.Cluster, user string) *clientv3.Client {
	return cluster.NewClient(t, clientv3.Config{Endpoints: c.Endpoints(), Username: user, Password: user + "-secret"})
}

// churn writes keys of all kinds, and returns the revision of a deletion in the middle.
func churn(t *testing.T, client *clientv3.Client, name string) (middle int64) {
	ctx := t.Context()
	lease := must.Get(client.Grant(ctx, 3600)).ID
	must.Get(client.Grant(ctx, 7200))
	var deleted int64
	for i := range 30 {
		value := fmt.Sprint(name, i, "\x00\xff", strings.Repeat(".", i*i*20))
		reply := must.Get(client.Txn(ctx).Then(
			clientv3.OpPut(fmt.Sprint("z/", i%7), value), clientv3.OpPut(fmt.Sprint("a/", i%5), ""),
			clientv3.OpPut(fmt.Sprint("m/\xff", name, i%3), value, clientv3.WithLease(lease)),
		).Commit())
		if i%10 == 4 {
			middle, deleted = deleted, must.Get(client.Delete(ctx, "a/2", clientv3.WithRange("z/1"))).Header.Revision
		}
		must.Get(client.Put(ctx, "m/last", fmt.Sprint(reply.Header.Revision)))
	}
	must.Get(client.RoleAdd(ctx, name))
	must.Get(client.RoleGrantPermission(ctx, name, "a/", "a0", clientv3.PermissionType(clientv3.PermRead)))
	must.Get(client.UserAdd(ctx, name, name+"-secret"))
	must.Get(client.UserGrantRole(ctx, name, name))
	must.Get(client.UserAddWithOptions(ctx, name+"-certified", "", &clientv3.UserAddOptions{NoPassword: true}))
	return middle
}

// describe lists all that a client can learn of a store that is compacted at the given revision.
func describe(t *testing.T, client *clientv3.Client, compacted int64) (facts []string) {
	ctx := t.Context()
	note := func(parts ...any) { facts = append(facts, string(must.Get(json.Marshal(parts)))) }
	_, err := client.Get(ctx, "a", clientv3.WithRev(compacted-1))
	note(fmt.Sprint(err), must.Get(client.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(compacted))).Kvs)
	now := must.Get(client.Get(ctx, "", clientv3.WithPrefix()))
	note(now.Kvs)
	var newest, seen int64
	for _, kv := range now.Kvs {
		newest = max(newest, kv.ModRevision)
	}
	for events := client.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(compacted)); seen < newest; {
		reply := <-events
		for _, event := range must.Get(reply.Events, reply.Err()) {
			seen = event.Kv.ModRevision
			note(event)
		}
	}
	leases := must.Get(client.Leases(ctx)).Leases
	slices.SortFunc(leases, func(a, b clientv3.LeaseStatus) int { return strings.Compare(fmt.Sprint(a.ID), fmt.Sprint(b.ID)) })
	for _, l := range leases {
		lease := must.Get(client.TimeToLive(ctx, l.ID, clientv3.WithAttachedKeys()))
		slices.SortFunc(lease.Keys, slices.Compare)
		note(l.ID, lease.GrantedTTL, lease.TTL > lease.GrantedTTL-600, lease.Keys)
	}
	// etcd 3.4 lacks AuthStatus, so a stranger's read tells whether auth is on.
	_, err = cluster.NewClient(t, clientv3.Config{Endpoints: client.Endpoints()}).Get(ctx, "a")
	note(fmt.Sprint(err))
	for _, user := range must.Get(client.UserList(ctx)).Users {
		note(user, must.Get(client.UserGet(ctx, user)).Roles)
	}
	for _, role := range must.Get(client.RoleList(ctx)).Roles {
		note(role, must.Get(client.RoleGet(ctx, role)).Perm)
	}
	return facts
}

// move restores a snapshot of one cluster into another, and compares the two.
func move(t *testing.T, from *cluster.Cluster, to cluster.Options, compacted int64) *cluster.Cluster {
	snapshot, root := filepath.Join(t.TempDir(), "snapshot.db"), login(t, from, "root")
	want, revision := describe(t, root, compacted), must.Get(root.Get(t.Context(), "a")).Header.Revision
	must.Get(cluster.Run(cluster.Etcdctl(t), "--endpoints", from.Nodes[0].ClientAddr, "--user", "root:root-secret", "snapshot", "save", snapshot))
	must.Get(cluster.Run(cluster.Etcdutl(t), "snapshot", "status", snapshot))
	from.Kill()

	c := cluster.New(t, to)
	must.Get(cluster.Output(c.Nodes[0].RestoreCommand(snapshot)))
	c.Start()
	c.WaitReady()
	root = login(t, c, "root")
	if got := must.Get(root.Get(t.Context(), "a")).Header.Revision; got < revision {
		t.Errorf("%s is at revision %d, want %d", to.System, got, revision)
	}
	got := describe(t, root, compacted)
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("%s has\n%.500s\nwant\n%.500s", to.System, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		t.Fatalf("%s has %d facts, want %d", to.System, len(got), len(want))
	}
	return c
}

func TestEtcdToFlotillaAndBack(t *testing.T) {
	t.Parallel()
	ctx, oneEtcd := t.Context(), cluster.Options{System: cluster.Etcd, Nodes: 1}
	c := cluster.Start(t, oneEtcd)
	client := c.Client()
	compacted := churn(t, client, "ann")
	must.Get(client.Compact(ctx, compacted))
	must.Get(client.UserAdd(ctx, "root", "root-secret"))
	must.Get(client.UserGrantRole(ctx, "root", "root"))
	must.Get(client.AuthEnable(ctx))

	c = move(t, c, cluster.Options{System: cluster.Flotilla}, compacted)
	for _, key := range []string{"m", "z/3"} {
		must.Get(c.Run("range", "split", key, "--user", "root:root-secret"))
	}
	client = login(t, c, "root")
	churn(t, client, "bob")
	must.Get(client.Delete(ctx, "absent")) // This takes a revision that no key has.

	c = move(t, c, oneEtcd, compacted)
	for _, user := range []string{"ann", "bob"} {
		client := login(t, c, user)
		must.Get(client.Get(ctx, "a/1"))
		if _, err := client.Put(ctx, "a/1", ""); err == nil {
			t.Errorf("%s may write", user)
		}
	}
	// etcd can work on the file, and start from it again.
	client = login(t, c, "root")
	compacted = churn(t, client, "cat")
	must.Get(client.Compact(ctx, compacted, clientv3.WithCompactPhysical()))
	move(t, c, cluster.Options{System: cluster.Flotilla, Nodes: 1}, compacted)
}

func TestImportOfEtcdctlOutput(t *testing.T) {
	t.Parallel()
	etcd, c := cluster.Start(t, cluster.Options{System: cluster.Etcd, Nodes: 1}), cluster.Start(t, cluster.Options{System: cluster.Flotilla, Nodes: 1})
	churn(t, etcd.Client(), "ann")
	listing := must.Get(etcd.Etcdctl("get", "a", "m", "--write-out", "json")) + must.Get(etcd.Etcdctl("get", "--from-key", "m", "--hex", "--write-out", "json"))
	file := filepath.Join(t.TempDir(), "keys.json")
	if err := os.WriteFile(file, []byte(listing), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := c.Run("import", file); err == nil || !strings.Contains(err.Error(), "--drop-leases") {
		t.Fatalf("keys with unknown leases: got %v", err)
	}
	must.Get(c.Run("import", file, "--drop-leases"))
	if got, want := must.Get(c.Etcdctl("get", "", "--prefix")), must.Get(etcd.Etcdctl("get", "", "--prefix")); got != want {
		t.Fatalf("got %.500q, want %.500q", got, want)
	}
}
