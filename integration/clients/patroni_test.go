//go:build clients

package clients

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestPatroni(t *testing.T) {
	need(t, "patroni", "apt-get install patroni python3-etcd")
	pgCtl, err := filepath.EvalSymlinks(need(t, "pg_ctl", "apt-get install postgresql, and add /usr/lib/postgresql/*/bin to PATH"))
	must.Succeed(t, err)
	postgresBin := filepath.Dir(pgCtl)
	onBothStores(t, []string{"/service/pair/leader", "/service/pair/members/second"}, func(t *testing.T, c *cluster.Cluster) {
		client := c.Client()
		first := startPatroni(t, c, "first", postgresBin)
		first.sql.eventually("primary", role)
		second := startPatroni(t, c, "second", postgresBin)
		first.sql.want("INSERT", "create table notes (note text); insert into notes values ('before')")
		second.sql.eventually("before", notes)
		lock, err := client.Get(t.Context(), "/service/pair/leader")
		must.Succeed(t, err)

		// The store's failover must not disturb PostgreSQL: the same lock is renewed after it.
		failOver(c)
		lease, lowest := clientv3.LeaseID(lock.Kvs[0].Lease), int64(0)
		cluster.Eventually(t, "the primary to renew its lock", func(ctx context.Context) error {
			left, err := client.TimeToLive(ctx, lease)
			if err != nil {
				return err
			}
			if lowest > 0 && left.TTL > lowest {
				return nil
			}
			lowest = left.TTL
			return fmt.Errorf("it has %d s left", left.TTL)
		})
		first.sql.want("INSERT", "insert into notes values ('during')")
		second.sql.eventually("before,during", notes)
		second.sql.want("standby", role)

		// The primary does not release its lock, so the standby must see it expire.
		first.crash(t)
		second.sql.eventually("primary", role)
		second.sql.want("INSERT", "insert into notes values ('after')")
		second.sql.want("after,before,during", notes)
	})
}

const (
	role  = "select case when pg_is_in_recovery() then 'standby' else 'primary' end"
	notes = "select string_agg(note, ',' order by note) from notes"
)

type patroni struct {
	*cluster.Process
	dir string
	sql program
}

// crash ends Patroni and its PostgreSQL at once, as the loss of their host would.
func (p patroni) crash(t *testing.T) {
	pidFile, err := os.ReadFile(filepath.Join(p.dir, "data", "postmaster.pid"))
	must.Succeed(t, err)
	var postmaster int
	_, err = fmt.Sscan(string(pidFile), &postmaster)
	must.Succeed(t, err)
	p.Kill()
	must.Succeed(t, syscall.Kill(postmaster, syscall.SIGQUIT))
}

const patroniConfig = `
scope: pair
name: %[1]s
restapi: {listen: %[2]q, connect_address: %[2]q}
etcd3: {hosts: %[3]q}
watchdog: {mode: "off"}
bootstrap:
  dcs: {ttl: 20, loop_wait: 3, retry_timeout: 8}
  initdb: [no-sync, {auth: trust}]
postgresql:
  listen: %[4]q
  connect_address: %[4]q
  bin_dir: %[6]q
  data_dir: %[5]s/data
  pgpass: %[5]s/pgpass
  authentication:
    superuser: {username: postgres}
    replication: {username: replicator}
  basebackup: {checkpoint: fast}
  parameters: {unix_socket_directories: %[5]q, fsync: "off"}
`

func startPatroni(t *testing.T, c *cluster.Cluster, name, postgresBin string) patroni {
	dir, addr := cluster.Dir(t, "patroni"), cluster.FreeAddr(t)
	config := filepath.Join(dir, "patroni.yaml")
	must.Succeed(t, os.WriteFile(config, fmt.Appendf(nil, patroniConfig, name, cluster.FreeAddr(t), strings.Join(c.Endpoints(), ","), addr, dir, postgresBin), 0o644))

	cmd := exec.Command("patroni", config)
	cmd.Dir = dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM} // SIGKILL would leave PostgreSQL running
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = giveToPostgres(t, dir)
	}
	return patroni{
		Process: cluster.StartProcess(t, cmd, filepath.Join(dir, "log")),
		dir:     dir,
		sql:     program{t, []string{filepath.Join(postgresBin, "psql"), "--no-psqlrc", "--tuples-only", "postgresql://postgres@" + addr, "--command"}},
	}
}

// giveToPostgres is for tests run by root, as whom PostgreSQL refuses to run.
func giveToPostgres(t *testing.T, dir string) *syscall.Credential {
	account, err := user.Lookup("postgres")
	must.Succeed(t, err)
	uid, err := strconv.Atoi(account.Uid)
	must.Succeed(t, err)
	gid, err := strconv.Atoi(account.Gid)
	must.Succeed(t, err)
	must.Succeed(t, os.Chown(dir, uid, gid))
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}
