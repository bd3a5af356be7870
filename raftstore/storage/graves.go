package storage

import (
	"slices"
	"time"
)

const (
	graveSize = 4096          // records in one grave
	purgeSize = 8 * graveSize // records purged by one commit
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

// due returns how many of the oldest graves the next commit may purge. A dirty
// one waits a commit, so that no record is both written and deleted by one.
func (y *graveyard) due(h horizon) (n int) {
	records := 0
	for _, g := range y.graves {
		if records += len(g.records); records > purgeSize || g.dirty || g.serial > h.serial || g.dug.After(h.time) {
			break
		}
		n++
	}
	return n
}

// plan adds to b the writes that purge the oldest graves and store the dirty ones.
func (y *graveyard) plan(b stateBatch, purged int) stateBatch {
	for i, g := range y.graves {
		if i >= purged && !g.dirty {
			continue
		}
		g.records = slices.DeleteFunc(g.records, func(at location) bool { return y.buried[at] != g })
		body := make([]byte, 0, len(g.records)*locationSize)
		for _, at := range g.records {
			body = at.appendTo(body)
		}
		key := diskKey(gravePrefix, g.id)
		if i >= purged {
			b = append(b, sealed(key, body))
			continue
		}
		b = append(b, write{key: key})
		for record := range slices.Chunk(body, locationSize) {
			b = append(b, write{key: record})
		}
	}
	return b
}

// committed notes that the writes of plan are durable.
func (y *graveyard) committed(purged int) {
	for _, g := range y.graves[:purged] {
		for _, at := range g.records {
			delete(y.buried, at)
		}
	}
	y.graves, y.open = slices.Delete(y.graves, 0, purged), nil
	y.setDirty(false)
	if len(y.graves) == 0 {
		y.buried = nil // A map never shrinks.
	}
}

func (y *graveyard) setDirty(dirty bool) {
	for _, g := range y.graves {
		g.dirty = dirty
	}
}
