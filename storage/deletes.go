package storage

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"
)

const (
	deleteListSize = 4096 // records in one delete list
	// purgeWindow is how many records are sorted into file order at once. The more, the fewer times a page is rewritten.
	purgeWindow = 128 * deleteListSize
	// One commit purges at most purgeRecords records, and rewrites at most purgeBytes of pages to do so.
	purgeRecords = 8 * deleteListSize
	purgeBytes   = 16 << 20
)

// deferredDeletes decides when removed records are purged from disk. Until then older views can read them. The commit that removes a record
// also adds it to a numbered delete list in the file, and only a window of the lists is ever in memory (I2). It belongs to the flusher.
type deferredDeletes struct {
	nextList uint64
	// taken is the removals that the next commit lists, and newest says when the last of them was made.
	taken  []location
	newest horizon
	// stored describes the lists in the file, oldest first.
	stored []listGroup

	// purging is the numbers of the lists being purged, and queue is their remaining records, in file order.
	queue   []location
	purging []uint64
}

// listGroup is the delete lists that one commit stored. Their numbers run from the previous group's below up to this one's.
type listGroup struct {
	below uint64
	horizon
}

// horizon says when records were removed. No view with this serial number or a later one needs them.
type horizon struct {
	serial uint64
	time   time.Time
}

func appendLocations(records []location, list []byte) []location {
	for at := range slices.Chunk(list, locationSize) {
		records = append(records, parseLocation(at))
	}
	return records
}

// take notes the removals among changes.
func (d *deferredDeletes) take(batches [][]change, now horizon) {
	// One entry may remove a record outside KV and write the same again. It must not be
	// listed then, or an index that is rebuilt from the records would lack it.
	removed := map[location]bool{}
	for _, changes := range batches {
		for _, c := range changes {
			switch {
			case c.at.prefix == recordPrefix && (c.record == nil || removed[c.at]):
				removed[c.at] = c.record == nil
			case c.record == nil:
				d.taken = append(d.taken, c.at)
			}
		}
	}
	for at, stillRemoved := range removed {
		if stillRemoved {
			d.taken = append(d.taken, at)
		}
	}
	d.newest = now
}

// dueBelow returns the number below which the lists may be purged.
func (d *deferredDeletes) dueBelow(h horizon) (below uint64) {
	for _, g := range d.stored {
		if g.serial > h.serial || g.time.After(h.time) {
			break
		}
		below = g.below
	}
	return below
}

func (d *deferredDeletes) anyDue(h horizon) bool { return len(d.purging) > 0 || d.dueBelow(h) > 0 }
func (d *deferredDeletes) any() bool             { return len(d.purging) > 0 || len(d.stored) > 0 }

// fillQueue reads the next lists that are due, once the queue is finished.
func (d *deferredDeletes) fillQueue(file snapshot, h horizon) error {
	below := d.dueBelow(h)
	if len(d.purging) > 0 || below == 0 {
		return nil
	}
	var queue []location
	var lists []uint64
	err := file.scan(diskKey(deleteListPrefix), nil, func(key, value []byte) error {
		if key[0] != deleteListPrefix {
			return errStop
		}
		if err := checkRow(key, value); err != nil {
			return err
		}
		id := binary.BigEndian.Uint64(key[1:])
		if id >= below {
			return errStop
		}
		if len(queue) >= purgeWindow {
			below = id
			return errStop
		}
		queue, lists = appendLocations(queue, value[checksumSize:]), append(lists, id)
		return nil
	})
	if err != nil && !errors.Is(err, errStop) {
		return err
	}
	slices.SortFunc(queue, location.compare)
	d.queue, d.purging = queue, lists
	d.stored = slices.DeleteFunc(d.stored, func(g listGroup) bool { return g.below <= below })
	return nil
}

// plan adds to b the new lists, and a delete for each of the queue's first n records that is not live. The lists being purged are deleted
// together with their last record.
func (d *deferredDeletes) plan(b stateBatch, n int, live map[location]bool) (_ stateBatch, nextList uint64) {
	keys := make([]byte, 0, n*locationSize)
	for _, at := range d.queue[:n] {
		if !live[at] {
			keys = at.appendTo(keys)
			b = append(b, write{key: keys[len(keys)-locationSize:]})
		}
	}
	if n == len(d.queue) {
		for _, id := range d.purging {
			b = append(b, write{key: diskKey(deleteListPrefix, id)})
		}
	}
	nextList = d.nextList
	for list := range slices.Chunk(d.taken, deleteListSize) {
		body := make([]byte, 0, len(list)*locationSize)
		for _, at := range list {
			body = at.appendTo(body)
		}
		b, nextList = append(b, checksummedRow(diskKey(deleteListPrefix, nextList), body)), nextList+1
	}
	return b, nextList
}

// committed notes that the writes of plan are durable.
func (d *deferredDeletes) committed(n int, nextList uint64) {
	if d.queue = d.queue[n:]; len(d.queue) == 0 {
		d.queue, d.purging = nil, nil
	}
	if nextList > d.nextList {
		d.stored = append(d.stored, listGroup{nextList, d.newest})
	}
	d.taken, d.nextList = nil, nextList
}

// purgeable returns how many of the records one commit can purge within a budget of bytes, and their headers.
// Deleting a record copies the rest of its page to a new one, in memory and on disk.
func purgeable(file snapshot, records []location, budget int) (n int, found []foundRecord) {
	records = records[:min(len(records), purgeRecords)]
	err := guard(func() error {
		var key [locationSize]byte
		var last uint64
		for ; n < len(records); n++ {
			leaf, value, err := file.find(stateBucket, records[n].appendTo(key[:0]))
			if err != nil {
				return err
			}
			if leaf.ID() != last {
				if budget < 0 {
					break
				}
				last, budget = leaf.ID(), budget-len(leaf)
			}
			if budget += len(value); Record(value).headerIntact() {
				found = append(found, foundRecord{string(Record(value).key()), Record(value).version(), records[n]})
			}
		}
		return nil
	})
	if err != nil {
		return min(n+1, len(records)), found // The commit finds the same damage, and starts a salvage.
	}
	return n, found
}
