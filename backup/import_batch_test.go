package backup

import (
	"strings"
	"testing"
)

func batchOf(keys string) *batch {
	b := &batch{}
	for i := range len(keys) {
		b.add(entry{key: []byte{keys[i]}, value: []byte{'0' + byte(i)}})
	}
	b.sort()
	return b
}

func TestBatchesThatShareAKey(t *testing.T) {
	sets := []string{"", "a", "z", "ace", "bdf", "fed", "bdfz", "ghi", "abcdefgh"}
	for _, x := range sets {
		for _, y := range sets {
			if got := batchOf(x).sharesKey(batchOf(y)); got != strings.ContainsAny(x, y) {
				t.Errorf("%q and %q: got %v", x, y, got)
			}
		}
	}
}

func TestEntriesOfOneKeyKeepTheirOrder(t *testing.T) {
	got := ""
	for rest := batchOf("babcb").entries; len(rest) > 0; got += "|" {
		var first []entry
		first, rest = firstOfEachKey(rest)
		for _, e := range first {
			got += string(e.key) + string(e.value)
		}
	}
	if want := "a1b0c3|b2|b4|"; got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}
