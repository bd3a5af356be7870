package boltfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
)

const (
	pageSize = 4096
	// A leaf ends once it has leafBytes. Large leaves waste little at their ends,
	// which keeps the bound on the file's size tight. bbolt splits them as it writes.
	leafBytes = 128 << 10
	fanOut    = 1024
)

// Bucket describes a bucket before its rows are known.
type Bucket struct {
	Name string
	// Rows, Bytes and KeySize bound the number of rows, the size of all their
	// keys and values, and the size of one key.
	Rows, Bytes int64
	KeySize     int
	// Fill passes the rows to put in key order. put copies them.
	Fill func(put func(key, value []byte) error) error
}

// BucketOf returns a bucket of rows that are at hand.
func BucketOf(name string, rows map[string][]byte) Bucket {
	b := Bucket{Name: name, Rows: int64(len(rows))}
	for key, value := range rows {
		b.Bytes, b.KeySize = b.Bytes+int64(len(key)+len(value)), max(b.KeySize, len(key))
	}
	b.Fill = func(put func(key, value []byte) error) error {
		for _, key := range slices.Sorted(maps.Keys(rows)) {
			if err := put([]byte(key), rows[key]); err != nil {
				return err
			}
		}
		return nil
	}
	return b
}

// pages returns how many pages the bucket needs at most.
func (b Bucket) pages() int64 {
	level := func(bytes, nodes int64) int64 { return (bytes + nodes*(PageHeaderSize+pageSize-1)) / pageSize }
	bytes := b.Bytes + b.Rows*ElementSize
	nodes := bytes/leafBytes + 1
	pages := level(bytes, nodes)
	for nodes > 1 {
		parents := (nodes + fanOut - 1) / fanOut
		pages, nodes = pages+level(nodes*int64(ElementSize+b.KeySize), parents), parents
	}
	return pages
}

// Size returns how many bytes Write writes.
func Size(buckets []Bucket) int64 {
	pages := int64(2 + 1) // The list of buckets is taken to fit one page.
	for _, b := range buckets {
		pages += b.pages()
	}
	return pages * pageSize
}

// Write streams a file from its first byte to its last. The meta pages come first, and must give the file's length and the root's place. So
// the length is Size's upper bound, the root is the last page, and unused pages before it are free.
func Write(out io.Writer, buckets []Bucket) error {
	w := &writer{out: out, root: uint64(Size(buckets)/pageSize - 1)}
	if err := cmp.Or(w.meta(), w.meta()); err != nil {
		return err
	}
	list := node{kind: leafPage}
	for _, b := range slices.SortedFunc(slices.Values(buckets), func(a, b Bucket) int { return cmp.Compare(a.Name, b.Name) }) {
		top, err := w.bucket(b)
		if err != nil {
			return err
		}
		list.addRow(BucketFlag, []byte(b.Name), native.AppendUint64(native.AppendUint64(nil, top), 0))
	}
	for ; w.next < w.root; w.next++ {
		if _, err := out.Write(w.zeros[:]); err != nil {
			return err
		}
	}
	_, err := w.node(&list)
	return err
}

type writer struct {
	out        io.Writer
	next, root uint64
	zeros      [pageSize]byte
}

// page writes a header, elements and data, padded to whole pages.
func (w *writer) page(kind uint16, elements, data []byte) error {
	size := PageHeaderSize + len(elements) + len(data)
	pages := (size + pageSize - 1) / pageSize
	header := native.AppendUint16(native.AppendUint64(nil, w.next), kind)
	header = native.AppendUint32(native.AppendUint16(header, uint16(len(elements)/ElementSize)), uint32(pages-1))
	if w.next += uint64(pages); w.next > w.root+1 {
		return errors.New("the rows are larger than announced")
	}
	for _, part := range [][]byte{header, elements, data, w.zeros[:pages*pageSize-size]} {
		if _, err := w.out.Write(part); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) meta() error {
	body, err := binary.Append(nil, native, Meta{
		Magic: magic, Version: version, PageSize: pageSize, Root: w.root, Freelist: noFreelist, Pages: w.root + 1, TxID: w.next,
	})
	if err != nil {
		return err
	}
	native.PutUint64(body[metaSize-8:], metaChecksum(body))
	return w.page(metaPage, nil, body)
}

// child is a page that has been written, and its first key.
type child struct {
	key  []byte
	page uint64
}

// bucket writes a bucket's pages, and returns the ID of the top one.
func (w *writer) bucket(b Bucket) (uint64, error) {
	var (
		level    []child
		previous []byte
		leaf     = node{kind: leafPage}
	)
	flush := func() error {
		written, err := w.node(&leaf)
		level = append(level, written)
		return err
	}
	err := b.Fill(func(key, value []byte) error {
		if bytes.Compare(key, previous) <= 0 {
			return fmt.Errorf("bucket %s: key %x follows %x", b.Name, key, previous)
		}
		previous = append(previous[:0], key...)
		if leaf.addRow(0, key, value); len(leaf.elements)+len(leaf.data) >= leafBytes {
			return flush()
		}
		return nil
	})
	if err == nil && (len(leaf.elements) > 0 || len(level) == 0) {
		err = flush()
	}
	for err == nil && len(level) > 1 {
		level, err = w.branches(level)
	}
	if err != nil {
		return 0, err
	}
	return level[0].page, nil
}

// branches writes the level above children. It shares them out evenly, since bbolt panics at a branch with one child.
func (w *writer) branches(children []child) ([]child, error) {
	parents := make([]child, (len(children)+fanOut-1)/fanOut)
	branch := node{kind: branchPage}
	for i := range parents {
		for _, c := range children[i*len(children)/len(parents) : (i+1)*len(children)/len(parents)] {
			branch.addChild(c)
		}
		var err error
		if parents[i], err = w.node(&branch); err != nil {
			return nil, err
		}
	}
	return parents, nil
}

// node is a page being filled. Until it is written, an element's distance counts from the start of data.
type node struct {
	kind           uint16
	elements, data []byte
	first          []byte
}

func (n *node) addRow(flags uint32, key, value []byte) {
	n.elements = native.AppendUint32(n.elements, flags)
	n.addKey(key)
	n.elements, n.data = native.AppendUint32(n.elements, uint32(len(value))), append(n.data, value...)
}

func (n *node) addChild(c child) {
	n.addKey(c.key)
	n.elements = native.AppendUint64(n.elements, c.page)
}

func (n *node) addKey(key []byte) {
	if n.first == nil {
		n.first = slices.Clone(key)
	}
	n.elements = native.AppendUint32(native.AppendUint32(n.elements, uint32(len(n.data))), uint32(len(key)))
	n.data = append(n.data, key...)
}

// node writes n, and empties it.
func (w *writer) node(n *node) (child, error) {
	for at := 0; at < len(n.elements); at += ElementSize {
		distance := n.elements[at:]
		if n.kind == leafPage {
			distance = distance[4:]
		}
		native.PutUint32(distance, native.Uint32(distance)+uint32(len(n.elements)-at))
	}
	written := child{n.first, w.next}
	err := w.page(n.kind, n.elements, n.data)
	n.elements, n.data, n.first = n.elements[:0], n.data[:0], nil
	return written, err
}
