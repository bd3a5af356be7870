package storage

import (
	"slices"
	"time"
)

const (
	graveSize = 4096 // records in one grave
	// One commit purges at most so many records, and rewrites at most so much around them.
	purgeRecords = 8 * graveSize
	purgeBytes   = 16 << 20
)

// grave lists records that are on disk but not live: removed ones, which older
// views may still read, and staged ones. It is stored by the commit that makes
// them so, and keeps them from coming back after a crash.
type grave struct {
	id      uint64
	serial  uint64 // views from this serial number on need none of the records
	dug     time.Time
	records []location // some may since have been revived, or buried elsewhere
	dirty   bool       // differs from what is stored
}

// graveyard decides when records that are not live leave the disk.
type graveyard struct {
	graves []*grave // oldest first
	buried map[location]*grave
	nextID uint64
	open   *grave // takes records until the next commit
	// The oldest doomed graves are being purged, and queue is what is left of them.
	doomed int
	queue  []location
}

// horizon says which graves nobody needs.
type horizon struct {
	serial uint64
	time   time.Time
}

func (y *graveyard) revive(at location) {
	if g := y.buried[at]; g != nil {
		g.dirty = true
		delete(y.buried, at)
	}
}

func (y *graveyard) bury(at location, serial uint64, now time.Time) {
	y.revive(at)
	if y.open == nil || len(y.open.records) == graveSize {
		y.open = y.add(y.nextID, nil)
		y.open.dirty = true
	}
	g := y.open
	g.records, g.serial, g.dug = append(g.records, at), serial, now
	y.buried[at] = g
}

func (y *graveyard) add(id uint64, records []location) *grave {
	g := &grave{id: id, records: records}
	y.graves, y.nextID = append(y.graves, g), id+1
	if y.buried == nil {
		y.buried = map[location]*grave{}
	}
	for _, at := range records {
		y.buried[at] = g
	}
	return g
}

func (y *graveyard) holds(at location) bool { return y.buried[at] != nil }

// doom returns the records to purge next, in the order of the file, so that
// each page is rewritten once. It takes up more graves when the last are gone.
func (y *graveyard) doom(h horizon) []location {
	if y.doomed > 0 {
		return y.queue
	}
	for _, g := range y.graves {
		if !g.dueBy(h) {
			break
		}
		y.doomed, y.queue = y.doomed+1, append(y.queue, g.records...)
	}
	slices.SortFunc(y.queue, location.compare)
	return y.queue
}

// anyDue reports whether there is a grave to purge.
func (y *graveyard) anyDue(h horizon) bool {
	return y.doomed > 0 || len(y.graves) > 0 && y.graves[0].dueBy(h)
}

// A dirty grave waits a commit, so that no record is both written and deleted by one.
func (g *grave) dueBy(h horizon) bool {
	return !g.dirty && g.serial <= h.serial && !g.dug.After(h.time)
}

// plan adds to b the writes that purge the first records that are due, and
// store the dirty graves. The doomed graves go with their last record.
func (y *graveyard) plan(b stateBatch, purged int) stateBatch {
	keys := make([]byte, 0, purged*locationSize)
	for _, at := range y.queue[:purged] {
		if g := y.buried[at]; g != nil && g.id <= y.graves[y.doomed-1].id {
			keys = at.appendTo(keys)
			b = append(b, write{key: keys[len(keys)-locationSize:]})
		}
	}
	for i, g := range y.graves {
		if i < y.doomed && purged == len(y.queue) {
			b = append(b, write{key: diskKey(gravePrefix, g.id)})
		} else if g.dirty {
			g.records = slices.DeleteFunc(g.records, func(at location) bool { return y.buried[at] != g })
			body := make([]byte, 0, len(g.records)*locationSize)
			for _, at := range g.records {
				body = at.appendTo(body)
			}
			b = append(b, sealed(diskKey(gravePrefix, g.id), body))
		}
	}
	return b
}

// committed notes that the writes of plan are durable. A purged record stays
// in buried while a stored grave lists it, in case it is written again.
func (y *graveyard) committed(purged int) {
	if y.queue = y.queue[purged:]; len(y.queue) == 0 {
		for _, g := range y.graves[:y.doomed] {
			for _, at := range g.records {
				if y.buried[at] == g {
					delete(y.buried, at)
				}
			}
		}
		y.graves, y.doomed, y.queue = slices.Delete(y.graves, 0, y.doomed), 0, nil
	}
	y.open = nil
	y.setDirty(false)
	if len(y.graves) == 0 {
		y.buried = nil // A map never shrinks.
	}
}

// affordable returns how many of the records one commit can purge. Deleting a
// record writes what is left of its page to a new one, in memory and on disk.
func affordable(file snapshot, records []location, budget int) (n int) {
	records = records[:min(len(records), purgeRecords)]
	err := guard(func() error {
		var key [locationSize]byte
		var last uint64
		for ; n < len(records); n++ {
			leaf, value, err := file.find(stateBucket, records[n].appendTo(key[:0]))
			if err != nil {
				return err
			}
			if leaf.id() != last {
				if budget < 0 {
					break
				}
				last, budget = leaf.id(), budget-len(leaf)
			}
			budget += len(value)
		}
		return nil
	})
	if err != nil {
		return min(n+1, len(records)) // The commit meets the same damage, and has it salvaged.
	}
	return n
}

func (y *graveyard) setDirty(dirty bool) {
	for _, g := range y.graves {
		g.dirty = dirty
	}
}
