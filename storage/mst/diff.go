package mst

import (
	"context"
	"fmt"
	"slices"
)

// maxNodeEntries bounds a node that arrives in pieces. Real nodes hold a few
// dozen entries.
const maxNodeEntries = 1 << 20

// Difference is a key on which two trees disagree. Local is empty if only the remote tree has the key, and Versions is 0 if only the local
// one has.
type Difference struct {
	Key      string
	Local    Item
	Versions uint64 // the remote item's Len
	Sum      uint64 // the remote item's Sum
}

// Diff calls report, in key order, for each key on which t differs from the
// tree that has the given root and is served by remote. It fetches only nodes
// that t lacks, one round trip a level while those are few, and its memory
// does not grow with the difference. Every node is checked against the hash
// that led to it before it is used; a mismatch is ErrMalformed. It returns how many
// entries and roots it compared. report must not return Stop.
func (t Tree) Diff(ctx context.Context, root Hash, remote Source, report func(Difference) error) (comparisons int, err error) {
	d := differ{local: t, remote: remote, report: report, comparisons: 1}
	defer t.pages.catch(&err)
	switch root {
	case t.Root():
	case Hash{}:
		d.todo = []task{{onlyHere: true}}
	default:
		d.todo = []task{{hash: root}}
	}
	for len(d.todo) > 0 {
		if err := ctx.Err(); err != nil {
			return d.comparisons, err
		}
		if err := d.step(ctx); err != nil {
			return d.comparisons, err
		}
	}
	return d.comparisons, nil
}

// task is a span that has yet to be compared.
type task struct {
	span
	onlyHere bool // the remote tree has no key in the span

	// Unless onlyHere is set, these describe the remote node that covers the span.
	path    []uint32
	level   uint8 // unknown for the root
	hash    Hash
	fetched []Entry // the pieces that have arrived
}

type differ struct {
	local       Tree
	remote      Source
	report      func(Difference) error
	comparisons int
	// todo is a stack with the lowest keys on top. Working from the top keeps it
	// short, and keeps all leaves above all other nodes.
	todo []task
}

// step fetches one batch of nodes, and replaces their tasks by their children's.
func (d *differ) step(ctx context.Context) error {
	nodes, err := d.fetch(ctx)
	if err != nil {
		return err
	}
	var next []task
	for len(d.todo) > 0 {
		top := d.todo[len(d.todo)-1]
		if !top.onlyHere && len(nodes) == 0 {
			break
		}
		d.todo = slices.Delete(d.todo, len(d.todo)-1, len(d.todo))
		switch {
		case !top.onlyHere:
			next, err = d.receive(next, top, nodes[0])
			nodes = nodes[1:]
		case len(next) > 0:
			next = append(next, top) // Lower keys are still to be reported.
		default:
			err = d.compareItems(top.span, nil)
		}
		if err != nil {
			return err
		}
	}
	slices.Reverse(next)
	d.todo = append(d.todo, next...)
	return nil
}

func (d *differ) fetch(ctx context.Context) ([]Node, error) {
	var refs []Ref
	for i := len(d.todo) - 1; i >= 0 && len(refs) < maxRefs; i-- {
		if t := &d.todo[i]; !t.onlyHere {
			refs = append(refs, Ref{Path: t.path, Skip: uint32(len(t.fetched))})
		}
	}
	if len(refs) == 0 {
		return nil, nil
	}
	nodes, err := d.remote.Nodes(ctx, refs)
	if err != nil {
		return nil, fmt.Errorf("fetch tree nodes: %w", err)
	}
	if len(nodes) == 0 || len(nodes) > len(refs) {
		return nil, fmt.Errorf("%w: %d nodes in reply to %d requests", ErrMalformed, len(nodes), len(refs))
	}
	if slices.ContainsFunc(nodes[:len(nodes)-1], func(n Node) bool { return n.More }) {
		return nil, fmt.Errorf("%w: reply goes on after an unfinished node", ErrMalformed)
	}
	return nodes, nil
}

