package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	bolt "go.etcd.io/bbolt"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// writeEtcdDatabase writes the least that passes for etcd's member/snap/db.
func writeEtcdDatabase(t *testing.T, path string) {
	db := must.Get(bolt.Open(path, 0o600, nil))
	must.Succeed(t, db.Update(func(tx *bolt.Tx) error {
		return must.Get(tx.CreateBucket([]byte("meta"))).Put([]byte("term"), make([]byte, 8))
	}))
	must.Succeed(t, db.Close())
}

// TestSnapshotInTheDataDirectory guards K6: serve refuses it, and restore says where the data went.
func TestSnapshotInTheDataDirectory(t *testing.T) {
	t.Chdir(t.TempDir())
	dir := must.Get(filepath.Abs("flotilla-data"))
	must.Succeed(t, os.Mkdir(dir, 0o700))
	file := filepath.Join(dir, "backup.db")
	writeEtcdDatabase(t, file)
	node := planDevNodes(dir, 1, freeBasePort(1))[0]
	t.Setenv("FLOTILLA_CLIENT_LISTEN", node.client)
	t.Setenv("FLOTILLA_PEER_LISTEN", node.peer)
	if _, err := execute(t, "serve"); err == nil || !strings.Contains(err.Error(), "flotilla restore") {
		t.Fatalf("serve: got %v", err)
	}
	if out, err := execute(t, "restore", file, "--skip-hash-check"); err != nil || !strings.Contains(out, "FLOTILLA_DATA_DIR="+dir+" flotilla serve") {
		t.Fatalf("restore printed %q, %v", out, err)
	}
}

func TestRootRestoresForTheDirectorysOwner(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give files away")
	}
	const service = 4321
	file := filepath.Join(t.TempDir(), "db")
	writeEtcdDatabase(t, file)
	for _, below := range []string{".", "new/data"} {
		home := t.TempDir()
		must.Succeed(t, os.Chown(home, service, service))
		t.Setenv("FLOTILLA_DATA_DIR", filepath.Join(home, below))
		must.Get(execute(t, "restore", file, "--skip-hash-check"))
		must.Succeed(t, filepath.WalkDir(home, func(path string, entry fs.DirEntry, err error) error {
			if owner := must.Get(entry.Info()).Sys().(*syscall.Stat_t); owner.Uid != service || owner.Gid != service {
				t.Errorf("%s belongs to %d:%d", path, owner.Uid, owner.Gid)
			}
			return err
		}))
	}
}
