package testcluster

import (
	"context"
	"fmt"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// settleTime is longer than the placement controller can take to start its next action.
const settleTime = 5 * time.Second

// WaitReplicated waits until every replica on a running node has applied all acknowledged writes.
// An acknowledgement proves only that a quorum has a write, and the node that was called need not be in it.
func (c *Cluster) WaitReplicated() {
	c.t.Helper()
	must.Eventually(c.t, c.checkReplicated)
}

func (c *Cluster) checkReplicated() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	type replica struct {
		node *Node
		id   wire.RangeID
	}
	current := map[replica]bool{}
	var descs []*wire.Descriptor
	for _, n := range c.Running() {
		if n.Parts() == nil {
			return fmt.Errorf("%s has not opened its store", n.Config.Name)
		}
		for _, r := range n.Parts().RaftStore.Replicas() {
			state, err := r.ReadIndex(ctx)
			if err != nil {
				return fmt.Errorf("range %d on %s: %w", r.RangeID(), n.Config.Name, err)
			}
			current[replica{n, r.RangeID()}], descs = true, append(descs, state.Desc())
		}
	}
	// A node that had not applied a split yet did not list the new range.
	for _, desc := range descs {
		for _, n := range c.Running() {
			if desc.On(n.ID()) != nil && !current[replica{n, desc.ID()}] {
				return fmt.Errorf("%s has no replica of range %d yet", n.Config.Name, desc.ID())
			}
		}
	}
	return nil
}

// WaitSettled waits until replicas and leaders have stopped moving, as they do after a split or a new node,
// and then until all writes are replicated.
func (c *Cluster) WaitSettled() {
	c.t.Helper()
	must.Await(c.t, "replicas and leaders to stay where they are", func() bool {
		before := c.Layout()
		time.Sleep(settleTime)
		return c.Layout() == before
	})
	c.WaitReplicated()
}

// Layout returns a text that changes whenever a range changes its replicas or holds an election.
func (c *Cluster) Layout() (layout string) {
	for _, n := range c.Running() {
		for _, r := range n.Parts().RaftStore.Replicas() {
			status := r.Status()
			layout += fmt.Sprintln(n.Config.Name, status.RangeId, status.Desc.GetGeneration(), status.Term, status.LeaderStore)
		}
	}
	return layout
}