// receive compares the node that t asked for, and appends to next what is
// left to do in its span.
func (d *differ) receive(next []task, t task, n Node) ([]task, error) {
	if size := len(t.fetched) + len(n.Entries); len(n.Entries) == 0 || size > maxNodeEntries {
		return nil, fmt.Errorf("%w: node grows by %d entries to %d", ErrMalformed, len(n.Entries), size)
	}
	if n.More {
		t.fetched = append(t.fetched, n.Entries...)
		return append(next, t), nil
	}
	if len(t.fetched) > 0 {
		n.Entries = append(t.fetched, n.Entries...)
	}
	if err := t.check(n); err != nil {
		return nil, err
	}
	if n.Level == 0 {
		return next, d.compareItems(t.span, n.Entries)
	}
	if first := n.Entries[0].Key; t.start < first {
		next = append(next, task{span: span{t.start, first}, onlyHere: true})
	}
	for i, e := range n.Entries {
		s := span{e.Key, t.end}
		if i+1 < len(n.Entries) {
			s.end = n.Entries[i+1].Key
		}
		d.comparisons++
		local, following := d.local.nodeAt(n.Level-1, e.Key)
		switch {
		case local == nil || local.digest() != e.Child:
			path := append(slices.Clip(t.path), uint32(i))
			next = append(next, task{span: s, path: path, level: n.Level - 1, hash: e.Child})
		case following != "" && (s.end == "" || following < s.end):
			next = append(next, task{span: span{following, s.end}, onlyHere: true})
		}
	}
	return next, nil
}

// check reports whether n is the node that t asked for.
func (t task) check(n Node) error {
	isRoot := len(t.path) == 0
	if n.Level > maxLevel || !isRoot && (n.Level != t.level || n.Entries[0].Key != t.start) {
		return fmt.Errorf("%w: node is not where its parent puts it", ErrMalformed)
	}
	for i, e := range n.Entries {
		if i > 0 && e.Key <= n.Entries[i-1].Key || t.end != "" && e.Key >= t.end {
			return fmt.Errorf("%w: keys out of order", ErrMalformed)
		}
		if n.Level == 0 && e.Versions == 0 {
			return fmt.Errorf("%w: key without versions", ErrMalformed)
		}
	}
	if n.hash() != t.hash {
		return fmt.Errorf("%w: node does not have the hash %v", ErrMalformed, t.hash)
	}
	return nil
}

// compareItems reports how the local items of s differ from remote.
func (d *differ) compareItems(s span, remote []Entry) error {
	err := d.local.Ascend(s.start, s.end, func(it Item) error {
		for ; len(remote) > 0 && remote[0].Key < it.key; remote = remote[1:] {
			if err := d.compare(Item{}, remote[0]); err != nil {
				return err
			}
		}
		there := Entry{Key: it.key}
		if len(remote) > 0 && remote[0].Key == it.key {
			there, remote = remote[0], remote[1:]
		}
		return d.compare(it, there)
	})
	for ; err == nil && len(remote) > 0; remote = remote[1:] {
		err = d.compare(Item{}, remote[0])
	}
	return err
}

func (d *differ) compare(here Item, there Entry) error {
	d.comparisons++
	if uint64(here.Len()) == there.Versions && here.Sum() == there.Sum {
		return nil
	}
	return d.report(Difference{Key: there.Key, Local: here, Versions: there.Versions, Sum: there.Sum})
}

// nodeAt returns the node of a level that starts with key, or nil, and the
// key that starts the next one, or "".
func (v View) nodeAt(level uint8, key string) (n *node, following string) {
	n = v.root
	if n == nil || n.level < level || key < n.first {
		return nil, ""
	}
	for n.level > level {
		b := v.pages.load(n, lookup)
		i, _ := b.find(key)
		if i+1 < len(b.children) {
			following = b.children[i+1].first
		}
		n = b.children[i].node
	}
	if n.first != key {
		return nil, ""
	}
	return n, following
}
