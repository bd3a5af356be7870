package inprocess

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestPowerCutsUnderLoad guards S3 and A1: one node or all lose power, some in the middle of a Defragment.
func TestPowerCutsUnderLoad(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		l := startLedger(t, c.Client(), 4)
		random := rand.New(rand.NewPCG(1, 1))
		for round := range 12 {
			l.advance(20 + random.IntN(200))
			victims := c.Nodes[random.IntN(3):][:1]
			switch round % 4 {
			case 0:
				victims = c.Nodes
			case 1:
				victims[0].Disk.CutPowerAfter(random.IntN(3))
				_ = victims[0].Parts().Engine.Defragment(t.Context()) // The cut may come before or after its end.
			}
			for _, n := range victims {
				n.Disk.CutPower()
			}
			for _, n := range victims {
				n.Crash()
			}
			for _, n := range victims {
				n.Start()
			}
		}
		l.advance(20)
		l.audit(c.Client())
		waitWhole(t, c)
		if c.Logged("set aside") {
			t.Error("a power cut was taken for damage")
		}
	})
}

// TestLoneNodeKeepsWhatItAcknowledged guards S3 and F4: the first read after a power cut sees the last write.
func TestLoneNodeKeepsWhatItAcknowledged(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		for _, value := range []string{"a", "b", "c"} {
			_, err := c.Client().Put(t.Context(), "k", value)
			must.Succeed(t, err)
			c.Nodes[0].Crash()
			c.Nodes[0].Start()
			resp, err := c.Client().Get(t.Context(), "k")
			if must.Succeed(t, err); len(resp.Kvs) != 1 || string(resp.Kvs[0].Value) != value {
				t.Fatalf("got %v, want %s", resp.Kvs, value)
			}
		}
	})
}

// TestPowerCutAtEveryStepOfTheFirstStart guards J2.
func TestPowerCutAtEveryStepOfTheFirstStart(t *testing.T) {
	for steps, opened := 0, false; !opened; steps++ {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.New(t, testcluster.Options{})
			for _, n := range c.Nodes {
				disk := &storagetest.Disk{Tear: rand.New(rand.NewPCG(1, uint64(steps)))}
				disk.CutPowerAfter(steps)
				_ = n.StartOn(disk) // The cut may come that early.
			}
			time.Sleep(300 * time.Millisecond)
			opened = c.Logged("open to clients") || steps > 60
			for _, n := range c.Nodes {
				n.Crash()
			}
			for _, n := range c.Nodes {
				n.Start()
			}
			c.WaitReady()
			_, err := c.Client().Put(t.Context(), "k", "v")
			must.Succeed(t, err)
			waitWhole(t, c)
		})
	}
}

func TestHungLeaderIsReplaced(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		hung := c.Leader(wire.FirstRange)
		l := startLedger(t, c.Client(c.Running(hung)...), 2)
		l.advance(10)
		resume, began := hung.Disk.Stall(), time.Now()
		c.Leader(wire.FirstRange, hung)
		if took := time.Since(began); took > 4*time.Second {
			t.Errorf("another node led after %v of simulated time", took)
		}
		l.advance(200)
		resume()
		l.audit(c.Client(hung))
		waitWhole(t, c)
	})
}

// TestRollingRestartFailsNoRequest guards R6 for the hand-over of a clean stop.
func TestRollingRestartFailsNoRequest(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		for range 4 {
			leader := c.Leader(wire.FirstRange)
			l := startLedger(t, c.Client(c.Running(leader)...), 8)
			l.advance(50)
			leader.Stop()
			l.advance(50)
			leader.Start()
			l.stop()
			if len(l.errors) > 0 {
				t.Fatal(l.errors)
			}
			waitWhole(t, c)
		}
	})
}
