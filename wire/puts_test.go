package wire

import (
	"bytes"
	"encoding/binary"
	"testing"
)

func putsOf(keys ...string) (p Puts) {
	for _, key := range keys {
		p = p.Append([]byte(key), []byte("value"))
	}
	return p
}

func TestPutsAreChecked(t *testing.T) {
	var most Puts
	for i := range MaxPuts {
		most = most.Append(binary.BigEndian.AppendUint16(nil, uint16(i)), nil)
	}
	if err := most.Check(); err != nil {
		t.Fatal(err)
	}
	for name, p := range map[string]Puts{
		"none": nil, "no key": putsOf(""), "twice": putsOf("a", "a"), "unsorted": putsOf("b", "a"), "cut short": putsOf("a", "b")[:10],
		"too many": most.Append([]byte("z"), nil), "huge length": append(binary.AppendUvarint(Puts{1}, 1<<64-1), 'a'),
	} {
		if p.Check() == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func FuzzPuts(f *testing.F) {
	for _, at := range []string{"", "a", "b", "bb", "z"} {
		f.Add([]byte(putsOf("a", "b", "c")), []byte(at))
	}
	f.Fuzz(func(t *testing.T, data, at []byte) {
		p := Puts(data)
		if p.Check() != nil {
			return
		}
		original := bytes.Clone(p)
		start, end := p.Span()
		before, after := p.Cut(at)
		if !bytes.Equal(p, original) || len(before)+len(after) != len(p) {
			t.Fatalf("%q has become %q, %q and %q", original, p, before, after)
		}
		for i, part := range []Puts{before, after} {
			for key := range part.All {
				if below(key, at) != (i == 0) || bytes.Compare(key, start) < 0 || !below(key, end) {
					t.Fatalf("%q is in part %d of [%q, %q), cut at %q", key, i, start, end, at)
				}
			}
		}
	})
}
