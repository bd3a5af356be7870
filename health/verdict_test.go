package health

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// facts is the reports of nodes n1, n2 and so on, which are stores 1, 2 and so on.
type facts []*wire.NodeReport

// sound returns the reports of a healthy cluster with a range for each list of stores. The first of a list leads.
func sound(nodes int, ranges ...[]uint64) (f facts) {
	var members []*wire.Member
	for id := range uint64(nodes) {
		members = append(members, &wire.Member{StoreId: id + 1, Name: fmt.Sprint("n", id+1)})
	}
	for _, m := range members {
		f = append(f, &wire.NodeReport{StoreId: m.StoreId, Detail: &wire.NodeDetail{
			Member: m, Members: members, WantedReplicas: uint32(len(ranges[0])), Seeds: uint32(nodes),
			Settings: map[string]string{"history.retention": "0s"}, Condition: &wire.NodeCondition{}, Repairs: &wire.RepairReport{},
		}})
	}
	for i, stores := range ranges {
		desc := &wire.Descriptor{RangeId: uint64(i + 1), Generation: 1, Start: []byte(strings.Repeat("k", i))}
		if i+1 < len(ranges) {
			desc.End = []byte(strings.Repeat("k", i+1))
		}
		for _, store := range stores {
			desc.Replicas = append(desc.Replicas, &wire.Replica{ReplicaId: store, StoreId: store})
			status := &wire.ReplicaStatus{RangeId: desc.RangeId, ReplicaId: store, Desc: desc, Serving: store == stores[0], CaughtUpStores: stores}
			f[store-1].Replicas = append(f[store-1].Replicas, &wire.ReplicaReport{Status: status})
		}
	}
	return f
}

func (f facts) replica(node int) *wire.ReplicaStatus   { return f[node-1].Replicas[0].Status }
func (f facts) condition(node int) *wire.NodeCondition { return f[node-1].Detail.Condition }

func (f facts) judge() *wire.Verdict {
	reports := slices.DeleteFunc(f, func(r *wire.NodeReport) bool { return r == nil })
	return NewCluster(reports, placement.Ranges(reports, nil)).Verdict
}

func brief(v *wire.Verdict) string {
	text := fmt.Sprint(v.State, " ", v.GetMayFail())
	for _, p := range v.Problems {
		text += " " + p.Kind
	}
	return text
}

