package mst

import (
	"encoding/binary"
	"fmt"
	"math"
)

// The encodings are sequences of these, where [x] is a varint:
//
//	ref:   [skip] [depth] [child]...
//	node:  [level] [entries*2 + more] entry...
//	entry: [bytes shared with the previous key] [bytes that follow] bytes value
//	value: [versions] sum (8 bytes), in a leaf; the child's hash elsewhere

// EncodeRefs returns the wire form of a request to a Source.
func EncodeRefs(refs []Ref) []byte {
	var buf []byte
	for _, ref := range refs {
		buf = binary.AppendUvarint(buf, uint64(ref.Skip))
		buf = binary.AppendUvarint(buf, uint64(len(ref.Path)))
		for _, i := range ref.Path {
			buf = binary.AppendUvarint(buf, uint64(i))
		}
	}
	return buf
}

// DecodeRefs reverses EncodeRefs, or returns ErrMalformed.
func DecodeRefs(data []byte) ([]Ref, error) {
	r := reader{data: data}
	var refs []Ref
	for len(r.data) > 0 {
		if len(refs) == maxRefs {
			return nil, fmt.Errorf("%w: request for more than %d nodes", ErrMalformed, maxRefs)
		}
		ref := Ref{Skip: uint32(r.number(maxNodeEntries))}
		for range r.number(maxLevel) {
			ref.Path = append(ref.Path, uint32(r.number(maxNodeEntries)))
		}
		refs = append(refs, ref)
	}
	if r.failed {
		return nil, fmt.Errorf("%w: undecodable request", ErrMalformed)
	}
	return refs, nil
}

// EncodeNodes returns the wire form of a Source's reply.
func EncodeNodes(nodes []Node) []byte {
	var buf []byte
	previous := ""
	for _, n := range nodes {
		count := uint64(len(n.Entries)) * 2
		if n.More {
			count++
		}
		buf = binary.AppendUvarint(append(buf, n.Level), count)
		for _, e := range n.Entries {
			shared := commonPrefix(previous, e.Key)
			buf = binary.AppendUvarint(buf, uint64(shared))
			buf = binary.AppendUvarint(buf, uint64(len(e.Key)-shared))
			buf = append(buf, e.Key[shared:]...)
			buf = e.appendValue(buf, n.Level)
			previous = e.Key
		}
	}
	return buf
}

// DecodeNodes reverses EncodeNodes. It returns ErrMalformed for bad bytes, and
// for a reply that expands to more than a Tree would send.
func DecodeNodes(data []byte) ([]Node, error) {
	r := reader{data: data}
	var nodes []Node
	previous, room := "", maxReplyBytes
	for len(r.data) > 0 {
		if len(nodes) == maxRefs {
			return nil, fmt.Errorf("%w: reply with more than %d nodes", ErrMalformed, maxRefs)
		}
		n := Node{Level: uint8(r.number(maxLevel))}
		count := r.number(2*maxNodeEntries + 1)
		n.More = count%2 == 1
		for ; count > 1 && !r.failed; count -= 2 {
			if room <= 0 {
				return nil, fmt.Errorf("%w: reply expands beyond %d bytes", ErrMalformed, maxReplyBytes)
			}
			e := r.entry(n.Level, previous)
			n.Entries = append(n.Entries, e)
			previous = e.Key
			room -= len(e.Key) + entryOverhead
		}
		nodes = append(nodes, n)
	}
	if r.failed {
		return nil, fmt.Errorf("%w: undecodable reply", ErrMalformed)
	}
	return nodes, nil
}

// reader returns zeros once it has failed.
type reader struct {
	data   []byte
	failed bool
}

func (r *reader) number(limit uint64) uint64 {
	v, size := binary.Uvarint(r.data)
	if size <= 0 || v > limit {
		*r = reader{failed: true}
		return 0
	}
	r.data = r.data[size:]
	return v
}

func (r *reader) bytes(size uint64) []byte {
	if size > uint64(len(r.data)) {
		*r = reader{failed: true}
		return nil
	}
	b := r.data[:size]
	r.data = r.data[size:]
	return b
}

func (r *reader) fixed() uint64 {
	if b := r.bytes(8); b != nil {
		return le.Uint64(b)
	}
	return 0
}

func (r *reader) key(previous string) string {
	shared := r.number(uint64(len(previous)))
	return previous[:shared] + string(r.bytes(r.number(math.MaxUint64)))
}

func (r *reader) entry(level uint8, previous string) (e Entry) {
	if e.Key = r.key(previous); level > 0 {
		copy(e.Child[:], r.bytes(uint64(len(e.Child))))
	} else {
		e.Versions, e.Sum = r.number(math.MaxUint64), r.fixed()
	}
	return e
}
