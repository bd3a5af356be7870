package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

func backup(t *trial) {
	const keys, valueSize = 256 << 10, 1024
	dir, etcdctl := cluster.Dir(t, "backup"), cluster.Etcdctl(t)
	snapshot, listing := filepath.Join(dir, "snapshot.db"), filepath.Join(dir, "keys.json")
	timed := func(m measure, step func()) {
		start := time.Now()
		step()
		t.record(m, time.Since(start).Seconds())
	}
	command := func(program string, args ...string) {
		_, err := cluster.Run(program, args...)
		t.must(err)
	}

	source := t.start(cluster.Options{})
	t.fill(keys, valueSize)
	timed(saving, func() { command(etcdctl, "--endpoints", t.endpoints[0], "snapshot", "save", snapshot) })
	keysAsJSON, err := cluster.Output(exec.Command(etcdctl, "--endpoints", t.endpoints[0], "--command-timeout", "5m", "get", "", "--prefix", "--write-out", "json"))
	t.must(err)
	t.must(os.WriteFile(listing, []byte(keysAsJSON), 0o600))
	source.Kill()

	restored := cluster.New(t, cluster.Options{System: t.system, Nodes: 1, Config: t.config})
	n, etcdutl := restored.Nodes[0], cluster.Etcdutl(t)
	timed(restoring, func() {
		if t.system == cluster.Etcd {
			peer := "http://" + n.PeerAddr
			command(etcdutl, "snapshot", "restore", snapshot, "--data-dir", n.DataDir, "--name", n.Name,
				"--initial-cluster", n.Name+"="+peer, "--initial-advertise-peer-urls", peer)
		} else {
			command(t.system.Binary(t), "restore", snapshot, "--config", n.WriteConfig())
		}
		n.Restart()
	})
	t.clients = []*clientv3.Client{restored.Client()}
	t.wantKeys(keys)
	restored.Kill()

	empty := t.start(cluster.Options{})
	timed(importing, func() {
		if t.system == cluster.Etcd {
			t.fill(keys, valueSize)
			return
		}
		_, err := empty.Run("import", listing)
		t.must(err)
	})
	t.wantKeys(keys)
}
