package storage

import (
	"slices"
	"time"
)

const (
	deleteListSize = 4096 // records in one delete list
	// One commit purges at most so many records, and rewrites at most so much around them.
	purgeRecords = 8 * deleteListSize
	purgeBytes   = 16 << 20
)

// deleteList names records that are on disk but not live: removed ones, which older views may
// still read, and staged ones. The commit that removes or stages a record also stores its list, so
// the record does not become live after a crash.
type deleteList struct {
	id      uint64
	serial  uint64 // views from this serial number on need none of the records
	updated time.Time
	records []location // may include some that were cancelled, or moved to a later list
	dirty   bool       // differs from what is stored
}

// deferredDeletes tracks the records that are not live, and decides when they are purged from disk.
type deferredDeletes struct {
	lists  []*deleteList // oldest first
	listed map[location]*deleteList
	nextID uint64
	open   *deleteList // takes records until the next commit
	// The first purging lists are being purged, and queue holds their remaining records.
	purging int
	queue   []location
}

// horizon is the newest serial number and time that a list may have and still be purged.
type horizon struct {
	serial uint64
	time   time.Time
}

func (d *deferredDeletes) cancel(at location) {
	if l := d.listed[at]; l != nil {
		l.dirty = true
		delete(d.listed, at)
	}
}

func (d *deferredDeletes) schedule(at location, serial uint64, now time.Time) {
	d.cancel(at)
	if d.open == nil || len(d.open.records) == deleteListSize {
		d.open = d.addList(d.nextID, nil)
		d.open.dirty = true
	}
	l := d.open
	l.records, l.serial, l.updated = append(l.records, at), serial, now
	d.listed[at] = l
}

func (d *deferredDeletes) addList(id uint64, records []location) *deleteList {
	l := &deleteList{id: id, records: records}
	d.lists, d.nextID = append(d.lists, l), id+1
	if d.listed == nil {
		d.listed = map[location]*deleteList{}
	}
	for _, at := range records {
		d.listed[at] = l
	}
	return l
}

func (d *deferredDeletes) contains(at location) bool { return d.listed[at] != nil }

// nextPurge returns the records to purge next, in file order, so that each page is rewritten once.
// It starts on further lists only when the current ones are finished.
func (d *deferredDeletes) nextPurge(h horizon) []location {
	if d.purging > 0 {
		return d.queue
	}
	for _, l := range d.lists {
		if !l.dueBy(h) {
			break
		}
		d.purging, d.queue = d.purging+1, append(d.queue, l.records...)
	}
	slices.SortFunc(d.queue, location.compare)
	return d.queue
}

// anyDue reports whether there is a list to purge.
func (d *deferredDeletes) anyDue(h horizon) bool {
	return d.purging > 0 || len(d.lists) > 0 && d.lists[0].dueBy(h)
}

// A dirty list waits one commit, so that no commit both writes and deletes a record.
func (l *deleteList) dueBy(h horizon) bool {
	return !l.dirty && l.serial <= h.serial && !l.updated.After(h.time)
}

// plan adds to b the deletes of the first purged records in the queue, and the writes of the dirty
// lists. The lists being purged are deleted together with their last record.
func (d *deferredDeletes) plan(b stateBatch, purged int) stateBatch {
	keys := make([]byte, 0, purged*locationSize)
	for _, at := range d.queue[:purged] {
		if l := d.listed[at]; l != nil && l.id <= d.lists[d.purging-1].id {
			keys = at.appendTo(keys)
			b = append(b, write{key: keys[len(keys)-locationSize:]})
		}
	}
	for i, l := range d.lists {
		if i < d.purging && purged == len(d.queue) {
			b = append(b, write{key: diskKey(deleteListPrefix, l.id)})
		} else if l.dirty {
			l.records = slices.DeleteFunc(l.records, func(at location) bool { return d.listed[at] != l })
			body := make([]byte, 0, len(l.records)*locationSize)
			for _, at := range l.records {
				body = at.appendTo(body)
			}
			b = append(b, checksummedRow(diskKey(deleteListPrefix, l.id), body))
		}
	}
	return b
}

// committed notes that the writes of plan are durable. A purged record stays in listed while a
// stored list names it, so that writing it again also updates that list.
func (d *deferredDeletes) committed(purged int) {
	if d.queue = d.queue[purged:]; len(d.queue) == 0 {
		for _, l := range d.lists[:d.purging] {
			for _, at := range l.records {
				if d.listed[at] == l {
					delete(d.listed, at)
				}
			}
		}
		d.lists, d.purging, d.queue = slices.Delete(d.lists, 0, d.purging), 0, nil
	}
	d.open = nil
	d.setDirty(false)
	if len(d.lists) == 0 {
		d.listed = nil // A map never shrinks.
	}
}

// purgeCount returns how many of the records one commit can purge within a budget of bytes.
// Deleting a record copies the rest of its page to a new one, in memory and on disk.
func purgeCount(file snapshot, records []location, budget int) (n int) {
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
			budget += len(value)
		}
		return nil
	})
	if err != nil {
		return min(n+1, len(records)) // The commit finds the same damage, and starts a salvage.
	}
	return n
}

func (d *deferredDeletes) setDirty(dirty bool) {
	for _, l := range d.lists {
		l.dirty = dirty
	}
}
