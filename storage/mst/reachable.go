package mst

import (
	"cmp"
	"context"
	"errors"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// Reachable is the set of the pages that some trees use. It takes about two
// bytes a page. The zero value is empty. Has is safe for concurrent use, and Add is not.
type Reachable struct{ pages roaring64.Bitmap }

// Add adds the pages of t. It reads the branches that the set lacks, and only those leaves that have history trees. If a page cannot be
// read, it skips what is below that page, goes on, and returns the first error.
func (r *Reachable) Add(ctx context.Context, t Tree) (first error) {
	var add func(n *node)
	add = func(n *node) {
		// Read the ID once. A checkpoint may assign it at any time, and it must not enter the set without the node's children.
		page := uint64(n.pageID())
		if r.pages.Contains(page) || n.level > 1 && ctx.Err() != nil {
			return
		}
		if n.level > 0 || n.totals.Long > 0 {
			children, err := t.pages.cache.impatient.childrenOf(n)
			// A damaged page counts as reachable, so that its next reader has it repaired instead of finding it purged.
			if first = cmp.Or(first, err); err != nil && !errors.Is(err, ErrDamaged) {
				return
			}
			for _, c := range children {
				add(c.node)
			}
		}
		if page != 0 {
			r.pages.Add(page)
		}
	}
	if t.root != nil {
		add(t.root)
	}
	return cmp.Or(ctx.Err(), first)
}

func (r *pageReader) childrenOf(n *node) (_ []child, err error) {
	defer r.catch(&err)
	return r.load(n, once).children, nil
}

// Has reports whether one of the trees uses a page.
func (r *Reachable) Has(page PageID) bool { return r.pages.Contains(uint64(page)) }
