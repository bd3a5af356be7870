package soak

import (
	"context"
	"errors"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/integration/faults"
	"github.com/flotilla-kv/flotilla/integration/workload"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
)

var (
	seed     = flag.Uint64("seed", 1, "chooses the faults and the requests")
	duration = flag.Duration("duration", time.Second, "for how long new rounds begin")
)

const (
	faultsPerRound = 6
	faultPause     = time.Second
	// smallCache holds a few index pages, so that all are evicted all the time.
	smallCache = "8KiB"
)

// rig is a cluster of processes with its workload.
type rig struct {
	*cluster.Cluster
	t        *testing.T
	random   *rand.Rand
	nodes    []workload.Node
	workload *workload.Workload
	dir      string
	// tampered is the node, if any, whose files this round has spoilt.
	tampered *cluster.Node
	logRead  map[*cluster.Node]int
	// logf writes beside the history, since an hour's faults are too many to show.
	logf func(format string, args ...any)
}

func newRig(t *testing.T, c *cluster.Cluster) *rig {
	t.Logf("seed %d", *seed)
	r := &rig{Cluster: c, t: t, random: rand.New(rand.NewPCG(*seed, 0)), dir: cluster.Dir(t, "history"), logRead: map[*cluster.Node]int{}}
	file, err := os.Create(filepath.Join(r.dir, "faults.log"))
	must.Succeed(t, err)
	t.Cleanup(func() { must.Succeed(t, file.Close()) })
	r.logf = log.New(file, "", log.Lmicroseconds).Printf
	for _, n := range c.Nodes {
		r.nodes = append(r.nodes, workload.Node{Name: n.Name, Conn: n.Conn()})
	}
	r.workload = &workload.Workload{Nodes: func() []workload.Node { return r.nodes }, Pause: 25 * time.Millisecond, Seed: *seed}
	r.settle()
	return r
}

// round runs the workload and the operator during trouble, which must leave no node paused or isolated.
func (r *rig) round(trouble func()) workload.Summary {
	round, err := r.workload.Begin()
	must.Succeed(r.t, err)
	defer round.Abandon()
	stopOperator := faults.Operator{
		Nodes: r.workload.Nodes, Random: rand.New(rand.NewPCG(r.random.Uint64(), 0)), Pause: time.Second, Logf: r.logf,
	}.Start()
	defer stopOperator()
	trouble()
	stopOperator()
	r.settle()
	summary, err := round.End(r.dir)
	must.Succeed(r.t, err)
	r.settle()
	r.checkLogs()
	return summary
}

func (r *rig) checkLogs() {
	for _, n := range r.Nodes {
		text := n.Log()
		for line := range strings.Lines(text[r.logRead[n]:]) {
			must.Succeed(r.t, faults.CheckLogLine(line, n == r.tampered))
		}
		r.logRead[n] = len(text)
	}
	r.tampered = nil
}

func (r *rig) settle() {
	r.Start()
	cluster.Eventually(r.t, "the cluster to be whole", func(ctx context.Context) error { return faults.Whole(ctx, r.nodes) })
}

func (r *rig) pause(mean time.Duration) {
	time.Sleep(time.Duration(min(r.random.ExpFloat64(), 5) * float64(mean)))
}

// TestSoak guards R1 to R5, S3 and A4 to A8.
func TestSoak(t *testing.T) {
	s := &soak{backups: map[*cluster.Node]string{}}
	s.rig = newRig(t, cluster.New(t, cluster.Options{System: cluster.Flotilla, Nodes: 4, Proxy: true, Config: map[string]any{
		"ranges.dead_after": "5s", "repair.check_interval": "2s", "storage.cache_size": smallCache,
	}}))
	var samples []usage
	for began := time.Now(); time.Since(began) < *duration; {
		summary := s.round(s.trouble)
		samples = append(samples, measure(t, s.survivor()))
		t.Logf("%v: round %d: %+v %v", time.Since(began).Round(time.Second), len(samples), summary, samples[len(samples)-1])
	}
	must.Succeed(t, growth(samples))
}

type soak struct {
	*rig
	// backups are earlier copies of the nodes' directories.
	backups map[*cluster.Node]string
}

func (s *soak) survivor() *cluster.Node { return s.Nodes[0] }
func (s *soak) mortal() *cluster.Node   { return faults.Pick(s.random, s.Nodes[1:]) }

// trouble damages at most one directory, while the cluster is whole, and goes on to faults that pass.
func (s *soak) trouble() {
	s.damage(s.mortal())
	for range faultsPerRound {
		s.pause(faultPause)
		switch n, choice := faults.Pick(s.random, s.Nodes), s.random.IntN(10); {
		case choice < 3:
			s.kill(s.mortal(), s.tampered == nil && s.random.IntN(3) == 0)
		case choice < 4:
			for _, n := range s.Nodes[1:] {
				s.kill(n, false)
			}
		case choice < 7 && n.Running():
			s.logf("pause %s", n.Name)
			n.Pause()
		default:
			s.logf("isolate %s", n.Name)
			n.Isolate()
		}
		if s.pause(faultPause); s.random.IntN(3) > 0 {
			s.heal()
		}
	}
	s.heal()
}

func (s *soak) kill(n *cluster.Node, loseCommit bool) {
	s.logf("kill %s; it loses its last commit: %v", n.Name, loseCommit)
	n.Kill()
	if loseCommit {
		must.Succeed(s.t, faults.LoseCommit(n.DataDir))
	}
}

func (s *soak) heal() {
	s.logf("heal")
	for _, n := range s.Nodes {
		n.Reconnect()
		n.Resume()
	}
	s.Start()
	s.WaitReady()
}

func (s *soak) damage(n *cluster.Node) {
	switch choice := s.random.IntN(7); {
	case choice == 0:
		s.logf("wipe %s", n.Name)
		n.Kill()
		must.Succeed(s.t, os.RemoveAll(n.DataDir))
	case choice == 1 && s.backups[n] != "":
		s.logf("roll %s back", n.Name)
		s.tampered = n
		n.Kill()
		must.Succeed(s.t, faults.Replace(n.DataDir, s.backups[n]))
		s.Start()
		// Every peer must be there to detect it.
		cluster.Eventually(s.t, n.Name+" to set its files aside", func(context.Context) error {
			if !storage.HasSetAside(n.DataDir) {
				return errors.New("it has not")
			}
			return nil
		})
	case choice == 2:
		s.logf("copy the directory of %s", n.Name)
		n.Kill()
		s.backups[n] = n.DataDir + ".backup"
		must.Succeed(s.t, faults.Replace(s.backups[n], n.DataDir))
		must.Succeed(s.t, os.RemoveAll(filepath.Join(s.backups[n], "set-aside"))) // Its return is the sign of a rollback found out.
	case choice == 3:
		must.Succeed(s.t, n.Stop())
		file, err := faults.Rot(s.random, n.DataDir)
		must.Succeed(s.t, err)
		s.logf("rot in %s of %s", file, n.Name)
		s.tampered = n
	case choice == 4:
		n.Kill() // A clean stop would leave no tail.
		rows, err := faults.RotIndex(s.random, n.DataDir)
		must.Succeed(s.t, err)
		s.logf("rot in %d index rows of %s", rows, n.Name)
		s.tampered = n
	}
	s.Start()
}
