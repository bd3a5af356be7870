package storage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sort"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

type loadedRange struct {
	*wire.StoredRange
	found Tally // of its records, if the inventory is of salvaged rows
}

// inventory is what a start or a salvage finds in the store's file.
type inventory struct {
	numbers   map[byte]uint64 // the format, manifest and serial number, by prefix
	counters  *wire.StoredCounters
	raft      *wire.StoredRaft
	entries   map[string][]byte
	ranges    map[wire.RangeID]*loadedRange
	bySpan    []*loadedRange
	rangeRows map[wire.RangeID]write
	trees     map[uint64]*wire.StoredTree

	tail     map[wire.RangeID][]indexEdits
	tailKeys [][]byte
	tailSize tailSize

	// These cover only the rows that were read. A normal start skips most rows, and relies on counters instead.
	nextList  uint64
	nextPage  mst.PageID
	pageBytes int64
	recent    recentSizes

	// Only an inventory of salvaged rows counts the records.
	salvaged  bool
	removed   map[location]bool
	ownerless int
}

func newInventory(salvaged bool) *inventory {
	return &inventory{
		numbers: map[byte]uint64{}, entries: map[string][]byte{}, ranges: map[wire.RangeID]*loadedRange{},
		rangeRows: map[wire.RangeID]write{}, trees: map[uint64]*wire.StoredTree{}, tail: map[wire.RangeID][]indexEdits{},
		salvaged: salvaged, removed: map[location]bool{},
	}
}

// load reads what a start needs, which does not grow with the number of keys (I1). It reads the whole file only if the freelist's checksum
// or the counters are missing or wrong. After errBadPage the caller should salvage the file.
func load(f *file, log *slog.Logger) (*inventory, error) {
	// Check the format first: a file from a later version could look damaged.
	if err := checkFormat(f.format()); err != nil {
		return nil, err
	}
	inv, corrector := newInventory(false), newCorrector()
	visit := func(key, value []byte) error {
		if err := inv.visit(key, value); err != nil {
			return err
		}
		// A range cannot start without its records outside KV, and may have no other replica to repair
		// them from. So start a salvage if that would correct one.
		if r := Record(value); key[0] == recordPrefix && !r.intact() && corrector.correctValue(slices.Clone(r)) {
			return fmt.Errorf("%w: a bit has flipped in the record at %x", errBadPage, key)
		}
		return nil
	}
	var err error
	if counters, _ := f.row(diskKey(countersPrefix)); counters != nil && f.provedWhole() {
		err = scanForStart(f.snapshot, visit)
	} else {
		progress := newProgressLog(log, "checking every page of the store", f)
		err = f.audit(func(key, value []byte) error {
			progress.add(int(rowSize(key, value)))
			return visit(key, value)
		})
	}
	if err == nil && inv.lacksUnappliedEntry() {
		err = fmt.Errorf("%w: an entry that was not applied fails its checksum", errBadPage)
	}
	return inv, err
}

// scanForStart visits all rows but the index pages, the KV records, and the delete lists after the first.
func scanForStart(file snapshot, visit visitor) error {
	for _, part := range [][2]byte{{0, deleteListPrefix + 1}, {treePrefix, pagePrefix}, {recordPrefix, versionPrefix}} {
		err := file.scan(diskKey(part[0]), nil, func(key, value []byte) error {
			if key[0] >= part[1] {
				return errStop
			}
			if err := visit(key, value); err != nil || key[0] != deleteListPrefix {
				return err
			}
			return errStop
		})
		if err != nil && !errors.Is(err, errStop) {
			return err
		}
	}
	return nil
}

func (inv *inventory) lacksUnappliedEntry() bool {
	for _, l := range inv.raft.GetLogs() {
		id, index := wire.RangeID(l.RangeId), l.TruncatedIndex
		applied := inv.stateOf(id, wire.ReplicaID(l.ReplicaId)).GetAppliedIndex()
		for _, run := range l.Runs {
			for range run.Entries {
				if index++; index > applied && len(inv.entries[string(entryKey(id, index, run.Term))]) == 0 {
					return true
				}
			}
		}
	}
	return false
}

// check returns ErrUnreadable unless the Raft state and all range states were found.
func (inv *inventory) check() error {
	if inv.raft.GetIdentity() == nil || inv.numbers[formatPrefix] == 0 {
		return fmt.Errorf("%w: %s has lost its identity and Raft state", ErrUnreadable, storeName)
	}
	if !inv.hasAllRanges() {
		return fmt.Errorf("%w: %s has lost the state of a range", ErrUnreadable, storeName)
	}
	return nil
}

func (inv *inventory) hasAllRanges() bool {
	sum, ok := inv.numbers[manifestPrefix]
	return ok && sum == manifestOf(inv.rangeRows)
}

