package flotilla

import (
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestBudgetsFitInMemory guards I2.
func TestBudgetsFitInMemory(t *testing.T) {
	for memory := int64(256 << 20); memory <= 1<<40; memory *= 2 {
		b := must.Get(divideMemory(memory, 0))
		if total := 2*b.cache + 2*b.unflushed + 2*b.log + b.leases; total > memory/12*11 || b.cache < memory/8 {
			t.Errorf("of %d bytes, %+v may take %d", memory, b, total)
		}
	}
}

func TestCacheSizeOverridesTheShareIfItFits(t *testing.T) {
	if b := must.Get(divideMemory(1<<30, 400<<20)); b.cache != 400<<20 {
		t.Errorf("the cache has %d bytes", b.cache)
	}
	if _, err := divideMemory(1<<30, 512<<20); err == nil || !strings.Contains(err.Error(), "storage.cache_size: expected at most 410 MiB") {
		t.Errorf("got %v", err)
	}
}
