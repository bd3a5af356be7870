package storage

import (
	"encoding/binary"
	"maps"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// These bound the tail, and so the time of a start (I1).
const (
	maxTailEdits = 200_000
	maxTailBytes = 32 << 20
	// maxTailReads is how many reads of the disk it may take to repeat the edits.
	maxTailReads = 16_000
)

// indexEdits is what one batch did to the index of a range.
type indexEdits struct {
	id                wire.RangeID
	keys, attachments []byte // logs of an mst.Editor
	count             int
}

// appendTo encodes the edits for a row of the tail: the range ID, and each log behind its length.
func (e indexEdits) appendTo(row []byte) []byte {
	row = binary.AppendUvarint(row, uint64(e.id))
	row = append(binary.AppendUvarint(row, uint64(len(e.keys))), e.keys...)
	return append(binary.AppendUvarint(row, uint64(len(e.attachments))), e.attachments...)
}

// decodeEdits reads a row that has passed its checksum.
func decodeEdits(row []byte) (all []indexEdits) {
	number := func() uint64 {
		n, size := binary.Uvarint(row)
		row = row[size:]
		return n
	}
	log := func() (log []byte) {
		size := number()
		log, row = row[:size], row[size:]
		return log
	}
	for len(row) > 0 {
		all = append(all, indexEdits{id: wire.RangeID(number()), keys: log(), attachments: log()})
	}
	return all
}

// tailSize measures the edits since the last index checkpoint.
type tailSize struct {
	edits, bytes int
	// dirtied and retired are how much mst.Stats.Dirtied and Retired have risen since that checkpoint.
	dirtied, retired int64
}

// needsCheckpoint decides on an index checkpoint. pageBytes is the size of all stored pages.
func (t tailSize) needsCheckpoint(dirtyLimit, pageBytes int64) bool {
	// Repeating the edits cannot take more disk reads than the index has pages of bbolt.
	reads := min(t.retired, pageBytes/pageSize)
	return t.edits >= maxTailEdits || t.bytes >= maxTailBytes || t.dirtied > dirtyLimit || reads >= maxTailReads
}

// indexWriter makes the indexes durable, in the same commits as their records. Most flushes add a row of edits to the tail. An index
// checkpoint instead stores the changed pages and new roots, and removes the tail. It belongs to the flusher.
type indexWriter struct {
	checkpoint *mst.Checkpoint
	// roots are the indexes as the last checkpoint took them, and behind the replicas that have changed since.
	roots  map[wire.RangeID]index
	behind map[wire.RangeID]*Replica
	tail   tailSize
	// since is the cache's counters at the last checkpoint.
	since     mst.Stats
	serial    uint64 // of the last checkpoint
	pageBytes int64

	// storedTail is the keys of the tail's rows in the file, and takenTail the rows that the next commit adds. checkpointed means that the
	// next commit is an index checkpoint, and deletes storedTail.
	storedTail   [][]byte
	takenTail    []write
	checkpointed bool
}

// tailWith returns the size that the tail would have with more edits.
func (w *indexWriter) tailWith(edits []indexEdits, now mst.Stats) tailSize {
	t := w.tail
	for _, e := range edits {
		t.edits, t.bytes = t.edits+e.count, t.bytes+len(e.keys)+len(e.attachments)
	}
	t.dirtied, t.retired = now.Dirtied-w.since.Dirtied, now.Retired-w.since.Retired
	return t
}

// extendTail takes the edits of one flush.
func (w *indexWriter) extendTail(serial uint64, edits []indexEdits, size tailSize) {
	row := make([]byte, 0, size.bytes-w.tail.bytes+8*len(edits))
	for _, e := range edits {
		row = e.appendTo(row)
	}
	if w.tail = size; len(row) > 0 {
		w.takenTail = append(w.takenTail, checksummedRow(diskKey(tailPrefix, serial), row))
	}
}

// beginCheckpoint drops the tail. The caller must then give setRoots every range that is behind.
func (w *indexWriter) beginCheckpoint(serial uint64, now mst.Stats) {
	w.serial = serial
	w.tail, w.since, w.takenTail, w.checkpointed = tailSize{}, now, nil, true
	clear(w.behind)
}

func (w *indexWriter) setRoots(id wire.RangeID, x index) {
	w.checkpoint.Add(x.keys)
	w.checkpoint.Add(x.attachments)
	w.roots[id] = x
}

func (w *indexWriter) hasWrites() bool { return w.checkpointed || len(w.checkpoint.Pages()) > 0 }

// plan adds to b the pages and the changes of the tail. It returns the size of the pages.
func (w *indexWriter) plan(b stateBatch) (_ stateBatch, pageBytes int64) {
	pages := w.checkpoint.Pages()
	b = slices.Grow(b, len(pages))
	for _, p := range pages {
		row := write{pageKey(p.ID), p.Data}
		le.PutUint64(row.value, rowChecksum(row.key, row.value[checksumSize:]))
		b, pageBytes = append(b, row), pageBytes+rowSize(row.key, row.value)
	}
	if w.checkpointed {
		for _, key := range w.storedTail {
			b = append(b, write{key: key})
		}
	}
	return append(b, w.takenTail...), pageBytes
}

func rowSize(key, value []byte) int64 { return int64(boltfile.ElementSize + len(key) + len(value)) }

// committed notes that the writes of plan are durable.
func (w *indexWriter) committed() {
	w.checkpoint.Stored()
	if w.checkpointed {
		w.storedTail = nil
	}
	for _, row := range w.takenTail {
		w.storedTail = append(w.storedTail, row.key)
	}
	w.takenTail, w.checkpointed = nil, false
}

// trees returns the trees that a start would begin with.
func (w *indexWriter) trees() (trees []mst.Tree) {
	for x := range maps.Values(w.roots) {
		trees = append(trees, x.trees()...)
	}
	return trees
}
