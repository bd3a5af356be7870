package simulation

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/faults"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// Disasters strike a whole cluster at rest, between two rounds. None may change
// the keys, which the next round checks when it begins.
var disasters = []struct {
	name string
	do   func(*world)
}{
	{"a value is unreadable everywhere for a while", (*world).unreadableValue},
	{"a quorum is lost for good", (*world).loseQuorum},
	{"everything is lost, and restored", (*world).loseEverything},
}

// unreadableValue guards K1.
func (w *world) unreadableValue() {
	key, value := []byte("unreadable"), []byte("a value that no other key has")
	h, ctx := faults.Pick(w.random, w.hosts), w.t.Context()
	kv := pb.NewKVClient(h.conn)
	must.Get(kv.Put(ctx, &pb.PutRequest{Key: key, Value: value}))
	time.Sleep(2 * time.Second) // until it is flushed

	spoilt := slices.Clone(value)
	spoilt[w.random.IntN(len(value))] ^= 1 << w.random.IntN(8)
	replace := func(from, to []byte) {
		for _, h := range w.hosts {
			w.tampered = append(w.tampered, h.Config.Name)
			must.Succeed(w.t, faults.Substitute(h.Config.DataDir, from, to))
		}
	}
	replace(value, spoilt)
	if reply, err := kv.Range(ctx, &pb.RangeRequest{Key: key}); err == nil && !bytes.Equal(reply.Kvs[0].Value, value) {
		w.t.Fatalf("S5: a damaged value was served: %v", reply)
	}
	// Whether this fails or not, the replicas must agree.
	_, err := kv.Txn(ctx, &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: key, Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: value}}},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("unreadable, compared")}}}},
	})
	w.logf("a compare of the unreadable value: %v", err)
	time.Sleep(steadyAfter)
	w.checkVerdict(h)
	if w.oneIn(2) {
		w.without(w.up(), func() {})
		time.Sleep(steadyAfter)
	}
	replace(spoilt, value)

	must.Eventually(w.t, func() error {
		reply, err := kv.Range(ctx, &pb.RangeRequest{Key: key})
		if err == nil && !bytes.Equal(reply.Kvs[0].Value, value) {
			w.t.Fatalf("K1: the value came back as %v", reply)
		}
		return err
	})
	w.settle()
	must.Get(kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: key, RangeEnd: []byte("v")}))
}

// loseQuorum guards K3. It leaves every range a voter, so that nothing need be lost.
func (w *world) loseQuorum() {
	time.Sleep(2 * time.Second) // until every voter has the whole log
	ranges := w.status(w.hosts[0]).GetRanges()
	var lost []*host
	for _, i := range w.random.Perm(len(w.hosts)) {
		more := append(slices.Clip(lost), w.hosts[i])
		if !slices.ContainsFunc(ranges, func(r *wire.RangeSummary) bool { return survivors(r, more) == 0 }) {
			lost = more
		}
	}
	if !slices.ContainsFunc(ranges, func(r *wire.RangeSummary) bool { return 2*survivors(r, lost) <= len(votersOf(r)) }) {
		return
	}
	w.without(lost, func() {
		w.wipeAll(lost)
		if w.oneIn(2) {
			w.without(w.up(), func() {})
		}
		time.Sleep(steadyAfter)
		h := faults.Pick(w.random, w.up())
		must.Succeed(w.t, w.logIn(h))
		if v := w.status(h).GetVerdict(); v == nil || v.GetReads() {
			w.t.Fatalf("K3: without a quorum, %s says %v", h.Config.Name, v)
		}
		admin := wire.NewAdminClient(h.conn)
		plan := must.Get(admin.PlanRecovery(w.t.Context(), &wire.ClusterStatusRequest{}))
		w.logf("recover through %s: %v", h.Config.Name, plan)
		must.Get(admin.Recover(w.t.Context(), plan))
		must.Succeed(w.t, w.logIn(h))
		w.reseed()
	})
}

func survivors(r *wire.RangeSummary, lost []*host) int {
	return len(slices.DeleteFunc(votersOf(r), func(name string) bool {
		return slices.ContainsFunc(lost, func(h *host) bool { return h.Config.Name == name })
	}))
}

// loseEverything guards K6. It restores on some nodes, and starts most of them.
func (w *world) loseEverything() {
	snapshot := w.snapshot(faults.Pick(w.random, w.hosts))
	for _, h := range w.hosts {
		h.CutPower()
		w.stop(h)
	}
	w.wipeAll(w.hosts)
	w.reseed()
	order, options := w.random.Perm(len(w.hosts)), backup.RestoreOptions{Bump: faults.Pick(w.random, []int64{0, 1000})}
	for i, place := range order {
		if h := w.hosts[place]; i == 0 || w.oneIn(2) {
			w.logf("restore on %s", h.Config.Name)
			must.Get(backup.Restore(w.t.Context(), io.NewSectionReader(bytes.NewReader(snapshot), 0, int64(len(snapshot))), h.Config.DataDir, options))
		}
	}
	for _, place := range order[:len(order)/2+1] {
		w.start(w.hosts[place])
	}
	first := w.hosts[order[0]]
	must.Eventually(w.t, func() error {
		if err := w.logIn(first); err != nil {
			return err
		}
		return errors.Join(w.probe(first, []*wire.RangeSummary{{}}))
	})
}

func (w *world) snapshot(h *host) (file []byte) {
	stream := must.Get(pb.NewMaintenanceClient(h.conn).Snapshot(w.t.Context(), &pb.SnapshotRequest{}))
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return file
		}
		must.Succeed(w.t, err)
		file = append(file, piece.Blob...)
	}
}

func (w *world) wipeAll(hosts []*host) {
	for _, h := range hosts {
		must.Succeed(w.t, os.RemoveAll(h.Config.DataDir))
	}
}

// reseed has the stopped hosts list the present ones as their seeds.
func (w *world) reseed() {
	var seeds []string
	for _, h := range w.hosts {
		seeds = append(seeds, h.Config.Peer.Listen)
	}
	for _, h := range w.hosts {
		if !h.up {
			h.Config.Cluster.Seeds = seeds
		}
	}
}
