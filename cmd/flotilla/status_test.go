package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

func TestOperatorCommands(t *testing.T) {
	c := startDev(t, 4)
	run := func(args ...string) (string, error) {
		return execute(t, append(args, "--endpoints", c.nodes[0].client)...)
	}
	want := func(text string, args ...string) string {
		t.Helper()
		out, err := run(args...)
		if err != nil || !strings.Contains(out, text) {
			t.Fatalf("%q printed %q, %v; want %q", args, out, err, text)
		}
		return out
	}
	list := func() (ranges []*wire.RangeSummary) {
		t.Helper()
		if err := json.Unmarshal([]byte(want("[", "range", "list", "--output", "json")), &ranges); err != nil {
			t.Fatal(err)
		}
		return ranges
	}
	must.Await(t, "four nodes are members", func() bool {
		out := want("NODE", "status")
		return strings.Contains(out, "n4") && !strings.Contains(out, "joining") && strings.Contains(out, "healthy")
	})

	const boundary = `"a\x00\x1b[2J"`
	want(boundary, "range", "split", "--quoted", boundary)
	if ranges := list(); len(ranges) != 2 || string(ranges[1].Start) != "a\x00\x1b[2J" || !ranges[1].Manual {
		t.Errorf("after a split: %v", ranges)
	}
	want("RANGE", "range", "merge", "--quoted", boundary)
	if _, err := run("range", "merge", "a"); err == nil || !strings.Contains(err.Error(), "no boundary") {
		t.Errorf("a merge where there is no boundary: %v", err)
	}

	spare := map[string]bool{"n1": true, "n2": true, "n3": true, "n4": true}
	ranges := list()
	for _, replica := range ranges[0].Replicas {
		delete(spare, replica.Node)
	}
	for to := range spare {
		want(to, "range", "move", "1", ranges[0].Replicas[0].Node, to)
	}
	want("they agree", "verify")
	want(`"ok": true`, "verify", "--output", "json")

	var victim int
	if _, err := fmt.Sscanf(list()[0].Replicas[2].Node, "n%d", &victim); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Kill(c.pids[victim-1], syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	if out, err := run("verify"); err == nil || !strings.Contains(out, fmt.Sprint("on n", victim)) {
		t.Errorf("verify with a voter down printed %q, %v", out, err)
	}
	want(fmt.Sprintf("node n%d does not answer", victim), "status")
}

func TestStatusPrintsNoControlCharacters(t *testing.T) {
	const hostile = "\x1b]0;title\a\u009b\r"
	var out bytes.Buffer
	printStatus(&out, &wire.ClusterStatus{
		Verdict:  &wire.Verdict{State: hostile, Problems: []*wire.Problem{{Kind: hostile, Cause: hostile, Effect: hostile, Remedy: hostile}}},
		Nodes:    []*wire.NodeSummary{{Name: hostile, Zone: hostile}},
		Ranges:   []*wire.RangeSummary{{Start: []byte(hostile), End: []byte(hostile), Problem: hostile}},
		Repairs:  []*wire.RepairSummary{{Repair: &wire.Repair{Reason: hostile}}},
		LostKeys: [][]byte{[]byte("lost" + hostile)},
	})
	if strings.ContainsAny(out.String(), "\x1b\a\u009b\r") || !strings.Contains(out.String(), `"lost\x1b`) {
		t.Errorf("printed %q", out.String())
	}
}

func TestQuarantinedReplicaIsNamedSoForPeople(t *testing.T) {
	if got := describeReplica(&wire.ReplicaSummary{Node: "n1", Role: "voter", State: "wrong"}); got != "n1(quarantined)" {
		t.Errorf("got %q", got)
	}
}