func TestJudge(t *testing.T) {
	alarm := func(kind pb.AlarmType) func(facts) {
		return func(f facts) { f[0].Detail.OperatorAlarms = []*pb.AlarmMember{{Alarm: kind}} }
	}
	seen := map[string]bool{notJoined.Name: true}
	for _, test := range []struct {
		want  string
		fault func(facts)
	}{
		{"serving 1", func(facts) {}},
		{"degraded 0 node-down", func(f facts) { f[2] = nil }},
		{"degraded 1 node-down", func(f facts) { f[3] = nil }},
		{"down 0 no-quorum node-down node-down", func(f facts) { f[1], f[2] = nil, nil }},
		{"degraded 0 node-waiting", func(f facts) { f[2], f.condition(1).Refusals = nil, []*wire.Refusal{{StoreId: 3}} }},
		{"degraded 0 node-incompatible", func(f facts) { f[2], f.condition(1).Refusals = nil, []*wire.Refusal{{StoreId: 3, MayServe: true}} }},
		{"down 0 range-missing", func(f facts) { f.replica(1).Desc.End = []byte("m") }},
		{"down 0 no-leader", func(f facts) { f.replica(1).Serving = false }},
		{"down 0 forming", func(f facts) { f[0].Detail.Forming = true }},
		{"down 0 lost-commit", func(f facts) { f.replica(1).Alarm = "committed data was lost" }},
		{"down 0 no-sound-replica", func(f facts) {
			f.replica(1).QuarantineCause, f.replica(2).QuarantineCause, f.replica(3).QuarantineCause = "a", "b", "c"
		}},
		{"degraded 1 replica-damaged", func(f facts) { f.replica(2).QuarantineCause = "a" }},
		{"degraded 0 replica-damaged", func(f facts) { f.replica(2).QuarantineCause, f.replica(3).QuarantineCause = "a", "b" }},
		{"degraded 0 replica-copying", func(f facts) { f.replica(2).Pulling = true }},
		{"degraded 1 node-stuck", func(f facts) { f.replica(2).Stuck = "the disk is full" }},
		{"down 0 no-leader", func(f facts) { f.replica(1).Stuck = "the disk is full" }},
		{"degraded 0 node-stuck", func(f facts) { f.condition(2).DiskStalledMs = 3000 }},
		{"down 0 no-leader node-stuck node-stuck", func(f facts) { f.condition(2).DiskStalledMs, f.condition(3).DiskStalledMs = 3000, 3000 }},
		{"degraded 0 node-cut-off", func(f facts) { f[2].UnreachableStores = []uint64{2} }},
		{"degraded 0 node-cut-off node-cut-off", func(f facts) { f[1], f[2], f[3].UnreachableStores = nil, nil, []uint64{2, 3} }},
		{"down 0 no-leader node-cut-off", func(f facts) { f[0].UnreachableStores = []uint64{2, 3} }},
		{"read-only 1 alarm-nospace", alarm(pb.AlarmType_NOSPACE)},
		{"read-only 1 alarm-corrupt", alarm(pb.AlarmType_CORRUPT)},
		{"read-only 1 no-space", func(f facts) { f[1].Alarms = []pb.AlarmType{pb.AlarmType_NOSPACE} }},
		{"degraded 1 node-full", func(f facts) { f[3].Alarms = []pb.AlarmType{pb.AlarmType_NOSPACE} }},
		{"degraded 1 lost-keys", func(f facts) { f[1].Detail.Repairs.LostKeysByRange = map[uint64]uint64{1: 1} }},
		{"degraded 1 scrub-due", func(f facts) { f[1].Detail.Repairs.ScrubDue = true }},
		{"degraded 1 lost-history", func(f facts) { f[1].Detail.Repairs.LostHistoryByRange = map[uint64]uint64{1: 1} }},
		{"degraded 1 dispute", func(f facts) {
			f[1].Detail.Repairs.RangeAlarms = map[uint64]*wire.RangeAlarm{1: {Kind: wire.RangeAlarm_DISPUTE, Cause: "the replicas disagree"}}
		}},
		{"degraded 1 too-few-copies", func(f facts) { f[0].Detail.WantedReplicas = 5 }},
		{"degraded 1 node-replaced", func(f facts) { f[2].Detail.Member.Replaces = []uint64{4} }},
		{"degraded 1 duplicate-name", func(f facts) { f[3].Detail.Member.Name = "n1" }},
		{"degraded 1 settings-differ", func(f facts) { f[3].Detail.Settings["history.retention"] = "1h" }},
		{"degraded 1 foreign-seed", func(f facts) { f.condition(1).ForeignSeeds = []string{"a:1"} }},
		{"degraded 1 files-missing", func(f facts) { f.condition(1).MissingFile = "store.db" }},
		{"degraded 1 repair-needs-room", func(f facts) { f.condition(2).RepairNeeds = 1 }},
		{"degraded 1 bad-certificate", func(f facts) { f.condition(2).BadCertificates = map[string]string{"peer": "expired"} }},
	} {
		f := sound(4, []uint64{1, 2, 3})
		test.fault(f)
		verdict := f.judge()
		if got := brief(verdict); got != test.want {
			t.Errorf("got %q, want %q: %v", got, test.want, verdict)
		}
		for _, p := range verdict.Problems {
			if seen[p.Kind] = true; p.Cause == "" || p.Effect == "" || p.Remedy == "" {
				t.Errorf("a problem lacks its cause, effect or remedy: %v", p)
			}
		}
	}
	for _, kind := range Kinds {
		if !seen[kind.Name] {
			t.Errorf("no case finds %s", kind.Name)
		}
	}
}

