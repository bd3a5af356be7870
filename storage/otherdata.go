package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

// ErrOtherData refuses to make an empty store where the operator seems to expect data (K6).
var ErrOtherData = errors.New("no empty store is started there")

const moveIn = "to move in from etcd, save a snapshot with `etcdctl snapshot save`, run `flotilla restore FILE` " +
	"with an empty data_dir, and start the node on that (a stopped etcd's member/snap/db will do, with --skip-hash-check)"

// Files returns the paths of a closed store's files.
func Files(dir string) []string {
	return []string{filepath.Join(dir, storeName), filepath.Join(dir, journalNames[0]), filepath.Join(dir, journalNames[1])}
}

// CheckForOtherData returns ErrOtherData if dir has never held a store, and it, its parent or one of its entries holds data that a new
// store would ignore. It changes nothing, and leaves it to Open to report a directory that it cannot read.
func CheckForOtherData(dir string) error {
	if exists(dir, storeName) || HasSetAside(dir) || exists(dir, journalNames[0]) && !exists(dir, newStoreName) {
		return nil
	}
	refuse := func(remedy, found string, args ...any) error {
		return fmt.Errorf("data_dir %s %s, so %w; %s", dir, fmt.Sprintf(found, args...), ErrOtherData, remedy)
	}
	if exists(dir, restoringName) {
		return refuse("run `flotilla restore` again, or empty the directory", "holds a restore that did not finish")
	}
	if isEtcdDirectory(dir) {
		return refuse(moveIn, "holds etcd's data")
	}
	if parent := filepath.Join(dir, ".."); holdsStore(parent) {
		return refuse("set data_dir to that directory, or to one outside it", "lies inside another node's directory, %s", parent)
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		switch path := filepath.Join(dir, entry.Name()); {
		case entry.Name() == newStoreName:
		case holdsStore(path):
			return refuse("set data_dir to that directory, or to an empty one", "holds a node's directory, %s", path)
		case isEtcdDirectory(path), slices.Contains([]string{".wal", ".snap"}, filepath.Ext(path)):
			return refuse(moveIn, "holds etcd's data in %s", path)
		case isBoltFile(path):
			return refuse(fmt.Sprintf("run `flotilla restore %s` with this node's config (etcd's member/snap/db needs --skip-hash-check), or move the file away", path),
				"holds %s, which looks like a snapshot or etcd's database", entry.Name())
		}
	}
	return nil
}

func exists(dir string, names ...string) bool {
	_, err := os.Stat(filepath.Join(dir, filepath.Join(names...)))
	return err == nil
}

// CheckExists fails unless dir has a store's main file, sound or not.
func CheckExists(dir string) error {
	_, err := os.Stat(filepath.Join(dir, storeName))
	return err
}

func holdsStore(dir string) bool { return exists(dir, storeName) && exists(dir, journalNames[0]) }

// isEtcdDirectory recognises etcd's --data-dir, and the folder member inside it.
func isEtcdDirectory(dir string) bool {
	return exists(dir, "member", "snap") || exists(dir, "member", "wal") || exists(dir, "snap", "db")
}

func isBoltFile(path string) bool {
	// Opening a pipe would block.
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	return boltfile.HasMagic(f)
}
