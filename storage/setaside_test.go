package storage

import "testing"

// TestFailedCopyLeavesNothing guards K2: nothing in set-aside/ is ever deleted, so a part of a copy would hold its room for good.
func TestFailedCopyLeavesNothing(t *testing.T) {
	t.Parallel()
	// A directory can be neither linked nor read.
	unreadable, folder := t.TempDir(), t.TempDir()
	if err := linkOrCopy(unreadable, folder+"/copy"); err == nil || exists(folder, "copy") {
		t.Fatalf("got %v, and the copy exists: %v", err, exists(folder, "copy"))
	}
}
