package storage

import (
	"bytes"
	"errors"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/wire"
)

// salvageScanner finds the live rows of a damaged file.
//
// A checksum shows that a row is intact, but not that it is live: free pages hold stale copies,
// removed records among them. The tree and the freelist each say which pages are in use, and one
// fault cannot damage both. So the file is read once by each, and the ranges' stored tallies tell
// which result is right (A7).
type salvageScanner struct {
	snapshot
	free        []bool // by page ID; all false if the freelist is malformed
	hasFreelist bool
	bits        *corrector
	raw         rawScanner
	irregular   map[uint64]run // caches the runs that needed a correction or a raw scan, by first page
	readFailed  bool
}

// run is what some adjacent pages hold.
type run struct {
	pages   uint64
	rows    []write
	leaf    page   // the page itself, if it is a sound leaf that holds exactly rows
	damaged []byte // a copy of the pages, unless all that they hold is in rows
}

// salvageScan returns what can be read in the file.
func (f *file) salvageScan() (*salvageResult, error) {
	info, err := f.handle.Stat()
	if err != nil {
		return nil, err
	}
	pages := (uint64(info.Size()) + pageSize - 1) / pageSize
	if f.root != 0 {
		pages = min(pages, f.pages)
	}
	end := min(pages, uint64(len(f.mapping)/pageSize)) * pageSize
	return snapshot{meta: f.meta, data: f.mapping[:end:end]}.salvageScan()
}

// salvageScan also works on a snapshot with a zero meta, for a file that has lost both meta pages.
func (s snapshot) salvageScan() (best *salvageResult, err error) {
	sc := &salvageScanner{snapshot: s, bits: newCorrector(), raw: newRawScanner(), irregular: map[uint64]run{}}
	sc.readFreelist()
	err = guard(func() (err error) {
		best, err = sc.choose()
		return err
	})
	if err != nil {
		return nil, err
	}
	best.uncertain = best.uncertain || sc.readFailed || s.root == 0
	return best, nil
}

// choose returns the best reading of the file.
func (sc *salvageScanner) choose() (*salvageResult, error) {
	byTree, reached, err := sc.readBestTree()
	if err != nil {
		return nil, err
	}
	best := byTree
	var byList *salvageResult
	if sc.hasFreelist {
		byList = sc.read(func(id uint64) bool { return !sc.free[id] })
		if err := byList.summarize(); err != nil {
			return nil, err
		}
		if byList.betterThan(byTree) {
			best = byList
		}
	}
	if best.addsUp {
		return best, nil
	}
	// Some rows are lost. Stale copies of their pages may make up for them.
	withStale := &salvageResult{rows: rowSet{leaves: slices.Clone(byTree.rows.leaves), others: slices.Clone(byTree.rows.others)}, damaged: byTree.damaged}
	sc.addUnreached(&withStale.rows, reached)
	if err := withStale.summarize(); err != nil || withStale.addsUp {
		return withStale, err
	}
	// The stale copies did not help. If the freelist agrees with what is left of the tree, prefer it,
	// since it excludes removed records.
	if byList != nil && !sc.anyFree(reached) {
		return byList, nil
	}
	withStale.uncertain = true
	return withStale, nil
}

func (sc *salvageScanner) anyFree(pages []bool) bool {
	for id, free := range sc.free {
		if free && pages[id] {
			return true
		}
	}
	return false
}

// try runs read under guard, retries it after an I/O error, and reports whether it succeeded.
func (sc *salvageScanner) try(read func() error) bool {
	err := guard(read)
	for i := 1; i < readAttempts && errors.Is(err, errReadFailed); i++ {
		err = guard(read)
	}
	sc.readFailed = sc.readFailed || errors.Is(err, errReadFailed)
	return err == nil
}

// page also accepts a page whose ID is damaged, if its layout is sound.
func (sc *salvageScanner) page(id uint64) (page, error) {
	if p := sc.pageAt(id); p != nil && p.ID() != id && p.Packed(pageSize) {
		return p, nil
	}
	return sc.snapshot.page(id)
}

func (sc *salvageScanner) pageCount() uint64 { return uint64(len(sc.data) / pageSize) }

