package simulation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/integration/faults"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// steadyAfter is how long a cluster takes to notice a fault and react to it.
	steadyAfter  = 6 * time.Second
	probeTimeout = 3 * time.Second
)

// checkWhileFaulty leaves the faults as they are, and checks the verdict once the cluster has come to rest.
func (w *world) checkWhileFaulty() {
	defer w.load.Ease()()
	w.stopOperator()
	w.clearNetworkFaults()
	for _, h := range w.hosts {
		h.Disk.KeepPower()
	}
	time.Sleep(steadyAfter)
	w.reap()
	if up := w.up(); len(up) > 0 {
		h := faults.Pick(w.random, up)
		w.checkMayFail(h, w.checkVerdict(h))
	}
}

// checkMargin checks, on a whole cluster, that as many nodes may fail as the status says, or else that no more may.
func (w *world) checkMargin(h *host, status *wire.ClusterStatus) {
	if w.oneIn(2) {
		w.checkMayFail(h, status)
		return
	}
	weakest := slices.MinFunc(status.Ranges, func(a, b *wire.RangeSummary) int { return cmp.Compare(len(votersOf(a)), len(votersOf(b))) })
	voters := slices.DeleteFunc(w.up(), func(h *host) bool { return !slices.Contains(votersOf(weakest), h.Config.Name) })
	w.without(voters[:status.Verdict.GetMayFail()+1], func() {
		if up := w.up(); len(up) > 0 {
			h := faults.Pick(w.random, up)
			if _, err := w.probe(h, status.Ranges); err == nil {
				w.t.Fatalf("H1: the store works without more nodes than may fail: %v", status)
			}
			w.checkVerdict(h)
		}
	})
}

func votersOf(r *wire.RangeSummary) (names []string) {
	for _, replica := range r.Replicas {
		if replica.Role != "learner" {
			names = append(names, replica.Node)
		}
	}
	return names
}

// checkVerdict compares a node's verdict with a real read and write through
// it (H1). It returns nil if the node gives none, or it changes meanwhile.
func (w *world) checkVerdict(h *host) *wire.ClusterStatus {
	status := w.status(h)
	if status == nil {
		return nil
	}
	readErr, writeErr := w.probe(h, status.Ranges)
	if after := w.status(h); after == nil || !slices.Equal(after.Problems, status.Problems) || after.Verdict.GetMayFail() != status.Verdict.GetMayFail() {
		return nil
	}
	v := status.Verdict
	w.logf("verdict of %s: %s, %d may fail, %q; read: %v; write: %v", h.Config.Name, v.State, v.GetMayFail(), status.Problems, readErr, writeErr)
	works := readErr == nil && writeErr == nil
	switch {
	case !v.GetWrites() && works:
		w.t.Fatalf("H1: %s serves reads and writes, but says %v", h.Config.Name, v)
	case someRequestsFail(v):
	case v.GetReads() && readErr != nil, v.GetWrites() && writeErr != nil:
		w.t.Fatalf("H1: %s fails a request (%v), but says %v", h.Config.Name, errors.Join(readErr, writeErr), v)
	}
	return status
}

// someRequestsFail reports whether a verdict has a problem whose effect is that, though most requests work.
func someRequestsFail(v *wire.Verdict) bool {
	return slices.ContainsFunc(v.Problems, func(p *wire.Problem) bool { return p.Kind == "node-cut-off" || p.Kind == "lost-keys" })
}

// checkMayFail stops as many nodes as the status allows. The store must go on through h.
func (w *world) checkMayFail(h *host, status *wire.ClusterStatus) {
	v := status.GetVerdict()
	if !v.GetWrites() || v.GetMayFail() == 0 || someRequestsFail(v) {
		return
	}
	others := slices.DeleteFunc(w.up(), func(other *host) bool { return other == h })
	w.random.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	w.without(others[:v.GetMayFail()], func() {
		for deadline := time.Now().Add(3 * steadyAfter); ; time.Sleep(100 * time.Millisecond) {
			err := errors.Join(w.probe(h, status.Ranges))
			// A disk that was full all along may only now hold its node up.
			if err == nil || slices.ContainsFunc(w.hosts, func(h *host) bool { return h.Disk.Full() || h.up && h.Disk.Failed() }) {
				return
			}
			if time.Now().After(deadline) {
				w.t.Fatalf("H1: %s does not serve (%v) after it said %s: %v", h.Config.Name, err, health.Summary(v), status)
			}
		}
	})
}

// without cuts the hosts' power while check runs.
func (w *world) without(hosts []*host, check func()) {
	for _, h := range hosts {
		w.logf("%s fails, to test the verdict", h.Config.Name)
		h.CutPower()
	}
	for _, h := range hosts {
		w.stop(h)
	}
	check()
	for _, h := range hosts {
		w.start(h)
	}
}

func (w *world) status(h *host) *wire.ClusterStatus {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	status, err := wire.NewAdminClient(h.conn).Status(ctx, &wire.ClusterStatusRequest{})
	if err != nil {
		w.logf("%s gives no status: %v", h.Config.Name, err)
	}
	return status
}

// probe reads all keys, and logs a write in each range. That write's condition is
// false, so it changes nothing that the workload would have to explain.
func (w *world) probe(h *host, ranges []*wire.RangeSummary) (readErr, writeErr error) {
	kv := pb.NewKVClient(h.conn)
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	if _, readErr = kv.Range(ctx, &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}); readErr != nil {
		readErr = fmt.Errorf("read: %w", readErr)
	}
	for _, r := range ranges {
		key := append(slices.Clip(r.Start), 0)
		_, err := kv.Txn(ctx, &pb.TxnRequest{
			Compare: []*pb.Compare{{Key: key, Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: -1}}},
			Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: key}}}},
		})
		if err != nil {
			return readErr, fmt.Errorf("write to range %d: %w", r.Id, err)
		}
	}
	return readErr, nil
}