// addsUp reports whether each range has just the records that its state counts (A7).
func (inv *inventory) addsUp() bool {
	return inv.check() == nil && !slices.ContainsFunc(inv.bySpan, func(r *loadedRange) bool { return r.found != Tally{r.Versions, r.Sum} })
}

func (inv *inventory) visit(key, value []byte) error {
	if holdsRecord(key) {
		inv.recent.add(len(value))
		return inv.visitRecord(key, value)
	}
	if holdsIndex(key) {
		inv.visitIndexRow(key, value)
		return nil
	}
	body, ok := verifyRow(key, value)
	if key[0] == entryPrefix { // A damaged entry is harmless if it was applied, which is checked later.
		inv.entries[string(key)] = bytes.Clone(body)
		return nil
	}
	if !ok {
		return fmt.Errorf("%w: key %q fails its checksum", errBadPage, key)
	}
	switch key[0] {
	case formatPrefix, manifestPrefix, serialPrefix:
		inv.numbers[key[0]] = le.Uint64(body)
	case checkpointPrefix:
		inv.raft = new(wire.StoredRaft)
		return unmarshal(body, inv.raft)
	case deleteListPrefix:
		if inv.nextList = binary.BigEndian.Uint64(key[1:]) + 1; inv.salvaged {
			for _, at := range appendLocations(nil, body) {
				inv.removed[at] = true
			}
		}
	case countersPrefix:
		inv.counters = new(wire.StoredCounters)
		return unmarshal(body, inv.counters)
	case treePrefix:
		tree := new(wire.StoredTree)
		inv.trees[binary.BigEndian.Uint64(key[1:])] = tree
		return unmarshal(body, tree)
	case rangePrefix:
		r := &loadedRange{StoredRange: new(wire.StoredRange)}
		if err := unmarshal(body, r.StoredRange); err != nil {
			return err
		}
		id := r.State.Desc.ID()
		inv.ranges[id], inv.rangeRows[id] = r, write{bytes.Clone(key), bytes.Clone(value)}
		inv.bySpan = slices.Insert(inv.bySpan, inv.startingAfter(r.State.Desc.Start), r)
	}
	return nil
}

// visitIndexRow notes an index page or a row of the tail. It skips a damaged row: loadIndex then finds wrong totals, and fails.
func (inv *inventory) visitIndexRow(key, value []byte) {
	if key[0] == pagePrefix {
		inv.nextPage, inv.pageBytes = mst.PageID(binary.BigEndian.Uint64(key[1:]))+1, inv.pageBytes+rowSize(key, value)
		return
	}
	body, _ := verifyRow(key, bytes.Clone(value))
	if serial := binary.BigEndian.Uint64(key[1:]); serial <= inv.counters.GetIndexCheckpoint() || serial > inv.numbers[serialPrefix] {
		body = nil
	}
	for _, edits := range decodeEdits(body) {
		inv.tail[edits.id] = append(inv.tail[edits.id], edits)
	}
	// The number of edits is estimated from their size, to spare decoding them.
	const shortestEdit = 24
	inv.tailKeys = append(inv.tailKeys, bytes.Clone(key))
	inv.tailSize.bytes, inv.tailSize.edits = inv.tailSize.bytes+len(body), inv.tailSize.edits+len(body)/shortestEdit
}

func unmarshal(body []byte, m proto.Message) error {
	if err := proto.Unmarshal(body, m); err != nil {
		return errors.Join(ErrUnreadable, err)
	}
	return nil
}

func (inv *inventory) startingAfter(key []byte) int {
	return sort.Search(len(inv.bySpan), func(i int) bool { return bytes.Compare(inv.bySpan[i].State.Desc.Start, key) > 0 })
}

// visitRecord checks a record without reading its value.
func (inv *inventory) visitRecord(key []byte, r Record) error {
	if !storedWhole(key, r) || !r.headerIntact() {
		return fmt.Errorf("%w: the record at %x cannot be identified", errBadPage, key)
	}
	if at := r.location(); !inv.salvaged || inv.removed[at] {
		return nil
	} else if owner := inv.owner(r); owner == nil {
		inv.ownerless++
	} else {
		owner.found.Versions++
		owner.found.Sum += at.digest
	}
	return nil
}

func (inv *inventory) owner(r Record) *loadedRange {
	if !r.isKV() {
		return inv.ranges[wire.RangeID(r.location().major)]
	}
	key := r.key()[len(KVPrefix):]
	if i := inv.startingAfter(key) - 1; i >= 0 && inv.bySpan[i].State.Desc.Contains(key) {
		return inv.bySpan[i]
	}
	return nil
}
