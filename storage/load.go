package storage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sort"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

type loadedRange struct {
	*wire.StoredRange
	index *mst.Builder // nil if the inventory only counts
	found Tally
}

// inventory is what one pass over the store's file finds.
type inventory struct {
	numbers   map[byte]uint64 // the format, manifest and serial number, by prefix
	raft      *wire.StoredRaft
	entries   map[string][]byte
	ranges    map[wire.RangeID]*loadedRange
	bySpan    []*loadedRange
	rangeRows map[wire.RangeID]write
	deletes   deferredDeletes
	ownerless []change
	indexed   bool
	recent    recentSizes
}

func newInventory(indexed bool) *inventory {
	return &inventory{
		numbers: map[byte]uint64{}, entries: map[string][]byte{},
		ranges: map[wire.RangeID]*loadedRange{}, rangeRows: map[wire.RangeID]write{}, indexed: indexed,
	}
}

// load reads and checks a whole file. If the file is damaged, the caller should salvage it.
func load(f *file) (*inventory, error) {
	// Check the format first: a file from a later version could look damaged.
	if err := checkFormat(f.format()); err != nil {
		return nil, err
	}
	inv, corrector := newInventory(true), newCorrector()
	err := f.audit(func(key, value []byte) error {
		if err := inv.visit(key, value); err != nil {
			return err
		}
		// A range cannot start without its records outside KV, and may have no other replica to repair
		// them from. So start a salvage if that would correct one.
		if r := Record(value); key[0] == recordPrefix && !r.intact() && corrector.correctValue(slices.Clone(r)) {
			return fmt.Errorf("%w: a bit has flipped in the record at %x", errBadPage, key)
		}
		return nil
	})
	if err == nil && inv.lacksUnappliedEntry() {
		err = fmt.Errorf("%w: an entry that was not applied fails its checksum", errBadPage)
	}
	return inv, err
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
		var records []location
		for at := range slices.Chunk(body, locationSize) {
			records = append(records, parseLocation(at))
		}
		inv.deletes.addList(binary.BigEndian.Uint64(key[1:]), records)
	case rangePrefix:
		r := &loadedRange{StoredRange: new(wire.StoredRange)}
		if err := unmarshal(body, r.StoredRange); err != nil {
			return err
		}
		if inv.indexed {
			r.index = mst.NewBuilder(r.TreeSeed)
		}
		id := r.State.Desc.ID()
		inv.ranges[id], inv.rangeRows[id] = r, write{bytes.Clone(key), bytes.Clone(value)}
		inv.bySpan = slices.Insert(inv.bySpan, inv.startingAfter(r.State.Desc.Start), r)
	}
	return nil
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

// visitRecord indexes a record without reading its value.
func (inv *inventory) visitRecord(key []byte, r Record) error {
	if !storedWhole(key, r) || !r.headerIntact() {
		return fmt.Errorf("%w: the record at %x cannot be identified", errBadPage, key)
	}
	at := r.location()
	if inv.deletes.contains(at) {
		return nil
	}
	owner := inv.owner(r)
	if owner == nil {
		inv.ownerless = append(inv.ownerless, change{at: at})
		return nil
	}
	owner.found.Versions++
	owner.found.Sum += at.digest
	if inv.indexed {
		owner.index.Add(r.key(), r.version())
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
