package flotilla

import (
	"cmp"
	"fmt"
	"math"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"
)

// memoryBudget is how many bytes of a node's memory each part may take (I2). Clients have their own limits.
type memoryBudget struct {
	// cache is for index pages. Changed pages take up to half as much again, and backups
	// and watchers that catch up a quarter each.
	cache int64
	// unflushed is for applied records on their way to disk. A commit holds a second copy.
	unflushed int64
	// journal is the size of a journal file, which a start reads whole.
	journal int64
	// log is for the Raft entries that are kept for followers. Those not yet applied may take as much again.
	log int64
	// leases is for the table of leases.
	leases int64
}

// divideMemory returns the budget of a node that has so much memory. A cacheSize of zero takes the default share.
func divideMemory(memory, cacheSize int64) (memoryBudget, error) {
	if most := memory / 5 * 2; cacheSize > most {
		return memoryBudget{}, fmt.Errorf("storage.cache_size: expected at most %s, two fifths of this node's %s of memory, got %s; "+
			"lower it, leave it out, or give the node more memory (see GOMEMLIMIT and the container's limit)",
			humanize.IBytes(uint64(most)), humanize.IBytes(uint64(memory)), humanize.IBytes(uint64(cacheSize)))
	}
	// The lower bounds hold a few of the largest writes. Beyond the upper ones, more memory gains nothing.
	return memoryBudget{
		cache:     cmp.Or(cacheSize, memory/5),
		unflushed: min(max(memory/16, 8<<20), 64<<20),
		journal:   min(max(memory/16, 8<<20), 32<<20),
		log:       min(max(memory/8, 16<<20), 512<<20),
		leases:    memory / 8,
	}, nil
}

// memoryLimit returns the lower of GOMEMLIMIT and what the container, or else the machine, has.
func memoryLimit() int64 {
	limit := debug.SetMemoryLimit(-1)
	if system, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)(); err == nil {
		limit = min(limit, int64(min(system, math.MaxInt64)))
	}
	return limit
}
