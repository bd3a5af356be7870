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
	// floorInterval is how soon a range that failed to reach a new clock's floor tries again.
	floorInterval = time.Second
)

// clockFollower keeps a node able to read all its replicas at the revision of
// the furthest. An idle range is known to be final at a revision only from the
// clock's marks, and once the quorum is lost it is too late to ask for them.
// It calls nobody while nothing is written and the clock stays where it is.
type clockFollower struct{ k *Keyspace }

// followWrites asks the clock whenever a replica has passed its last answer.
func (f clockFollower) followWrites() {
	k, applied := f.k, f.k.store.Watermark()
	for wait.Sleep(k.ctx, followInterval) {
		raised, news := applied.Raised(), k.routes.news.Next()
		if last, _ := k.clock.last(); applied.Revision() <= last.revision || !k.hasLeader() {
			select {
			case <-raised:
			case <-news:
			case <-k.ctx.Done():
			}
		}
		if last, _ := k.clock.last(); applied.Revision() > last.revision && k.hasLeader() {
			// Permissions must be as new as the writes. After a failure, the next turn tries again.
			if _, err := k.askClock(k.ctx); err == nil {
				_, _ = k.Access(k.ctx, false)
			}
		}
	}
}

// followElections has each range that this node leads log one empty entry under
// a new clock, which cannot tell whether its predecessor left the range a block.
func (f clockFollower) followElections() {
	k := f.k
	for asked := uint64(0); wait.Sleep(k.ctx, followInterval); {
		news := k.routes.news.Next()
		if leader, term := k.Leader(); leader != 0 && k.store.Watermark().Revision() > 0 {
			if term != asked {
				if _, err := k.askClock(k.ctx); err == nil {
					asked = term
				}
			}
			f.reachFloor()
		}
		select {
		case <-news:
		case <-time.After(floorInterval):
		case <-k.ctx.Done():
		}
	}
}

// reachFloor leaves a range that fails to the next call.
func (f clockFollower) reachFloor() {
	var group errgroup.Group
	group.SetLimit(maxParallelReads)
	for o, state := range f.k.routes.led() {
		if mark, granted := f.k.clock.mark(o.id); !granted && state.Revision() < mark && !state.Locked() {
			group.Go(func() error {
				ctx, cancel := context.WithTimeout(o.ctx, floorInterval)
				defer cancel()
				_, err := o.submit(ctx, nil, nil)
				return err
			})
		}
	}
	_ = group.Wait()
}
