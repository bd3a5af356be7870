package keyspace

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// followInterval is the least time between two calls that only keep a node's marks up to date.
	followInterval = 10 * time.Millisecond
	// floorInterval is how soon a range that failed to reach a new oracle's floor tries again.
	floorInterval = time.Second
)

// followWrites asks the oracle whenever a replica has passed its last answer, so that this
// node can read all its replicas at the newest revision that any has applied. Only the oracle's
// marks show that an idle range is final there, and once the quorum is lost it is too late to ask
// for them. It makes no calls while nothing is written.
func (c *oracleClient) followWrites(records *recordCache) {
	ctx, applied := c.node.ctx, c.node.replicas.Watermark()
	outdated := func() bool {
		last, _ := c.last()
		return applied.Revision() > last.revision && c.router.HasLeader()
	}
	for wait.Sleep(ctx, followInterval) {
		if raised, changed := applied.Raised(), c.router.changed.Next(); !outdated() {
			select {
			case <-raised:
			case <-changed:
			case <-ctx.Done():
			}
		}
		if outdated() {
			// Permissions must be as new as the writes. After a failure, the next pass tries again.
			if _, err := c.now(ctx); err == nil {
				_, _ = records.Access(ctx, false)
			}
		}
	}
}

// followElections has each range that this node leads log one empty entry under a
// new oracle, which cannot tell whether its predecessor granted the range a block.
func (c *oracleClient) followElections() {
	ctx := c.node.ctx
	for askedInTerm := uint64(0); wait.Sleep(ctx, followInterval); {
		changed := c.router.changed.Next()
		if leader, term := c.router.Leader(); leader != 0 && c.node.replicas.Watermark().Revision() > 0 {
			if term != askedInTerm {
				if _, err := c.now(ctx); err == nil {
					askedInTerm = term
				}
			}
			c.reachFloor()
		}
		wait.AtMost(ctx, floorInterval, changed)
	}
}

// reachFloor logs the empty entries. A range that fails is left to the next call.
func (c *oracleClient) reachFloor() {
	var group errgroup.Group
	group.SetLimit(maxParallelReads)
	for l, state := range c.router.localLeaders {
		if mark, granted := c.mark(l.rangeID); !granted && state.Revision() < mark && !state.Locked() {
			group.Go(func() error {
				ctx, cancel := context.WithTimeout(l.ctx, floorInterval)
				defer cancel()
				_, err := l.submit(ctx, nil, nil)
				return err
			})
		}
	}
	_ = group.Wait()
}
