package storage

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

// visitor receives a key and its value, which are valid only during the call.
type visitor func(key, value []byte) error

// errStop ends a scan early.
var errStop = errors.New("stop")

// claims marks the pages that a scan has visited, to detect one that is used twice.
type claims []bool

func (c claims) claim(p page) error {
	if c == nil || p.ID() == 0 { // A bucket inside its parent has no page of its own.
		return nil
	}
	pages := c[p.ID():][:len(p)/pageSize]
	if slices.Contains(pages, true) {
		return fmt.Errorf("%w: page %d is used twice", errBadPage, p.ID())
	}
	for i := range pages {
		pages[i] = true
	}
	return nil
}

// scan visits the keys of both buckets in order, starting at from, until it
// meets damage or visit returns an error. The claims may be nil.
func (s snapshot) scan(from []byte, met claims, visit visitor) error {
	var walk func(p page, b bounds, depth int) error
	walk = func(p page, b bounds, depth int) error {
		if err := errors.Join(checkPage(p, b, depth), met.claim(p)); err != nil {
			return err
		}
		for i := p.Search(from); i < p.Count(); i++ {
			var err error
			var child page
			if !p.IsLeaf() {
				s.load(p.Child(i), sequentialAccess)
				if child, err = s.page(p.Child(i)); err == nil {
					err = walk(child, childBounds(p, i, b), depth+1)
				}
			} else if bytes.Compare(p.Key(i), from) >= 0 {
				err = visit(p.Key(i), p.Value(i))
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return guard(func() error {
		if err := s.checkRoot(); err != nil {
			return err
		}
		border := diskKey(rangePrefix)
		top, err := s.bucket(raftBucket)
		if err != nil {
			return err
		}
		if err := walk(top, bounds{hi: border}, 0); err != nil {
			return err
		}
		if top, err = s.bucket(stateBucket); err != nil {
			return err
		}
		return walk(top, bounds{lo: border}, 0)
	})
}

// audit scans the whole file, and checks that each page is either used once or free.
func (s snapshot) audit(visit visitor) error {
	met := make(claims, len(s.data)/pageSize)
	if err := s.scan(nil, met, visit); err != nil {
		return err
	}
	if err := s.claimUnused(met); err != nil {
		return err
	}
	if uint64(len(met)) != s.pages || slices.Contains(met[2:], false) {
		return fmt.Errorf("%w: some pages are neither used nor free", errBadPage)
	}
	return nil
}

// claimUnused claims the pages that belong to no bucket.
func (s snapshot) claimUnused(met claims) error {
	return guard(func() error {
		list, ids, err := s.free()
		if err != nil {
			return err
		}
		for id := range slices.Chunk(ids, 8) {
			id := boltfile.PageID(id)
			if id < 2 || id >= uint64(len(met)) || met[id] {
				return fmt.Errorf("%w: page %d cannot be free", errBadPage, id)
			}
			met[id] = true
		}
		root, err := s.page(s.root)
		if err != nil {
			return err
		}
		return errors.Join(met.claim(list), met.claim(root))
	})
}
