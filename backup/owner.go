package backup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/flotilla-kv/flotilla/storage"
)

// inheritOwner gives the files that root has restored to the owner of the nearest directory
// that existed before, who is most likely the node's user. It returns the files' owner.
func inheritOwner(dir string, made []string) (uid int, _ error) {
	if uid = os.Geteuid(); uid != 0 {
		return uid, nil
	}
	existing := dir
	if len(made) > 0 {
		existing = filepath.Dir(made[len(made)-1])
	}
	info, err := os.Stat(existing)
	if err != nil {
		return 0, err
	}
	owner := info.Sys().(*syscall.Stat_t)
	if owner.Uid == 0 {
		return 0, nil
	}
	// From the inside out, so that the owner cannot enter a new folder before root is done with it.
	for _, path := range slices.Concat(storage.Files(dir), made) {
		if err := os.Lchown(path, int(owner.Uid), int(owner.Gid)); err != nil {
			return 0, fmt.Errorf("the data is restored, but run `chown -R %d:%d %s` before the node starts: %w", owner.Uid, owner.Gid, dir, err)
		}
	}
	return int(owner.Uid), nil
}