func TestLoneNodeIsHealthyOnlyIfMeantToBeAlone(t *testing.T) {
	for seeds, want := range map[uint32]string{0: "serving 0", 1: "serving 0", 3: "degraded 0 too-few-copies"} {
		f := sound(1, []uint64{1})
		f[0].Detail.WantedReplicas, f[0].Detail.Seeds = 3, seeds
		if got := brief(f.judge()); got != want {
			t.Errorf("with %d seeds: got %q, want %q", seeds, got, want)
		}
	}
}

func TestProbesNameNoKey(t *testing.T) {
	f := sound(1, []uint64{1})
	f.replica(1).QuarantineCause = `it cannot read key "secret"`
	if err := CheckReads(f.judge()); err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

// TestMayFailIsExact tries every set of nodes on random layouts, joint changes included.
func TestMayFailIsExact(t *testing.T) {
	const nodes = 7
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		ranges := make([][]uint64, 1+random.IntN(3))
		for i := range ranges {
			for _, n := range random.Perm(nodes)[:3+random.IntN(nodes-2)] {
				ranges[i] = append(ranges[i], uint64(n+1))
			}
		}
		f := sound(nodes, ranges...)
		layout := placement.Ranges(f, nil)
		if replicas := layout[0].Desc.Replicas; random.IntN(3) == 0 {
			replicas[1].Role, replicas[2].Role = wire.Replica_INCOMING, wire.Replica_OUTGOING
		}
		down := 1 << random.IntN(nodes)
		want := nodes
		for stopped := range 1 << nodes {
			up := func(r *wire.Replica) bool { return (stopped|down)>>(r.StoreId-1)&1 == 0 }
			if slices.ContainsFunc(layout, func(r *placement.Range) bool { return !r.Desc.Quorum(up) }) {
				want = min(want, bits.OnesCount(uint(stopped))-1)
			}
		}
		f[bits.TrailingZeros(uint(down))] = nil
		if verdict := f.judge(); verdict.GetReads() && int(verdict.GetMayFail()) != want {
			t.Fatalf("seed %d: %d nodes may fail, but the verdict is %v", seed, want, verdict)
		}
	}
}

func TestProblemsAreLoggedWhileTheyLast(t *testing.T) {
	healthy, outage := sound(3, []uint64{1, 2, 3}), sound(3, []uint64{1, 2, 3})
	outage.replica(1).Serving = false
	var history problemLog
	now := time.Now()
	for i, step := range []struct {
		after time.Duration
		facts facts
		want  string
	}{
		{0, outage, "0 false"}, {time.Second, healthy, "0 false"}, // too brief
		{time.Second, outage, "0 false"}, {time.Second, outage, "1 false"}, {time.Second, outage, "0 false"},
		{remindOutage, outage, "1 false"}, {time.Second, healthy, "0 true"}, {time.Second, healthy, "0 false"},
	} {
		now = now.Add(step.after)
		due, recovered := history.update(step.facts.judge(), now)
		if got := fmt.Sprint(len(due), recovered); got != step.want {
			t.Errorf("step %d: got %q, want %q", i, got, step.want)
		}
	}
}

func TestEveryKindIsInTheManual(t *testing.T) {
	manual := string(must.Get(os.ReadFile("../docs/troubleshooting.md")))
	for _, kind := range Kinds {
		if !strings.Contains(manual, "| `"+kind.Name+"` |") {
			t.Errorf("docs/troubleshooting.md has no row for %s", kind.Name)
		}
	}
}

// H1: a candidate whose disk hangs has the highest term, and an old list of members.
func TestStuckCandidateIsNoAuthority(t *testing.T) {
	leader := &wire.ReplicaStatus{Term: 5, LeaderStore: 1, Serving: true, AppliedIndex: 20}
	candidate, successor := &wire.ReplicaStatus{Term: 6, AppliedIndex: 10}, &wire.ReplicaStatus{Term: 6, LeaderStore: 2}
	if newer(candidate, leader) || !newer(leader, candidate) || !newer(successor, leader) {
		t.Error("the replicas are in the wrong order")
	}
}
