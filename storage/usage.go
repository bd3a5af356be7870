package storage

import (
	"golang.org/x/sys/unix"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// Usage is a store's use of space, in bytes.
type Usage struct {
	FileSize int64 // of store.db
	InUse    int64 // the part of that which Defragment would keep
	DiskFree int64 // 0 if the file system does not say
	// Preallocated is taken from the file system for store.db to grow into.
	Preallocated int64
	// LongRuns is the free pages of store.db that lie together in runs long enough
	// for any write, and FittingRuns those long enough for the latest writes.
	LongRuns, FittingRuns int64
	// JournalFile is the size of the smaller journal file.
	JournalFile int64
	// Copy is the size of the file that Defragment or a salvage is making.
	Copy int64
	// RepairNeeds is how much more free disk a salvage waits for, or 0 if none waits.
	RepairNeeds int64
	// Salvaging says that a damaged store.db is being examined or copied.
	Salvaging bool

	// Log is the entries that a checkpoint would store now, and Checkpointed those that the last one did.
	Log, Checkpointed int64
	// Chunks is the size of the staged chunks, which go when the logs are truncated.
	Chunks int64
	// Pending is what has been logged or applied, and has yet to reach the state bucket.
	Pending int64
	// DirtyPages is what the next index checkpoint will store. An idle store may never make that checkpoint.
	DirtyPages int64
	// Tombstones is the space that deleting every key would need, in records, index pages and the tail.
	Tombstones int64

	IndexBytes int64 // the memory that index pages take, cached or changed
	Cache      mst.Stats
}

const (
	// longRun fits a leaf of the largest values: bbolt splits none that has four keys or fewer.
	longRun = 8 << 20
	// tombstoneOverhead is a record's header, its location in the leaf and in a delete list, and the leaf's element.
	tombstoneOverhead = 128
	// versionOverhead is what a version takes in an index page or in the tail, besides its key.
	versionOverhead = 32
)

// RepairNeeds returns Usage.RepairNeeds, without the cost of measuring the other fields.
func (e *Engine) RepairNeeds() int64 { return e.salvager.needs.Load() }

// Usage measures the store. It takes time in proportion to the number of replicas, and of free pages.
func (e *Engine) Usage() Usage {
	u := Usage{RepairNeeds: e.RepairNeeds(), Salvaging: e.salvager.running.Load()}
	// Measure the log, then the backlog, then the file. Writes move in that order, so none is missed.
	for _, r := range e.Replicas() {
		v := r.View()
		if v == nil {
			continue
		}
		u.Log += int64(r.log.ownBytes())
		u.Pending += int64(r.LogBytes(v.state.AppliedIndex))
		u.Tombstones += v.deletionCost()
	}
	e.mu.RLock()
	// A changed page takes less than half as much on disk as in memory.
	u.Pending, u.DirtyPages = u.Pending+int64(e.unflushed), e.dirtyIndex()/2
	u.Cache = e.cache.Stats()
	u.IndexBytes = u.Cache.Size + e.dirtyIndex()
	e.mu.RUnlock()
	u.Checkpointed, u.Chunks = e.flusher.checkpointed.Load(), e.chunks.bytes()
	u.FileSize, u.InUse = e.file.sizes()
	// bbolt puts at least two records on a leaf, so a run must fit two of the largest recent ones.
	u.LongRuns, u.FittingRuns = e.file.freeRuns(longRun), e.file.freeRuns(2*e.pending.largestRecent()+pageSize/8)
	u.Preallocated = max(e.dir.allocated(storeName)-u.FileSize, 0)
	u.JournalFile = min(e.dir.allocated(journalNames[0]), e.dir.allocated(journalNames[1]))
	u.Copy = e.dir.allocated(copyName)
	u.DiskFree = e.dir.free(e.disk)
	return u
}

// deletionCost returns the disk that deleting every key takes before a compaction frees any. Each key gets
// a tombstone and an edit in the tail. Every leaf is written again, while the old one waits for a collection.
func (x index) deletionCost() int64 {
	t, attached := x.keys.Totals(), x.attachments.Totals()
	key := t.KeyBytes / max(t.Keys, 1)
	records := t.Live * (tombstoneOverhead + key)
	tail := min(min(t.Live, maxTailEdits)*(versionOverhead+key), maxTailBytes)
	// A leaf holds at most eight versions of a key.
	leaves := t.KeyBytes + attached.KeyBytes + (min(t.Versions, 8*t.Keys)+t.Live+attached.Versions)*versionOverhead
	return records + tail + leaves
}

// freeRuns returns how many bytes of free pages make up whole runs of at least size bytes.
func (f *file) freeRuns(size int) (bytes int64) {
	f.commitMu.RLock()
	defer f.commitMu.RUnlock()
	// With a damaged freelist, there are none.
	_ = guard(func() error {
		_, ids, err := f.free()
		for run, next := 0, uint64(0); len(ids) > 0; ids = ids[8:] {
			if boltfile.PageID(ids) != next {
				run = 0
			}
			if run, next = run+pageSize, boltfile.PageID(ids)+1; run >= size {
				run, bytes = 0, bytes+int64(run)
			}
		}
		return err
	})
	return bytes
}

// allocated returns how much of the disk a file takes, or 0 if there is none.
func (d directory) allocated(name string) int64 {
	var stat unix.Stat_t
	if unix.Stat(d.path(name), &stat) != nil {
		return 0
	}
	return stat.Blocks * 512
}
