package backup

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxEntryBytes is well above the JSON of the largest key and value that a cluster takes.
const maxEntryBytes = 16 << 20

var errNotListing = errors.New("expected the uncompressed output of `etcdctl get --write-out json`")

// listing reads one or more outputs of `etcdctl get --write-out json`.
type listing struct {
	*jsontext.Decoder
	// budget is how many more bytes the current entry may take, so that malformed input cannot use up memory.
	budget io.LimitedReader
	visit  func(entry) error
	// partial says that some output was cut off by --limit.
	partial bool
}

// readListing passes each key to visit, in the order of the input. The entry is valid until visit returns.
func readListing(in io.Reader, visit func(entry) error) (partial bool, err error) {
	l := &listing{visit: visit}
	text := transform.NewReader(bufio.NewReaderSize(in, 1<<20), unicode.BOMOverride(transform.Nop))
	l.budget = io.LimitedReader{R: text, N: maxEntryBytes}
	l.Decoder = jsontext.NewDecoder(&l.budget)
	for first := true; err == nil; first = false {
		if err = l.expect('{'); err == nil {
			err = l.document()
		} else if errors.Is(err, io.EOF) && l.budget.N > 0 && !first {
			return l.partial, nil
		}
	}
	if l.budget.N == 0 {
		err = fmt.Errorf("an entry is longer than %d bytes", maxEntryBytes)
	} else if errors.Is(err, io.EOF) {
		err = errNotListing
	} else if errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("%w, but it ends too soon: %w", errNotListing, err)
	} else if malformed(err) {
		err = fmt.Errorf("%w: %w", errNotListing, err)
	}
	return l.partial, fmt.Errorf("after byte %d of the input: %w", l.InputOffset(), err)
}

// malformed reports whether err is the fault of the input's content, and not of reading it.
func malformed(err error) bool {
	return errors.As(err, new(*jsontext.SyntacticError)) || errors.As(err, new(*json.SemanticError))
}

func (l *listing) expect(kind jsontext.Kind) error {
	token, err := l.ReadToken()
	if err == nil && token.Kind() != kind {
		return errNotListing
	}
	return err
}

func (l *listing) document() error {
	if l.PeekKind() == '}' {
		return errNotListing
	}
	for l.PeekKind() != '}' {
		name, err := l.ReadToken()
		if err != nil {
			return err
		}
		switch name.String() {
		case "kvs":
			err = l.entries()
		case "more":
			var more bool
			err = json.UnmarshalDecode(l.Decoder, &more)
			l.partial = l.partial || more
		case "header", "count":
			err = l.SkipValue()
		default:
			err = errNotListing
		}
		if err != nil {
			return err
		}
	}
	l.budget.N = maxEntryBytes
	return l.expect('}')
}

func (l *listing) entries() error {
	err := l.expect('[')
	var kv struct {
		Key   []byte `json:"key"`
		Value []byte `json:"value"`
		Lease int64  `json:"lease"`
	}
	for err == nil && l.PeekKind() != ']' {
		kv.Key, kv.Value, kv.Lease = kv.Key[:0], kv.Value[:0], 0
		if err = json.UnmarshalDecode(l.Decoder, &kv); err != nil || len(kv.Key) == 0 {
			return cmp.Or(err, errors.New("an entry has no key"))
		}
		l.budget.N = maxEntryBytes
		err = l.visit(entry{kv.Key, kv.Value, kv.Lease})
	}
	if err != nil {
		return err
	}
	return l.expect(']')
}
