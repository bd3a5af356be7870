package storage_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
)

// TestOtherDataStopsAnEmptyStore guards K6.
func TestOtherDataStopsAnEmptyStore(t *testing.T) {
	const etcd = "etcd/member/snap/db etcd/member/wal/0-0.wal"
	const node = "node/store.db node/journal.0"
	boltFile := []byte(strings.Repeat("\x00", 16) + "\xed\xda\x0c\xed")
	for _, tc := range []struct{ files, dir, want string }{
		{etcd, "etcd", "etcdctl snapshot save"},
		{etcd, ".", "etcdctl snapshot save"},
		{etcd, "etcd/member", "etcdctl snapshot save"},
		{etcd, "etcd/member/wal", "etcdctl snapshot save"},
		{etcd, "etcd/member/snap", "flotilla restore"},
		{"backup.db", ".", "flotilla restore"},
		{node, ".", "holds a node's directory"},
		{node, "node/data", "inside another node's directory"},
		{"restoring store.db.new journal.0", ".", "did not finish"},

		{etcd, "new", ""},
		{"lost+found/x notes.txt", ".", ""},
		{"store.db.new journal.0", ".", ""},
		{node + " node/backup.db node/member/snap/db", "node", ""},
		{"backup.db set-aside/1/store.db", ".", ""},
	} {
		root := filepath.Join(t.TempDir(), "root")
		for name := range strings.FieldsSeq(tc.files) {
			path, content := filepath.Join(root, name), []byte("some text that is long enough")
			if strings.Contains(name, "db") {
				content = boltFile
			}
			must.Succeed(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o600)))
		}
		err := storage.CheckForOtherData(filepath.Join(root, tc.dir))
		if errors.Is(err, storage.ErrOtherData) != (tc.want != "") || err != nil && !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s among %s: got %v, want %q", tc.dir, tc.files, err, tc.want)
		}
	}
}