// readFreelist trusts only a list that is as bbolt writes it: IDs that rise, and then zeros. A list that has lost an ID would pass a stale
// page off as live.
func (sc *salvageScanner) readFreelist() {
	sc.free = make([]bool, sc.pageCount())
	sc.hasFreelist = sc.try(func() error {
		_, ids, err := sc.snapshot.free()
		if err != nil {
			return err
		}
		if rest := ids[len(ids):cap(ids)]; len(bytes.TrimLeft(rest, "\x00")) > 0 {
			return errBadPage
		}
		previous := uint64(1)
		for id := range slices.Chunk(ids, 8) {
			id := boltfile.PageID(id)
			if id <= previous || id >= sc.pages {
				return errBadPage
			}
			if previous = id; id < sc.pageCount() { // The file may be cut short.
				sc.free[id] = true
			}
		}
		return nil
	})
	if !sc.hasFreelist {
		clear(sc.free)
	}
}

// readBestTree reads the pages that the root leads to, and says which those are.
func (sc *salvageScanner) readBestTree() (best *salvageResult, reached []bool, _ error) {
	for _, root := range sc.roots() {
		met := make([]bool, sc.pageCount())
		sc.reach(root, 0, met)
		r := sc.read(func(id uint64) bool { return met[id] })
		if err := r.summarize(); err != nil {
			return nil, nil, err
		}
		if best == nil || r.betterThan(best) {
			best, reached, sc.root = r, met, root
		}
	}
	return best, reached, nil
}

// roots returns the root that the meta page names. With no meta page, it returns the candidates that lead to the newest state.
func (sc *salvageScanner) roots() []uint64 {
	roots := []uint64{sc.root}
	if sc.root != 0 {
		return roots
	}
	var newest []uint64
	for id := range sc.pageCount() {
		var age []uint64
		if s := (snapshot{meta: meta{root: id}, data: sc.data}); sc.try(func() error {
			serial, stateErr := s.get(stateBucket, diskKey(serialPrefix))
			checkpoint, raftErr := s.get(raftBucket, diskKey(checkpointPrefix))
			age = []uint64{recencyOf(write{diskKey(serialPrefix), serial}), recencyOf(write{diskKey(checkpointPrefix), checkpoint})}
			return errors.Join(stateErr, raftErr)
		}) {
			if order := slices.Compare(age, newest); order > 0 {
				roots, newest = []uint64{id}, age
			} else if order == 0 {
				roots = append(roots, id)
			}
		}
	}
	return roots
}

// recencyOf returns a number that rises with each new serial number or checkpoint, and 0 for any other row.
func recencyOf(w write) uint64 {
	if len(w.key) != 1 {
		return 0
	}
	body, ok := verifyRow(w.key, w.value)
	var raft wire.StoredRaft
	switch {
	case ok && w.key[0] == serialPrefix:
		return le.Uint64(body) + 1
	case ok && w.key[0] == checkpointPrefix && unmarshal(body, &raft) == nil:
		return raft.Sequence + 1
	}
	return 0
}

// reach marks a page and all pages below it, without checking their keys.
func (sc *salvageScanner) reach(id uint64, depth int, met []bool) {
	if id < 2 || id >= sc.pageCount() || met[id] || depth > boltfile.MaxDepth {
		return
	}
	met[id] = true
	sc.try(func() error {
		p, err := sc.page(id)
		for i := 0; err == nil && i < p.Count(); i++ {
			if p.IsBranch() {
				sc.reach(p.Child(i), depth+1, met)
			} else if isRoot(p) && p.Inline(i) == nil {
				sc.reach(p.BucketRoot(i), depth+1, met)
			}
		}
		return err
	})
}

// read collects what the chosen pages hold.
func (sc *salvageScanner) read(chosen func(id uint64) bool) *salvageResult {
	r := &salvageResult{damaged: map[uint64][]byte{}}
	for id := uint64(2); id < sc.pageCount(); id++ {
		if chosen(id) {
			run := sc.runAt(id)
			if r.rows.add(run); run.damaged != nil {
				r.damaged[id] = run.damaged
			}
			id += run.pages - 1
		}
	}
	return r
}

