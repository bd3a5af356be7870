package commit

import (
	"context"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

func desc(id uint64, start, end string) *wire.Descriptor {
	return &wire.Descriptor{RangeId: id, Start: []byte(start), End: []byte(end)}
}

func TestLedgerSpeaksOnlyOfEndedRounds(t *testing.T) {
	l := NewLedger(5)
	ended := l.Begin()
	l.End(ended)
	for id, want := range map[*wire.Round]bool{
		{Term: 4, Number: 99}: true,
		ended.ID:              true,
		l.Begin().ID:          false,
		{Term: 6, Number: 1}:  false,
	} {
		if got := l.Ended(id); got != want {
			t.Errorf("Ended(%v) = %v", id, got)
		}
	}
}

func TestCovers(t *testing.T) {
	r := NewLedger(1).Begin()
	for _, d := range []*wire.Descriptor{desc(4, "t", ""), desc(2, "c", "f"), desc(3, "f", "m")} {
		r.Hold(d)
	}
	for span, want := range map[[2]string]bool{
		{"c", "m"}: true, {"e", "g"}: true, {"t", ""}: true,
		{"b", "d"}: false, {"c", "m0"}: false, {"m", "n"}: false, {"g", ""}: false,
	} {
		if got := r.Covers([]statemachine.Span{{Start: []byte(span[0]), End: []byte(span[1])}}); got != want {
			t.Errorf("Covers(%q) = %v", span, got)
		}
	}
}

// L8: the absorbed range stays frozen. A range that the round did not hold is released with an abort.
func TestOutcome(t *testing.T) {
	id := &wire.Round{Term: 1, Number: 1}
	d := &wire.Decision{
		Round: id, Revision: 9, Participants: []*wire.Descriptor{desc(1, "", "m"), desc(2, "m", "t")},
		Changes: []*wire.Change{{Kv: &mvccpb.KeyValue{Key: []byte("a")}}},
	}
	for locked, want := range map[wire.RangeID]int{1: 1, 2: 0} {
		if got := Outcome(id, d, locked).Commit; got.GetRevision() != 9 || len(got.Changes) != want {
			t.Errorf("range %d gets %v", locked, got)
		}
	}
	if late, undecided := Outcome(id, d, 3), Outcome(id, nil, 1); late.Commit != nil || undecided.Commit != nil {
		t.Errorf("a late lock gets %v, and a round with no decision %v", late, undecided)
	}
	d.Merge = true
	if left, right := Outcome(id, d, 1), Outcome(id, d, 2); !left.Commit.GetMerge() || right != nil {
		t.Errorf("a merge gives the left range %v and the right one %v", left, right)
	}
}

// oneState is a store that counts its reads.
type oneState struct {
	statemachine.Source
	state *statemachine.State
	reads int
}

func storeOf(state *statemachine.State) *oneState {
	return &oneState{Source: state.At(state.Revision()), state: state}
}

func (s *oneState) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	s.reads++
	return s.Source.Part(ctx, r)
}

func (s *oneState) LeaseKeys(ctx context.Context, l *wire.Lease) ([][]byte, error) {
	return s.state.LeaseKeys(ctx, l.Id)
}

func (s *oneState) Heads(ctx context.Context, keysByRange [][][]byte) ([]*mvccpb.KeyValue, error) {
	s.reads += len(keysByRange)
	heads := &wire.ReadRequest_Heads{Heads: &wire.Keys{Keys: slices.Concat(keysByRange...)}}
	answer, err := s.state.Answer(ctx, &wire.ReadRequest{Revision: s.Revision(), Query: heads})
	return answer.GetPart().GetKvs(), err
}

func TestRoundReadsEachRangeOnce(t *testing.T) {
	keys := machinetest.New(t)
	revision := keys.Do(&wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte("a"), Value: []byte("old")}}}).Revision
	store, r := storeOf(keys.State()), NewLedger(1).Begin()
	r.Hold(desc(1, "", "m"))
	r.Hold(desc(2, "m", ""))
	var swaps []*wire.Command
	for _, key := range []string{"b", "n", "a", "z"} {
		swaps = append(swaps, &wire.Command{Op: &wire.Command_Txn{Txn: &pb.TxnRequest{
			Compare: []*pb.Compare{{Key: []byte("a"), Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision}}},
			Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte(key)}}}},
		}}})
	}
	d, _, err := r.Evaluate(t.Context(), store, store.state, swaps)
	if c := d.GetChanges(); err != nil || len(c) != 3 || c[2].Kv.Version != 2 || store.reads != 2 {
		t.Errorf("after %d reads the round decided %v, %v", store.reads, d, err)
	}
}

