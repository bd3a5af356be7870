package main

import (
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// settleTime lets placement finish moving replicas and leaders, and idle ranges fall asleep.
const settleTime = 30 * time.Second

func splitPause(t *trial) {
	c := t.start(cluster.Options{})
	t.fill(100_000, 256)
	s := t.driveWhile(8, t.randomPuts(256), func() { c.Split(boundaries(16)...) })
	t.record(pause, s.percentile(100))
}

func idleRanges(t *trial) {
	t.startRanges(1000)
	t.fill(10_000, 256)
	time.Sleep(settleTime)
	before := t.serverCPU()
	time.Sleep(settleTime)
	t.record(idleCPU, 100*slices.Max(t.serverCPUSince(before)).Seconds()/settleTime.Seconds())
}

func grow(t *trial) {
	busiestPerPut := func(nodes int) float64 {
		c := t.start(cluster.Options{Nodes: nodes, Config: map[string]any{"ranges.replicas": 3}})
		defer c.Kill()
		t.fill(100_000, 256)
		c.Split(boundaries(16)...)
		time.Sleep(settleTime)
		s := t.drive(256, t.randomPuts(256))
		return slices.Max(s.cpu).Seconds() / float64(len(s.latencies))
	}
	t.record(busiestCPU, 100*busiestPerPut(6)/busiestPerPut(3))
}
