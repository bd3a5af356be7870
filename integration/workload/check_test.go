package workload

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// The operations of sample, by position.
const (
	firstPut = iota
	timedOutPut
	latestRead
	leasedPut
	pastRead
)

// sample is a sound history with gaps, an unknown outcome, two takers of the lock, and an expiry.
func sample() *history {
	holder, waiter := &lease{id: 1, ttl: 100}, &lease{id: 2, ttl: 100}
	a1 := record{"a", "1", 11, 11, 1, 0}
	a2 := record{"a", "2", 11, 13, 2, 0}
	b := record{"b", "3", 15, 15, 1, holder.id}
	holder.renewals, holder.lock = []call{{began: 1, returned: 2}}, &call{began: 80, returned: 81}
	waiter.renewals, waiter.lock = []call{{began: 3, returned: 4}}, &call{began: 82, returned: 110}
	waiter.revocations = []call{{began: 120, returned: 121}}
	write := func(r record) request {
		return single(step{verb: put, keys: span{start: r.key}, value: r.value, lease: r.lease})
	}
	found := func(records ...record) reply { return reply{true, []result{{int64(len(records)), records}}} }
	return &history{
		start: moment{revision: 10},
		events: []record{
			a1, a2, b,
			{holder.lockKey(), "", 16, 16, 1, holder.id}, {waiter.lockKey(), "", 17, 17, 1, waiter.id},
			{key: "b", mod: 18}, {key: holder.lockKey(), mod: 18},
			{key: waiter.lockKey(), mod: 19},
		},
		operations: []operation{
			firstPut:    {call{began: 10, returned: 11}, write(a1), found(), 11},
			timedOutPut: {call: call{began: 20, returned: 21, err: rpctypes.ErrGRPCTimeout}, request: write(a2)},
			latestRead:  {call{began: 30, returned: 31}, single(step{verb: get, keys: everything}), found(a2), 14},
			leasedPut:   {call{began: 40, returned: 41}, write(b), found(), 15},
			pastRead:    {call{began: 50, returned: 51}, single(step{verb: get, keys: everything, revision: 12}), found(a1), 15},
		},
		compactions: []compaction{{call{began: 60, returned: 61}, 13}},
		leases:      []*lease{holder, waiter},
		watches: []*watch{{keys: span{"a", "b"}, created: 10, deliveries: []delivery{
			{at: 12, revision: 11, events: []record{a1}, previous: []record{{}}},
			{at: 25, revision: 13, events: []record{a2}, previous: []record{a1}},
			{at: 45, revision: 15},
		}}},
	}
}

func TestSoundHistoryPasses(t *testing.T) {
	if err := sample().check(filepath.Join(t.TempDir(), "picture")); err != nil {
		t.Fatal(err)
	}
}

func TestBadHistoriesFail(t *testing.T) {
	for name, bad := range map[string]struct {
		want  string
		spoil func(*history)
	}{
		"lost write": {"acknowledged write is missing", func(h *history) { h.events = slices.Delete(h.events, 2, 3) }},
		"write applied twice": {"no order", func(h *history) {
			h.events = append(h.events, record{"a", "2", 11, 20, 3, 0})
		}},
		"write from nowhere": {"nothing explains", func(h *history) { h.events = append(h.events, record{"z", "9", 20, 20, 1, 0}) }},
		"write before its call": {"no order", func(h *history) {
			h.operations[timedOutPut].began, h.operations[timedOutPut].returned = 35, 36
		}},
		"wrong header": {"R3", func(h *history) { h.operations[firstPut].revision = 12 }},
		"stale read": {"no order", func(h *history) {
			h.operations[latestRead].began, h.operations[latestRead].returned = 42, 43
		}},
		"read that differs from its revision": {"R2", func(h *history) { h.operations[latestRead].revision = 12 }},
		"wrong serializable read": {"R2", func(h *history) {
			h.operations[latestRead].request.serializable, h.operations[latestRead].revision = true, 12
		}},
		"wrong past":            {"R2", func(h *history) { h.operations[pastRead].request.then[0].revision = 13 }},
		"revision not final":    {"revision 15 was shown", func(h *history) { h.watches[0].deliveries[2].at = 39 }},
		"compacted, yet read":   {"compacted revision was read", func(h *history) { h.compactions[0].call = call{began: 46, returned: 47} }},
		"compacted by nobody":   {"nobody compacted", func(h *history) { h.operations[pastRead].err = rpctypes.ErrGRPCCompacted }},
		"shown, yet future":     {"unexpected error", func(h *history) { h.operations[pastRead].err = rpctypes.ErrGRPCFutureRev }},
		"live lease not found":  {"live lease", func(h *history) { h.operations[leasedPut].err = rpctypes.ErrGRPCLeaseNotFound }},
		"error without a fault": {"unexpected error", func(h *history) { h.calm = true }},
		"early expiry":          {"no order", func(h *history) { h.leases[0].ttl = 200 }},
		"expiry in two steps": {"nothing explains", func(h *history) {
			h.events[6].mod, h.events[7].mod = 19, 20
		}},
		"lease gone before its keys": {"no order", func(h *history) {
			h.leases[1].renewals = append(h.leases[1].renewals, call{began: 104, returned: 105, err: rpctypes.ErrGRPCLeaseNotFound})
			h.operations = append(h.operations, operation{call{began: 115, returned: 116}, single(step{verb: get, keys: span{start: "c"}}), reply{true, []result{{}}}, 18})
		}},
		"key outlives lease": {"outlived", func(h *history) { h.events = h.events[:7] }},
		"lock held twice":    {"no order", func(h *history) { h.leases[1].lock.returned = 90 }},
		"event skipped":      {"R5", func(h *history) { h.watches[0].deliveries = h.watches[0].deliveries[1:] }},
		"event repeated":     {"R5", func(h *history) { h.watches[0].deliveries[2] = h.watches[0].deliveries[1] }},
		"early progress":     {"R5", func(h *history) { h.watches[0].deliveries[0].revision = 13 }},
		"wrong previous":     {"replaced", func(h *history) { h.watches[0].deliveries[1].previous[0] = record{} }},
		"needless cancel":    {"R4", func(h *history) { h.watches[0].deliveries[2] = delivery{at: 70, compacted: 13} }},
		"events out of order": {"after revision", func(h *history) {
			h.events[0], h.events[1] = h.events[1], h.events[0]
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h, picture := sample(), filepath.Join(t.TempDir(), "picture")
			bad.spoil(h)
			if err := h.check(picture); err == nil || !strings.Contains(err.Error(), bad.want) {
				t.Errorf("got %v, want %q", err, bad.want)
			}
			if _, err := os.Stat(picture); err != nil {
				t.Error(err)
			}
		})
	}
}