func TestNoKeyJoinsALeaseThatItsRoundRevokes(t *testing.T) {
	first := machinetest.New(t)
	first.Do(&wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: 7, TTL: 60}}})
	d, results, err := NewLedger(1).Begin().Evaluate(t.Context(), storeOf(first.State()), first.State(), []*wire.Command{
		{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte("a"), Lease: 7}}},
		{Op: &wire.Command_RevokeLease{RevokeLease: &wire.RevokeLease{Id: 7, Writable: &wire.Writable{}}}},
	})
	if err != nil || results[0].Failure != wire.Failure_LEASE_NOT_FOUND || len(d.RevokedLeases) != 1 || len(d.Changes) != 0 {
		t.Errorf("the round decided %v with %v, %v", d, results, err)
	}
}

// R1: until its round, a revocation has not happened for any put.
func TestLeaseTakesKeysUntilItsRound(t *testing.T) {
	first := machinetest.New(t)
	first.Do(&wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: 7, TTL: 60}}})
	r := NewLedger(wire.InitialTerm).Begin()
	r.Hold(desc(2, "m", ""))
	put := &wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte("n"), Lease: 7}}}
	for range 2 {
		d, results, err := r.Evaluate(t.Context(), storeOf(first.State()), first.State(), []*wire.Command{put})
		if err != nil || results[0].Failure != wire.Failure_NO_FAILURE {
			t.Fatalf("a put with the lease got %v, %v", results, err)
		}
		first.Apply(wire.InitialTerm, &wire.Entry{Control: &wire.Control{Kind: &wire.Control_Decision{Decision: d}}}, false)
		first.Do(&wire.Command{Op: &wire.Command_RevokeLease{RevokeLease: &wire.RevokeLease{Id: 7}}})
	}
	if res := first.Do(put); !first.State().Lease(7).GetRevoking() || res.Failure != wire.Failure_NO_FAILURE {
		t.Errorf("with the lease %v, a put in range 1 got %v", first.State().Lease(7), res)
	}
}

func TestKeptValuesCannotSwellADecision(t *testing.T) {
	const size = maxCommandBytes / 10
	keys := machinetest.New(t)
	keeping := func(count int) *wire.Command {
		txn := &pb.TxnRequest{}
		for i := range count {
			put := &pb.PutRequest{Key: []byte{byte(i + 1)}, IgnoreValue: true}
			txn.Success = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}})
		}
		return &wire.Command{Op: &wire.Command_Txn{Txn: txn}}
	}
	for i := range 11 {
		keys.Do(&wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte{byte(i + 1)}, Value: make([]byte, size)}}})
	}
	state := keys.State()
	d, results, err := NewLedger(1).Begin().Evaluate(t.Context(), storeOf(state), state, []*wire.Command{keeping(2), keeping(11), keeping(1)})
	if err != nil || len(d.Changes) != 2 || d.Revision != state.Revision()+3 {
		t.Fatalf("the round has %d changes up to revision %d, and %v", len(d.GetChanges()), d.GetRevision(), err)
	}
	for i, want := range []wire.Failure{wire.Failure_NO_FAILURE, wire.Failure_WRITE_TOO_LARGE, wire.Failure_ABORTED} {
		if results[i].Failure != want {
			t.Errorf("command %d got %v, want %v", i, results[i].Failure, want)
		}
	}
}

func TestRevocationIsOneChangeInEachRange(t *testing.T) {
	keys := machinetest.New(t)
	keys.Do(&wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: 7, TTL: 60}}})
	for key, lease := range map[string]int64{"a": 7, "b": 0, "c": 7, "d": 7, "m": 7, "n": 7} {
		keys.Do(&wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte(key), Lease: lease}}})
	}
	state, r := keys.State(), NewLedger(1).Begin()
	r.Hold(desc(1, "", "m"))
	r.Hold(desc(2, "m", ""))
	revoke := &wire.RevokeLease{Id: 7, Writable: &wire.Writable{Spans: []*wire.KeySpan{{}}}}
	d, _, err := r.Evaluate(t.Context(), storeOf(state), state, []*wire.Command{{Op: &wire.Command_RevokeLease{RevokeLease: revoke}}})
	if c := d.GetChanges(); err != nil || len(c) != 2 || c[0].Following != 2 || c[1].Op != 3 || c[1].Following != 1 || c[1].RevokedLease != 7 {
		t.Errorf("the round decided %v, %v", d, err)
	}
}

func TestDeleteRangeIsOneChangeInEachRange(t *testing.T) {
	keys := machinetest.New(t)
	for _, key := range []string{"a", "b", "c", "m", "n"} {
		keys.Do(&wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte(key)}}})
	}
	state, r := keys.State(), NewLedger(1).Begin()
	r.Hold(desc(1, "", "m"))
	r.Hold(desc(2, "m", ""))
	all := &wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: []byte("a"), RangeEnd: []byte{0}}}}
	d, _, err := r.Evaluate(t.Context(), storeOf(state), state, []*wire.Command{all})
	if c := d.GetChanges(); err != nil || len(c) != 2 || c[0].Following != 2 || c[1].Op != 3 || c[1].Following != 1 {
		t.Errorf("the round decided %v, %v", d, err)
	}
}
