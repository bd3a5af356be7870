package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

func backup(t *trial) {
	valueSize := max(1<<10, (t.backupMiB<<20+keyCount-1)/keyCount)
	keys, dir := t.backupMiB<<20/valueSize, cluster.Dir(t, "backup")
	snapshot, listing := filepath.Join(dir, "snapshot.db"), filepath.Join(dir, "keys.json")
	options := cluster.Options{System: t.system, Config: t.config, EtcdFlags: []string{"--quota-backend-bytes", fmt.Sprint(4 * t.backupMiB << 20)}}

	source := t.start(options)
	t.fill(keys, valueSize)
	t.wantKeys(keys)
	server, save := source.Nodes[0].PID(), exec.Command(cluster.Etcdctl(t), "--endpoints", t.endpoints[0], "snapshot", "save", snapshot)
	began, before := time.Now(), t.anonymousMiB(server)
	peak := t.runWatching(save, func() int { return server })
	t.record(saving, time.Since(began).Seconds())
	t.record(savingMemory, max(peak-before, 0.1))
	if t.system == cluster.Flotilla {
		t.list(listing)
	}
	source.Kill()

	options.Nodes = 1
	restored := cluster.New(t, options)
	restore := restored.Nodes[0].RestoreCommand(snapshot)
	began = time.Now()
	peak = t.runWatching(restore, func() int { return restore.Process.Pid })
	restored.Nodes[0].Restart()
	t.record(restoring, time.Since(began).Seconds())
	t.record(restoringMemory, peak)
	t.clients = []*clientv3.Client{restored.Client()}
	t.wantKeys(keys)
	restored.Kill()

	options.Nodes = 0
	t.start(options)
	began = time.Now()
	if t.system == cluster.Etcd {
		t.fill(keys, valueSize)
		t.record(importing, time.Since(began).Seconds())
	} else {
		load := exec.Command(t.system.Binary(t), "import", listing, "--endpoints", strings.Join(t.endpoints, ","))
		peak = t.runWatching(load, func() int { return load.Process.Pid })
		t.record(importing, time.Since(began).Seconds())
		t.record(importingMemory, peak)
	}
	t.wantKeys(keys)
}

// list writes every key to a file, as a series of `etcdctl get --write-out json` would.
func (t *trial) list(path string) {
	file, err := os.Create(path)
	t.must(err)
	for from, more := "\x00", true; more; {
		page, err := t.clients[0].Get(t.ctx, from, clientv3.WithFromKey(), clientv3.WithLimit(8192))
		t.must(err)
		from, more, page.More = string(page.Kvs[len(page.Kvs)-1].Key)+"\x00", page.More, false
		t.must(json.NewEncoder(file).Encode(page))
	}
	t.must(file.Close())
}

// runWatching runs a command, and returns the most memory that some process had meanwhile.
func (t *trial) runWatching(cmd *exec.Cmd, pid func() int) (peakMiB float64) {
	var output strings.Builder
	cmd.Stderr = &output
	t.must(cmd.Start())
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	for {
		select {
		case <-time.After(10 * time.Millisecond):
			now, _ := cluster.AnonymousMiB(pid()) // The process may have just ended.
			peakMiB = max(peakMiB, now)
		case err := <-ended:
			if err != nil {
				t.Fatalf("%s: %v: %s", cmd, err, &output)
			}
			return peakMiB
		}
	}
}
