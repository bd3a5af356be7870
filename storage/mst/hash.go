package mst

import (
	"encoding/binary"
	"encoding/hex"
	"runtime"
	"sync/atomic"

	"github.com/zeebo/blake3"
)

// Hash is the first 16 bytes of a node's BLAKE3 hash. It covers the keys below
// the node, and for each the number of its versions and the sum of their
// digests. It depends on nothing else (I4). An empty tree has the zero Hash.
type Hash [16]byte

func (h Hash) String() string { return hex.EncodeToString(h[:]) }

// Root returns the tree's hash. It reads no page, and hashes only the nodes that
// no earlier call or checkpoint, of this tree or of one that shares them, has hashed.
func (t Tree) Root() Hash {
	if t.root == nil {
		return Hash{}
	}
	return t.root.digest()
}

func (n *node) digest() (h Hash) {
	// Load the body before the hash. A body is evicted only after the hash is stored, so one of the two is always there.
	b := n.body.Load()
	if low := atomic.LoadUint64(&n.hash[0]); low != 0 || b == nil {
		le.PutUint64(h[:8], low)
		le.PutUint64(h[8:], atomic.LoadUint64(&n.hash[1]))
		return h
	}
	if n.level == 3 { // Yield about every 4,000 keys, or other goroutines would wait up to 10 ms for preemption.
		runtime.Gosched()
	}
	buf := append(make([]byte, 0, 2048), n.level)
	if n.level == 0 {
		var it Item
		for c := (cursor{leaf: b}); c.next(); {
			c.read(&it)
			buf = binary.AppendUvarint(buf, uint64(c.shared+len(c.suffix())))
			buf = append(append(buf, n.first[:c.shared]...), c.suffix()...)
			buf = it.export().appendValue(buf, 0)
		}
	} else {
		for _, c := range b.children {
			buf = c.export().appendHashed(buf, n.level)
		}
	}
	h = hashOf(buf)
	// Goroutines that race here store the same words, hash[0] last.
	atomic.StoreUint64(&n.hash[1], le.Uint64(h[8:]))
	atomic.StoreUint64(&n.hash[0], le.Uint64(h[:8]))
	return h
}

func (it *Item) export() Entry { return Entry{Key: it.key, Versions: uint64(it.Len()), Sum: it.Sum()} }
func (n *node) export() Entry  { return Entry{Key: n.first, Child: n.digest()} }

// hash is digest for a node of another replica.
func (n Node) hash() Hash {
	buf := append(make([]byte, 0, 2048), n.Level)
	for _, e := range n.Entries {
		buf = e.appendHashed(buf, n.Level)
	}
	return hashOf(buf)
}

func hashOf(data []byte) Hash {
	sum := blake3.Sum256(data)
	return Hash(sum[:len(Hash{})])
}

func (e Entry) appendHashed(buf []byte, level uint8) []byte {
	return e.appendValue(append(binary.AppendUvarint(buf, uint64(len(e.Key))), e.Key...), level)
}

// appendValue encodes all of an entry but its key.
func (e Entry) appendValue(buf []byte, level uint8) []byte {
	if level > 0 {
		return append(buf, e.Child[:]...)
	}
	return le.AppendUint64(binary.AppendUvarint(buf, e.Versions), e.Sum)
}