// addUnreached adds rows from the pages that the tree does not reach, for keys whose leaf is
// damaged or missing. Rows that change over time, such as range states, are taken only from the
// page with the newest serial number or the newest checkpoint.
func (sc *salvageScanner) addUnreached(rows *rowSet, reached []bool) {
	newest, ages := map[byte][]write{}, map[byte]uint64{}
	for id := uint64(2); id < sc.pageCount(); id++ {
		if reached[id] || sc.free[id] && !sc.hasHeader(id) {
			continue
		}
		found := sc.runAt(id)
		kept := run{leaf: found.leaf}
		for _, w := range found.rows {
			prefix := w.key[0]
			if age := recencyOf(w); age > ages[prefix] {
				newest[prefix], ages[prefix] = found.rows, age
			}
			if (holdsRecord(w.key) || holdsIndex(w.key) || prefix == entryPrefix || prefix == formatPrefix) && !sc.hasIntactLeaf(w.key) {
				kept.rows = append(kept.rows, w)
			} else {
				kept.leaf = nil
			}
		}
		if rows.add(kept); !sc.free[id] { // The overflow of a free page may have been used again.
			id += found.pages - 1
		}
	}
	for prefix, page := range newest {
		for _, w := range page {
			if inRaftBucket(w.key) == (prefix == checkpointPrefix) && !sc.hasIntactLeaf(w.key) {
				rows.others = append(rows.others, w)
			}
		}
	}
}

// hasIntactLeaf reports whether the tree leads to a sound leaf where key is or would be.
func (sc *salvageScanner) hasIntactLeaf(key []byte) bool {
	bucket := stateBucket
	if inRaftBucket(key) {
		bucket = raftBucket
	}
	return sc.try(func() error {
		leaf, _, err := sc.find(bucket, key)
		if err == nil && (sc.irregular[leaf.ID()].damaged != nil || leaf.ID() == 0 && sc.irregular[sc.root].damaged != nil) {
			err = errBadPage
		}
		return err
	})
}

func (sc *salvageScanner) hasHeader(id uint64) bool {
	return sc.try(func() error { _, err := sc.page(id); return err })
}

// runAt reads a page with its overflow. It follows the page's table, and searches byte by byte if that may have missed a row.
func (sc *salvageScanner) runAt(id uint64) run {
	r, known := sc.irregular[id]
	if known {
		return r
	}
	corrected := false
	whole := sc.try(func() error {
		r = run{}
		p, err := sc.page(id)
		if err != nil {
			return err
		}
		if id == sc.freelist && sc.hasFreelist {
			_, ids, err := sc.snapshot.free()
			r.pages = uint64(len(ids)+boltfile.PageHeaderSize+pageSize-1) / pageSize
			return err
		}
		r.pages = uint64(len(p) / pageSize)
		if err := sc.readTable(p, &r.rows, &corrected); err != nil {
			return err
		}
		if p.IsLeaf() && !isRoot(p) && !corrected {
			r.leaf = p
		}
		return nil
	})
	if !whole {
		for r.pages = 1; id+r.pages < sc.pageCount() && sc.free[id+r.pages] == sc.free[id] && !sc.hasHeader(id+r.pages); {
			r.pages++
		}
		r.damaged = sc.copyPages(id, r.pages)
		r.rows = append(r.rows, sc.raw.scan(r.damaged)...)
	}
	if !whole || corrected {
		sc.irregular[id] = r
	}
	return r
}

// readTable appends the rows that a page's table names. It fails if the page may hold rows that it could not read.
func (sc *salvageScanner) readTable(p page, rows *[]write, corrected *bool) (err error) {
	if !p.Packed(pageSize) {
		return errBadPage
	}
	for i := 0; p.IsLeaf() && i < p.Count(); i++ {
		key, value := p.Key(i), p.Value(i)
		if isRoot(p) {
			if inline := p.Inline(i); inline != nil && (!inline.IsLeaf() || isRoot(inline) || sc.readTable(inline, rows, corrected) != nil) {
				err = errBadPage
			}
		} else if checkRow(key, value) == nil {
			*rows = append(*rows, write{key, value})
		} else if w, ok := sc.bits.correctRow(key, value); ok {
			*rows, *corrected = append(*rows, w), true
		} else {
			err = errBadPage
		}
	}
	return err
}

// diskBlock is the unit in which damaged data is read, so that one failed read loses no more than this.
const diskBlock = 4 << 10

// copyPages returns a copy of count pages, with zeros where the disk cannot read.
func (sc *salvageScanner) copyPages(id, count uint64) []byte {
	pages := make([]byte, count*pageSize)
	for at := uint64(0); at < count*pageSize; at += diskBlock {
		sc.try(func() error { copy(pages[at:at+diskBlock], sc.data[id*pageSize+at:]); return nil })
	}
	return pages
}
