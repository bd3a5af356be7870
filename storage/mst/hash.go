package mst

import (
	"encoding/binary"
	"encoding/hex"
	"runtime"

	"github.com/zeebo/blake3"
)

// Hash is the first 16 bytes of a node's BLAKE3 hash. It covers the keys below
// the node, and for each the number of its versions and the sum of their
// digests. An empty tree has the zero Hash.
type Hash [16]byte

func (h Hash) String() string { return hex.EncodeToString(h[:]) }

// Root returns the tree's hash. It hashes only the nodes that no earlier call,
// on this tree or on one that shares them, has hashed.
func (t Tree) Root() Hash {
	if t.root == nil {
		return Hash{}
	}
	return t.root.digest()
}

func (n *node) digest() (h Hash) {
	if low := n.hash[0].Load(); low != 0 {
		binary.LittleEndian.PutUint64(h[:8], low)
		binary.LittleEndian.PutUint64(h[8:], n.hash[1].Load())
		return h
	}
	switch n.level {
	case 1:
		n.prefetchUnhashed()
	case 3: // Some 4,000 keys. Unasked, Go would let others wait for 10 ms.
		runtime.Gosched()
	}
	h = hashEntries(n.level, len(n.entries), n.export)
	// Goroutines that race here store the same words, hash[0] last.
	n.hash[1].Store(binary.LittleEndian.Uint64(h[8:]))
	n.hash[0].Store(binary.LittleEndian.Uint64(h[:8]))
	return h
}

// export returns entry i as other replicas see it.
func (n *node) export(i int) Entry {
	if n.level == 0 {
		it := n.item(i)
		return Entry{Key: it.key, Versions: uint64(it.Len()), Sum: it.Sum()}
	}
	child := n.child(i)
	return Entry{Key: child.first, Child: child.digest()}
}

func hashEntries(level uint8, count int, at func(i int) Entry) Hash {
	buf := append(make([]byte, 0, 2048), level)
	for i := range count {
		e := at(i)
		buf = binary.AppendUvarint(buf, uint64(len(e.Key)))
		buf = append(buf, e.Key...)
		buf = e.appendValue(buf, level)
	}
	sum := blake3.Sum256(buf)
	return Hash(sum[:len(Hash{})])
}

// appendValue encodes all of an entry but its key.
func (e Entry) appendValue(buf []byte, level uint8) []byte {
	if level > 0 {
		return append(buf, e.Child[:]...)
	}
	return binary.LittleEndian.AppendUint64(binary.AppendUvarint(buf, e.Versions), e.Sum)
}
