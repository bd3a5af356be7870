package storage

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// foundRecord is a record's header, as a scan of the file finds it.
type foundRecord struct {
	key     string
	version mst.Version
	at      location
}

// belongsTo reports whether the record is one of the range that d describes.
func (r foundRecord) belongsTo(d *wire.Descriptor) bool {
	if r.at.prefix == recordPrefix {
		return wire.RangeID(r.at.major) == d.ID()
	}
	return d.Contains([]byte(r.key[len(KVPrefix):]))
}

// scanLiveRecords visits the wanted records that no delete list names. It reads them in parts, and sorts each part by key so that inserts
// touch few pages. Its memory grows only with the delete lists. wanted must not block. progress may; it is given the number of bytes read
// since its last call.
func (e *Engine) scanLiveRecords(ctx context.Context, wanted func(Record) bool, visit func(foundRecord) error, progress func(bytes int)) error {
	var listed []location
	err := e.scanRows(ctx, deleteListPrefix, deleteListPrefix+1, checkStoredRow, nil, func(_, value []byte) {
		listed = appendLocations(listed, value[checksumSize:])
	})
	if err != nil {
		return err
	}
	slices.SortFunc(listed, location.compare)
	var part []foundRecord
	size, partSize := 0, int(min(max(e.cache.Stats().Budget/4, 4<<20), 256<<20))
	visitPart := func() (err error) {
		slices.SortFunc(part, func(a, b foundRecord) int { return cmp.Or(strings.Compare(a.key, b.key), a.version.Compare(b.version)) })
		for i := 0; i < len(part) && err == nil; i++ {
			err = visit(part[i])
		}
		part, size = part[:0], 0
		return err
	}
	err = e.scanRows(ctx, recordPrefix, versionPrefix+1, checkStoredRow, func(bytes int) error {
		if progress(bytes); size < partSize {
			return nil
		}
		return visitPart()
	}, func(_, value []byte) {
		const overhead = 128
		r := Record(value)
		if _, removed := slices.BinarySearchFunc(listed, r.location(), location.compare); !removed && wanted(r) {
			part, size = append(part, foundRecord{string(r.key()), r.version(), r.location()}), size+overhead+len(r.key())
		}
	})
	if err != nil {
		return err
	}
	return visitPart()
}

// rebuildIndexes builds the indexes of ranges from their records. That is also how a directory of format 1, or a restored one, gets its
// first. p keeps the new pages until they are part of a view. stray, if set, is given each record that belongs to none of the ranges.
func (e *Engine) rebuildIndexes(ctx context.Context, ranges []*wire.StoredRange, p *pin, stray func(foundRecord) error) ([]index, error) {
	builders := make([]*treeBuilder, len(ranges))
	for i, r := range ranges {
		builders[i] = e.newTreeBuilder(r.TreeSeed, p)
	}
	last := 0
	err := e.scanLiveRecords(ctx, func(Record) bool { return true }, func(r foundRecord) error {
		// Records come sorted by key, so most belong to the same range as the one before.
		if last >= len(ranges) || !r.belongsTo(ranges[last].State.Desc) {
			owner := slices.IndexFunc(ranges, func(s *wire.StoredRange) bool { return r.belongsTo(s.State.Desc) })
			if owner < 0 && stray != nil {
				return stray(r)
			} else if owner < 0 {
				return nil
			}
			last = owner
		}
		builders[last].editor.Insert(r.key, r.version)
		return builders[last].added()
	}, newProgressLog(e.log, "building the index from the records", e.file).add)
	indexes := make([]index, len(ranges))
	for i := 0; i < len(ranges) && err == nil; i++ {
		indexes[i], err = e.finishIndex(builders[i], p)
	}
	return indexes, err
}

// finishIndex returns the index of the keys that b has been given.
func (e *Engine) finishIndex(b *treeBuilder, p *pin) (index, error) {
	keys, err := b.finish()
	if err != nil {
		return index{}, err
	}
	x, err := e.indexOf(keys.Impatient(), p)
	x.keys = keys
	return x, err
}
