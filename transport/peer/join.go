package peer

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	helloTimeout = time.Second
	// standByTimeout lets a seed survey the other nodes first, and give up on one that is stuck.
	standByTimeout = 5 * time.Second
	// Seeds are asked eagerly at first, and then once every maxSeedPause.
	minSeedPause = 20 * time.Millisecond
	maxSeedPause = time.Second
	// quietWait is how long a node waits for its seeds before it says so, and again every remindWait.
	quietWait  = 2 * time.Second
	remindWait = time.Minute
)

// answer is what one seed said, or why it did not.
type answer struct {
	*wire.HelloResponse
	seed string
	err  error
}

func (a answer) store() wire.StoreID { return wire.StoreID(a.GetSelf().GetStoreId()) }

func askSeeds(ctx context.Context, opts Options, seeds []string, req *wire.HelloRequest) []answer {
	timeout := helloTimeout
	if req.WantsRejoin {
		timeout = standByTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answers := make([]answer, len(seeds))
	var asking sync.WaitGroup
	for i, seed := range seeds {
		asking.Go(func() {
			hello, err := askSeed(ctx, opts, seed, req)
			answers[i] = answer{hello, seed, err}
		})
	}
	asking.Wait()
	return answers
}

func askSeed(ctx context.Context, opts Options, seed string, req *wire.HelloRequest) (*wire.HelloResponse, error) {
	conn, err := dial(opts, seed)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	hello, err := wire.NewMeetingClient(conn).Hello(ctx, req)
	if err == nil && hello.Protocol != Protocol {
		return nil, fmt.Errorf("it speaks protocol %d, and this node speaks %d", hello.Protocol, Protocol)
	}
	return hello, err
}

// pollSeeds asks the seeds until step is done or fails. Otherwise step says what it waits for, if anything.
func pollSeeds(ctx context.Context, opts Options, req *wire.HelloRequest, step func([]answer) (done bool, _ Wait, _ error)) error {
	var reported Wait
	remindAt := time.Now().Add(quietWait)
	for pause := minSeedPause; ; pause = min(pause*5/4, maxSeedPause) {
		answers := askSeeds(ctx, opts, opts.Seeds, req)
		if err := ctx.Err(); err != nil {
			return err
		}
		done, waiting, err := step(answers)
		if done || err != nil {
			return err
		}
		if waiting == (Wait{}) {
			pause = minSeedPause
			continue
		}
		if opts.Waiting != nil {
			opts.Waiting(waiting)
		}
		if time.Now().After(remindAt) || reported != (Wait{}) && reported != waiting {
			opts.Log.Warn("waiting to join a cluster", "because", waiting.Cause, "remedy", waiting.Remedy)
			reported, remindAt = waiting, time.Now().Add(remindWait)
		}
		if !wait.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

// Join returns once the store belongs to a cluster: one that a seed belongs to, one
// that starts from the snapshot which the store holds, or an empty one that it makes
// by calling found, which must store the cluster's ID. See also ErrOtherFounder.
func (n *Network) Join(ctx context.Context, found func() error) error {
	if n.disk.Identity().ClusterId != 0 {
		return nil
	}
	return pollSeeds(ctx, n.opts, &wire.HelloRequest{}, func(answers []answer) (bool, Wait, error) {
		self := n.hello()
		switch d := decideJoin(self, answers, wire.ClusterID(max(rand.Uint64(), 1))); {
		case d.found:
			return true, Wait{}, found()
		case d.founders > 0:
			n.opts.Log.Info("founding a cluster from the snapshot", "cluster", wire.ClusterID(self.Pledge.ClusterId), "pledges", d.founders)
			return true, Wait{}, n.disk.UpdateIdentity(func(id *wire.Identity) {
				id.ClusterId, id.Founders, id.Pledge = id.Pledge.ClusterId, uint32(d.founders), nil
			})
		case d.pledge != nil:
			n.opts.Log.Info("pledging to a restored seed", "store", wire.StoreID(d.pledge.Founder), "cluster", wire.ClusterID(d.pledge.ClusterId))
			return false, Wait{}, n.disk.UpdateIdentity(func(id *wire.Identity) { id.Pledge = d.pledge })
		case d.join != nil && self.Restore != nil:
			return true, Wait{}, ErrOtherFounder
		case d.join != nil:
			n.opts.Log.Info("joining cluster", "cluster", wire.ClusterID(d.join.ClusterId), "through", d.join.Self.GetName())
			return true, Wait{}, n.disk.UpdateIdentity(func(id *wire.Identity) {
				id.ClusterId, id.TreeSeed, id.Peers = d.join.ClusterId, d.join.TreeSeed, []*wire.Peer{d.join.Self}
				id.Restore, id.Pledge = d.join.Restore, nil
			})
		default:
			return false, d.wait, nil
		}
	})
}
