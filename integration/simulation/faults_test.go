package simulation

import (
	"context"
	"errors"
	"os"
	"slices"
	"syscall"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/integration/faults"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

type fault struct {
	name   string
	weight int
	do     func(*world, *host)
}

// A fault lasts until a later one undoes it, so they overlap. A lone node survives these.
var nodeFaults = []fault{
	{"cut the power", 6, (*world).cutPower},
	{"cut the power during a write", 5, func(w *world, h *host) { h.Disk.CutPowerAfter(w.random.IntN(20)) }},
	{"cut the power during a start", 2, (*world).falseStart},
	{"cut all power", 2, (*world).blackout},
	{"restart", 2, func(w *world, h *host) { w.stop(h); w.start(h) }},
	{"fail the disk", 1, func(_ *world, h *host) { h.Disk.Fail(syscall.EIO) }},
	{"stall the disk", 3, func(_ *world, h *host) { h.resume(); h.resume = h.Disk.Stall() }},
	{"fill the disk", 1, func(_ *world, h *host) { h.Disk.SetFull(true) }},
	{"rot in the index", 3, (*world).rotIndex},
	{"storm", 4, (*world).storm},
}

// These need other nodes.
var clusterFaults = []fault{
	{"isolate", 5, func(_ *world, h *host) { h.Isolate() }},
	{"block some routes", 5, (*world).blockRoutes},
	{"reset connections", 3, (*world).resetConnections},
	{"rot", 3, (*world).rot},
	{"misread for a while", 2, (*world).misread},
	{"condemn replicas", 4, (*world).condemn},
	{"wipe", 2, (*world).wipe},
	{"roll back", 2, (*world).rollBack},
	{"join", 1, (*world).join},
	{"leave", 2, (*world).leave},
}

// inflict leaves out some kinds of fault, so that the others meet more often.
func (w *world) inflict(count int) {
	catalogue := nodeFaults
	if len(w.hosts) > 1 {
		catalogue = slices.Concat(nodeFaults, clusterFaults)
	}
	var deck []fault
	for i, f := range catalogue {
		if i == 0 || !w.oneIn(3) {
			deck = append(deck, slices.Repeat([]fault{f}, f.weight)...)
		}
	}
	// Faults that pile up soon stop the cluster. One at a time, they let it move on without their victim.
	singly := w.oneIn(2)
	for range count {
		if w.login.stale() {
			w.settle()
		}
		f, h := faults.Pick(w.random, deck), w.victim()
		if w.oneIn(2) {
			w.ambush()
		}
		w.logf("fault: %s (%s)", f.name, h.Config.Name)
		f.do(w, h)
		w.startOperator()
		w.pause(faultPause / 2)
		w.reap()
		if w.oneIn(8) {
			w.checkWhileFaulty()
		}
		switch choice := w.random.IntN(4); {
		case singly:
			w.pause(faultPause * 2)
			w.heal()
			w.pause(faultPause / 2)
		case choice == 0:
			w.revive()
		case choice == 1:
			w.heal()
			w.pause(faultPause * 2)
		}
	}
}

func (w *world) pause(mean time.Duration) {
	time.Sleep(time.Duration(w.random.ExpFloat64() * float64(mean)))
}

// ambush waits a while for the moment when the first node has split, merged or moved a range.
func (w *world) ambush() {
	generations := func() (sum uint64) {
		for _, h := range w.hosts {
			for _, r := range h.replicas() {
				if view := r.Storage().View(); view != nil {
					sum += view.State().Desc.Generation
				}
			}
		}
		return sum
	}
	for before, began := generations(), time.Now(); generations() == before && time.Since(began) < faultPause; {
		time.Sleep(time.Millisecond)
	}
}

func (h *host) replicas() []*raftstore.Replica {
	if p := h.Parts(); p != nil {
		return p.RaftStore.Replicas()
	}
	return nil
}

// victim favours the node that runs the clock.
func (w *world) victim() *host {
	victim, clock := faults.Pick(w.random, w.hosts), w.oneIn(3)
	for _, h := range w.hosts {
		if r := h.Replica(wire.FirstRange); clock && r != nil && r.Leadership().Serving {
			return h
		}
	}
	return victim
}

func (w *world) cutPower(h *host) {
	if w.oneIn(3) {
		h.Isolate() // Its peers hear nothing of it.
	}
	h.CutPower()
	w.afterPowerCut(h)
}

func (w *world) afterPowerCut(h *host) {
	w.stop(h)
	// After rot, the commit before may be damaged too.
	if w.oneIn(3) && !w.damaged {
		w.logf("%s loses its last commit", h.Config.Name)
		must.Succeed(w.t, faults.LoseCommit(h.Config.DataDir))
	}
}

func (w *world) falseStart(h *host) {
	w.cutPower(h)
	disk := w.newDisk()
	disk.CutPowerAfter(w.random.IntN(8))
	w.startOn(h, disk)
}

func (w *world) blackout(*host) {
	for _, h := range w.hosts {
		h.CutPower()
	}
	for _, h := range w.hosts {
		w.afterPowerCut(h)
	}
	w.revive()
}

func (w *world) blockRoutes(h *host) {
	for _, other := range w.hosts {
		if other != h {
			w.cluster.Network.Block(h.Host, other.Host, w.oneIn(2))
			w.cluster.Network.Block(other.Host, h.Host, w.oneIn(2))
		}
	}
}

func (w *world) resetConnections(h *host) {
	for _, other := range w.hosts {
		if w.oneIn(2) {
			w.cluster.Network.Reset(h.Host, other.Host)
		} else {
			w.cluster.Network.Reset(other.Host, h.Host)
		}
	}
}

func (w *world) clearNetworkFaults() {
	w.cluster.Network.SetFaults(testcluster.NetworkFaults{Random: w.fork(), Latency: time.Millisecond})
}

func (w *world) storm(*host) {
	w.cluster.Network.SetFaults(testcluster.NetworkFaults{
		Random:   w.fork(),
		Latency:  faults.Pick(w.random, []time.Duration{time.Millisecond, 10 * time.Millisecond, 50 * time.Millisecond}),
		Loss:     faults.Pick(w.random, []float64{0, 0.02, 0.2}),
		Late:     faults.Pick(w.random, []float64{0.02, 0.3}),
		Lateness: faults.Pick(w.random, []time.Duration{10 * time.Millisecond, 2 * time.Second}),
	})
}

// mayDamage waits until the cluster can spare what the host holds, and reports whether it is still a member.
func (w *world) mayDamage(h *host) bool {
	if w.damaged || slices.ContainsFunc(w.hosts, func(h *host) bool { return h.leaving }) {
		w.settle()
	}
	w.damaged = true
	return slices.Contains(w.hosts, h)
}

// rot spares the files of a crash, in which a damaged last write cannot be told from a torn one.
func (w *world) rot(h *host) {
	w.settle()
	if !w.mayDamage(h) {
		return
	}
	w.tampered = append(w.tampered, h.Config.Name)
	running := w.oneIn(2)
	if running {
		synctest.Wait()
	} else {
		w.stop(h)
	}
	file, err := faults.Rot(w.random, h.Config.DataDir)
	must.Succeed(w.t, err)
	w.logf("rot in %s of %s, running %v", file, h.Config.Name, running)
	if running {
		// Only a start reads the journal, and there is no knowing that it is sound until then.
		w.pause(2 * faultPause)
		w.stop(h)
	}
	w.start(h)
}

// rotIndex guards I3. Only a running or crashed store has a tail.
func (w *world) rotIndex(h *host) {
	w.settle()
	if !w.mayDamage(h) {
		return
	}
	w.tampered = append(w.tampered, h.Config.Name)
	state := faults.Pick(w.random, []string{"running", "crashed", "stopped"})
	if state == "crashed" {
		h.CutPower()
	}
	if state != "running" {
		w.stop(h)
	}
	synctest.Wait()
	rows, err := faults.RotIndex(w.random, h.Config.DataDir)
	must.Succeed(w.t, err)
	w.logf("rot in %d index rows of %s, which is %s", rows, h.Config.Name, state)
	w.start(h)
}

// misread flips bits and flips them back. The disk stands still meanwhile, or the damage would be copied.
func (w *world) misread(h *host) {
	w.settle()
	if !w.mayDamage(h) {
		return
	}
	w.tampered = append(w.tampered, h.Config.Name)
	resume := h.Disk.Stall()
	defer resume()
	synctest.Wait()
	undo, err := faults.Misread(w.random, h.Config.DataDir)
	must.Succeed(w.t, err)
	w.pause(faultPause)
	synctest.Wait()
	must.Succeed(w.t, undo())
}

// condemn does what finding a lost record does. Rot alone seldom gets that far.
func (w *world) condemn(h *host) {
	if h != w.quarantined && !w.mayDamage(h) {
		return
	}
	w.quarantined = h
	for _, r := range h.replicas() {
		if !w.oneIn(3) {
			go func() {
				_ = r.Storage().Quarantine("the test says so") // The disk may have failed.
				r.Wake()
			}()
		}
	}
}

func (w *world) wipe(h *host) {
	if !w.mayDamage(h) {
		return
	}
	h.CutPower()
	w.stop(h)
	must.Succeed(w.t, os.RemoveAll(h.Config.DataDir))
}

// rollBack happens on a whole cluster, so that every peer can detect it.
func (w *world) rollBack(h *host) {
	if h.backup == "" {
		w.stop(h)
		if _, err := os.Stat(h.Config.DataDir); err != nil {
			return
		}
		h.backup = w.t.TempDir()
		must.Succeed(w.t, faults.Replace(h.backup, h.Config.DataDir))
	}
	w.settle()
	if !w.mayDamage(h) {
		return
	}
	time.Sleep(time.Second)
	h.CutPower()
	w.stop(h)
	must.Succeed(w.t, faults.Replace(h.Config.DataDir, h.backup))
	w.tampered = append(w.tampered, h.Config.Name)
	w.logf("%s goes back to its copy", h.Config.Name)
	w.settle()
}

func (w *world) join(*host) {
	if len(w.hosts) < 6 {
		w.adopt(w.cluster.NewNode())
	}
}

func (w *world) leave(h *host) {
	// With two seeds left, a wiped one still finds the cluster.
	seeds := slices.DeleteFunc(slices.Clone(w.hosts), func(other *host) bool {
		return other == h || !slices.Contains(h.Config.Cluster.Seeds, other.Config.Peer.Listen)
	})
	if len(w.hosts) <= 3 || len(seeds) < 2 || w.damaged || slices.ContainsFunc(w.hosts, func(h *host) bool { return h.leaving }) {
		return
	}
	h.leaving = true
	ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
	defer cancel()
	w.logf("%v", w.finishLeaving(ctx))
}

// finishLeaving asks for the removal of the node that is leaving, and returns nil if there is none.
func (w *world) finishLeaving(ctx context.Context) error {
	i := slices.IndexFunc(w.hosts, func(h *host) bool { return h.leaving })
	if i < 0 {
		return nil
	}
	leaver, other := w.hosts[i], w.hosts[(i+1)%len(w.hosts)]
	_, err := pb.NewClusterClient(other.conn).MemberRemove(ctx, &pb.MemberRemoveRequest{ID: uint64(leaver.ID())})
	return errors.Join(errors.New(leaver.Config.Name+" has not left yet"), err)
}
