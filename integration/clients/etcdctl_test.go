//go:build clients

package clients

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestEtcdctl(t *testing.T) { testEtcdctl(t, cluster.Etcdctl(t)) }

func TestOldEtcdctl(t *testing.T) {
	const install = "apt-get install etcd-client (Debian 12)"
	path := need(t, "etcdctl", install)
	if err := (program{t, []string{path}}).try(t.Context(), "", "etcdctl version: 3.4.", "version"); err != nil {
		t.Fatalf("%v; put 3.4 first on PATH: %s", err, install)
	}
	testEtcdctl(t, path)
}

func testEtcdctl(t *testing.T, path string) {
	onBothStores(t, []string{"fruit/b", "lock"}, func(t *testing.T, c *cluster.Cluster) {
		at := func(nodes ...*cluster.Node) program {
			return program{t, []string{path, "--command-timeout=30s", "--endpoints", strings.Join(c.Endpoints(nodes...), ",")}}
		}
		ctl := at()
		ctl.want(`"health":true`, "endpoint", "health", "--write-out=json")
		ctl.want(c.Nodes[2].ClientAddr, "endpoint", "status")
		ctl.want("n3", "member", "list")

		watch := ctl.background("watch", "--prefix", "--rev=1", "fruit/")
		ctl.want("OK", "put", "fruit/apple", "red")
		ctl.feed("value(\"fruit/apple\") = \"red\"\n\nput fruit/cherry dark\nget fruit/apple\n\n\n", "SUCCESS OK fruit/apple red", "txn")
		watch.prints("PUT fruit/apple red PUT fruit/cherry dark")

		client := c.Client()
		granted, err := client.Grant(t.Context(), 600)
		must.Succeed(t, err)
		lease := fmt.Sprintf("%x", granted.ID)
		ctl.want("granted with TTL(60s)", "lease", "grant", "60")
		ctl.want("OK", "put", "--lease", lease, "fruit/banana", "ripe")
		ctl.background("elect", "chair", "first").prints("first")

		dead := failOver(c)
		ctl.want("fruit/apple red fruit/banana ripe fruit/cherry dark", "get", "--prefix", "fruit/")
		ctl.want("keepalived with TTL(600)", "lease", "keep-alive", "--once", lease)
		ctl.want("attached keys([fruit/banana])", "lease", "timetolive", "--keys", lease)
		ctl.want("revoked", "lease", "revoke", lease)
		ctl.want("2", "del", "--prefix", "fruit/")
		watch.prints("PUT fruit/cherry dark PUT fruit/banana ripe DELETE fruit/banana DELETE fruit/apple DELETE fruit/cherry")
		watch.Kill() // it has no credentials, so it would be cancelled once auth is on
		ctl.want("held", "lock", "lock", "echo", "held")
		ctl.background("elect", "--listen", "chair").prints("first")

		dead.Restart()
		etcdctlMaintenance(t, c, at)
		etcdctlAuth(ctl)
	})
}

func etcdctlMaintenance(t *testing.T, c *cluster.Cluster, at func(...*cluster.Node) program) {
	follower := c.Followers()[0]
	status, err := c.Client().Status(t.Context(), follower.ClientAddr)
	must.Succeed(t, err)
	at().want("Leadership transferred", "move-leader", fmt.Sprintf("%x", status.Header.MemberId))
	at().want("compacted revision", "compaction", fmt.Sprint(status.Header.Revision))
	at().want("Finished defragmenting", "defrag")
	at().want(follower.ClientAddr, "endpoint", "hashkv")
	at().want("", "alarm", "disarm")

	snapshot := filepath.Join(t.TempDir(), "snapshot.db")
	at(follower).want("Snapshot saved", "snapshot", "save", snapshot)
	program{t, []string{cluster.Etcdutl(t)}}.want(`"totalKey":`, "snapshot", "status", "--write-out=json", snapshot)
}

func etcdctlAuth(ctl program) {
	ctl.want("created", "user", "add", "root:secret")
	ctl.want("created", "user", "add", "ann:hers")
	ctl.want("created", "role", "add", "growers")
	ctl.want("updated", "role", "grant-permission", "--prefix", "growers", "readwrite", "fruit/")
	ctl.want("granted", "user", "grant-role", "ann", "growers")
	ctl.want("Authentication Enabled", "auth", "enable")

	ann := program{ctl.t, slices.Concat(ctl.args, []string{"--user=ann:hers"})}
	ann.want("OK", "put", "fruit/date", "sweet")
	if err := ann.try(ctl.t.Context(), "", "", "put", "lock", "picked"); err == nil || !strings.Contains(err.Error(), "permission denied") {
		ctl.t.Errorf("a put outside the user's prefix: %v", err)
	}
	ctl.want("Authentication Disabled", "--user=root:secret", "auth", "disable")
}
