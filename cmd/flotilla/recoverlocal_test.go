package main

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestBecomeOwnerDropsRootsGroups(t *testing.T) {
	const uid, gid, rootsGroup, dirVariable = 54321, 54322, 54323, "TEST_BECOME_OWNER_OF"
	if os.Geteuid() != 0 {
		t.Skip("only root can change its user")
	}
	// The change cannot be undone, so a child process makes it.
	if dir := os.Getenv(dirVariable); dir != "" {
		must.Succeed(t, syscall.Setgroups([]int{0, rootsGroup}))
		must.Succeed(t, becomeOwner(dir))
		if groups := must.Get(os.Getgroups()); os.Geteuid() != uid || os.Getegid() != gid || len(groups) > 0 {
			t.Fatalf("user %d, group %d, supplementary groups %v", os.Geteuid(), os.Getegid(), groups)
		}
		return
	}
	dir := t.TempDir()
	must.Succeed(t, os.Chown(dir, uid, gid))
	child := exec.CommandContext(t.Context(), must.Get(os.Executable()), "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), dirVariable+"="+dir)
	if out, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}
