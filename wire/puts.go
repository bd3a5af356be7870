package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
)

// MaxPuts bounds the keys of one ingest, and so the time that it takes to apply and the events of its revision.
const MaxPuts = 8192

// Puts is the keys and values of an ingest, packed as IngestRequest describes.
type Puts []byte

// Append adds a put. Its key must be above all others.
func (p Puts) Append(key, value []byte) Puts {
	p = binary.AppendUvarint(binary.AppendUvarint(p, uint64(len(key))), uint64(len(value)))
	return append(append(p, key...), value...)
}

// First returns the first put and those after it. The key is empty if there is none, or it is malformed.
func (p Puts) First() (key, value []byte, rest Puts) {
	keyLen, n := binary.Uvarint(p)
	valueLen, m := binary.Uvarint(p[max(n, 0):])
	if n <= 0 || m <= 0 {
		return nil, nil, nil
	}
	if p = p[n+m:]; keyLen > uint64(len(p)) || valueLen > uint64(len(p))-keyLen {
		return nil, nil, nil
	}
	end := keyLen + valueLen
	return p[:keyLen:keyLen], p[keyLen:end:end], p[end:]
}

// All yields each key and its value.
func (p Puts) All(yield func(key, value []byte) bool) {
	key, value, rest := p.First()
	for len(key) > 0 && yield(key, value) {
		key, value, rest = rest.First()
	}
}

// Span returns the smallest span that holds all the keys.
func (p Puts) Span() (start, end []byte) {
	start, _, _ = p.First()
	for key := range p.All {
		end = key
	}
	return start, append(end, 0)
}

// Cut returns the puts below key, and the rest. An empty key is above all others.
func (p Puts) Cut(key []byte) (before, after Puts) {
	for after = p; len(after) > 0; {
		next, _, rest := after.First()
		if !below(next, key) {
			break
		}
		after = rest
	}
	return p[:len(p)-len(after)], after
}

// Check returns an error unless p holds 1 to MaxPuts puts, in key order.
func (p Puts) Check() error {
	var previous []byte
	for count := 0; count == 0 || len(p) > 0; count++ {
		key, _, rest := p.First()
		switch {
		case len(key) == 0:
			return errors.New("a put is cut short or has no key")
		case bytes.Compare(previous, key) >= 0:
			return errors.New("the keys are out of order, or one comes twice")
		case count == MaxPuts:
			return errors.New("there are too many keys")
		}
		previous, p = key, rest
	}
	return nil
}
