package mst

import (
	"context"
	"errors"
	"fmt"
)

// ErrMalformed reports a request or a reply that no correct peer sends.
var ErrMalformed = errors.New("malformed tree exchange")

const (
	// maxRefs bounds a request.
	maxRefs = 4096
	// maxReplyBytes bounds a reply, which ends with the entry that reaches it.
	maxReplyBytes = 1 << 20
	// entryOverhead is what an entry counts for beside its key.
	entryOverhead = 24
)

// Source serves the nodes of one tree, usually from another machine. A Tree is
// a Source.
type Source interface {
	// Nodes returns the nodes that refs name, in order. To bound its reply it
	// may stop early, even inside a node, but returns at least one entry.
	Nodes(ctx context.Context, refs []Ref) ([]Node, error)
}

// Ref names a node by the way to it.
type Ref struct {
	Path []uint32 // the child to take at each level; empty for the root
	Skip uint32   // entries that an earlier reply held
}

// Node is the entries of a node, in key order.
type Node struct {
	Level   uint8 // 0 for a leaf
	Entries []Entry
	More    bool // the reply ended before the node did
}

// Entry describes an item in a leaf, and a child anywhere else.
type Entry struct {
	Key      string // the item's key, or the lowest in the child
	Versions uint64 // the item's Len
	Sum      uint64 // the item's Sum
	Child    Hash
}

// Nodes implements Source. It returns ErrMalformed for a node that t lacks.
func (t Tree) Nodes(_ context.Context, refs []Ref) (nodes []Node, err error) {
	defer t.pages.catch(&err)
	room := maxReplyBytes
	for _, ref := range refs {
		n := t.resolve(ref.Path)
		if uint64(ref.Skip) >= uint64(len(n.Entries)) {
			return nil, fmt.Errorf("%w: request for a node that the tree lacks", ErrMalformed)
		}
		end := int(ref.Skip)
		for ; end < len(n.Entries) && room > 0; end++ {
			room -= len(n.Entries[end].Key) + entryOverhead
		}
		nodes = append(nodes, Node{Level: n.Level, Entries: n.Entries[ref.Skip:end], More: end < len(n.Entries)})
		if room <= 0 {
			break
		}
	}
	return nodes, nil
}

// resolve returns the node at the end of a path, which has no entries if there is none.
func (t Tree) resolve(path []uint32) (found Node) {
	n := t.root
	if n == nil {
		return found
	}
	for _, i := range path {
		b := t.pages.load(n, lookup)
		if n.level == 0 || uint64(i) >= uint64(len(b.children)) {
			return found
		}
		n = b.children[i].node
	}
	b := t.pages.load(n, scan)
	if found.Level = n.level; n.level == 0 {
		for _, it := range b.unpack(make([]Item, 0, 32), n.first, span{}, nil) {
			found.Entries = append(found.Entries, it.export())
		}
		return found
	}
	for _, c := range b.children {
		found.Entries = append(found.Entries, c.export())
	}
	return found
}
