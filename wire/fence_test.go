package wire

import (
	"encoding/hex"
	"errors"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestFenceWireFormatIsPinned guards F5: a node of another version must find the same names and numbers.
func TestFenceWireFormatIsPinned(t *testing.T) {
	for got, want := range map[string]string{
		Fencing_Fence_FullMethodName: "/flotilla.v1.Fencing/Fence",
		Meeting_Hello_FullMethodName: "/flotilla.v1.Meeting/Hello",
		Meeting_Link_FullMethodName:  "/flotilla.v1.Meeting/Link",
	} {
		if got != want {
			t.Errorf("method %s, want %s", got, want)
		}
	}
	history := []*TermStart{{Term: 2, Index: 11}, {Term: 7, Index: 40}}
	for stored, want := range map[string]proto.Message{
		"080110031807": &FenceRequest{RangeId: 1, ReplicaId: 3, Term: 7},
		"0807102a182920282a040802100b2a0408071028": &FenceResponse{
			Term: 7, LastIndex: 42, CommitIndex: 41, AppliedIndex: 40, History: history,
		},
		"1028180722040802100b220408071028": &RangeState{AppliedIndex: 40, AppliedTerm: 7, Terms: history},
	} {
		data := must.Get(hex.DecodeString(stored))
		got := want.ProtoReflect().New().Interface()
		if err := proto.Unmarshal(data, got); err != nil || !proto.Equal(got, want) {
			t.Errorf("%s decodes to %v, %v; want %v", stored, got, err, want)
		}
	}
}

// TestDecodeHistory guards F5: malformed and oversized are told apart.
func TestDecodeHistory(t *testing.T) {
	rising := func(n uint64) (steps []*TermStart) {
		for i := range n {
			steps = append(steps, &TermStart{Term: i + 1, Index: 10 * (i + 1)})
		}
		return steps
	}
	for name, tc := range map[string]struct {
		steps []*TermStart
		want  error
	}{
		"empty":         {},
		"at the limit":  {steps: rising(MaxTerms)},
		"too long":      {rising(MaxTerms + 1), errOversizedHistory},
		"term repeats":  {append(rising(2), &TermStart{Term: 2, Index: 99}), ErrMalformedHistory},
		"index repeats": {append(rising(2), &TermStart{Term: 3, Index: 20}), ErrMalformedHistory},
		"missing step":  {append(rising(2), nil), ErrMalformedHistory},
	} {
		if _, err := DecodeHistory(tc.steps); !errors.Is(err, tc.want) {
			t.Errorf("%s: got %v, want %v", name, err, tc.want)
		}
	}
	for index, want := range map[uint64]uint64{9: 0, 10: 1, 19: 1, 20: 2, 1000: 3} {
		if got := History(rising(3)).TermAt(index); got != want {
			t.Errorf("term at %d is %d, want %d", index, got, want)
		}
	}
}

func FuzzFenceResponse(f *testing.F) {
	f.Add([]byte("\x08\x07\x10\x2a\x2a\x04\x08\x02\x10\x0b\x2a\x04\x08\x07\x10\x28"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var resp FenceResponse
		if proto.Unmarshal(data, &resp) != nil {
			return
		}
		history, _ := DecodeHistory(resp.History)
		for _, step := range history {
			if got := history.TermAt(step.Index); got != step.Term {
				t.Fatalf("an accepted history puts index %d in term %d, and also in %d", step.Index, step.Term, got)
			}
		}
	})
}
