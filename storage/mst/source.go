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
func (t Tree) Nodes(_ context.Context, refs []Ref) ([]Node, error) {
	var nodes []Node
	room := maxReplyBytes
	for _, ref := range refs {
		n := t.resolve(ref.Path)
		if n == nil || uint64(ref.Skip) >= uint64(len(n.entries)) {
			return nil, fmt.Errorf("%w: request for a node that the tree lacks", ErrMalformed)
		}
		i := int(ref.Skip)
		entries := make([]Entry, 0, len(n.entries)-i)
		for ; i < len(n.entries) && room > 0; i++ {
			entries = append(entries, n.export(i))
			room -= len(n.key(i)) + entryOverhead
		}
		nodes = append(nodes, Node{Level: n.level, Entries: entries, More: i < len(n.entries)})
		if room <= 0 {
			break
		}
	}
	return nodes, nil
}

func (t Tree) resolve(path []uint32) *node {
	n := t.root
	for _, i := range path {
		if n == nil || n.level == 0 || uint64(i) >= uint64(len(n.entries)) {
			return nil
		}
		n = n.child(int(i))
	}
	return n
}
