package mst

import (
	"context"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// Reachable is the set of the pages that some trees use. It takes about two
// bytes a page. The zero value is empty. Has is safe for concurrent use, and Add is not.
type Reachable struct{ pages roaring64.Bitmap }

// Add adds the pages of t. It reads the branches that the set lacks, and leaves only if they have history trees.
func (r *Reachable) Add(ctx context.Context, t Tree) (err error) {
	if t.root == nil {
		return nil
	}
	pages := &t.pages.cache.impatient
	defer pages.catch(&err)
	var add func(n *node)
	add = func(n *node) {
		// A node may get its page at any time. Read once, the ID cannot enter the set without the node's children.
		page := n.page.Load()
		if r.pages.Contains(page) || n.level > 1 && ctx.Err() != nil {
			return
		}
		if n.level > 0 || n.totals.Long > 0 {
			for _, c := range pages.load(n, once).children {
				add(c.node)
			}
		}
		if page != 0 {
			r.pages.Add(page)
		}
	}
	add(t.root)
	return ctx.Err()
}

// Has reports whether one of the trees uses a page. After an error of Add it means nothing.
func (r *Reachable) Has(page PageID) bool { return r.pages.Contains(uint64(page)) }
