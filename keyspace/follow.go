package keyspace

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// followInterval is the least time between two calls to the oracle that only keep this node's marks up to date.
	followInterval = 10 * time.Millisecond
	// floorInterval is how soon a range retries the empty entry that brings it up to a new oracle's floor.
	floorInterval = time.Second
)

// followWrites calls the oracle whenever a local replica has applied a revision above the oracle's last answer. The node
// can then read all its replicas at that revision, even without a quorum: only the oracle's marks show that an idle range
// is final there, and once the quorum is lost it is too late to ask for them. It makes no calls while nothing is written.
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
			// Also refresh the cached permissions, which must be as new as the writes. After a failure, the next pass tries again.
			if _, err := c.now(ctx); err == nil {
				_, _ = records.Access(ctx, false)
			}
		}
	}
}

// followElections has each range that this node leads log one empty entry when range 1 has a new oracle. That oracle cannot
// tell whether its predecessor granted the range a block, so no replica is final until it has applied through the new floor.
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

// reachFloor logs an empty entry in each range that this node leads and that is below the oracle's floor. The next call retries failures.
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
