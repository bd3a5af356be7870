package storage

import (
	"errors"
	"runtime"
	"testing"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

// TestABugIsNotDamage guards K1.
func TestABugIsNotDamage(t *testing.T) {
	short := make(page, boltfile.PageHeaderSize)
	if err := guard(func() error { short.Key(0); return nil }); !errors.Is(err, errBadPage) {
		t.Fatalf("got %v for an element outside its page, want errBadPage", err)
	}
	defer func() {
		if _, ok := recover().(runtime.Error); !ok {
			t.Fatal("a bad index passed for damage")
		}
	}()
	_ = guard(func() error { short[len(short)]++; return nil })
}
