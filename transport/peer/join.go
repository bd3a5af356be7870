package peer

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/transport/wire"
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
	if req.StandingBy {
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

// pollSeeds asks the seeds until decide names nothing to wait for.
func pollSeeds(ctx context.Context, opts Options, req *wire.HelloRequest, decide func([]answer) (waitingFor string, err error)) error {
	reported, remindAt := "", time.Now().Add(quietWait)
	for pause := minSeedPause; ; pause = min(pause*5/4, maxSeedPause) {
		waitingFor, err := decide(askSeeds(ctx, opts, opts.Seeds, req))
		if waitingFor == "" || err != nil {
			return err
		}
		if ctx.Err() == nil && (time.Now().After(remindAt) || reported != "" && reported != waitingFor) {
			opts.Log.Warn("waiting to join a cluster", "because", waitingFor)
			reported, remindAt = waitingFor, time.Now().Add(remindWait)
		}
		if !wait.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

// verdict is what a store with no cluster does next: one of its fields is set.
type verdict struct {
	found      bool
	join       *wire.HelloResponse
	waitingFor string
}

// decideJoin applies J1 and J2 to one round of answers.
func decideJoin(self wire.StoreID, seeds []string, veteran bool, answers []answer) verdict {
	waitFor := func(format string, args ...any) verdict { return verdict{waitingFor: fmt.Sprintf(format, args...)} }
	var member answer
	for _, a := range answers {
		switch {
		case a.GetClusterId() == 0:
		case member.HelloResponse == nil:
			member = a
		case member.ClusterId != a.ClusterId:
			return waitFor("seeds %s and %s belong to different clusters; name one cluster's nodes in cluster.seeds", member.seed, a.seed)
		}
	}
	if member.GetSolitary() {
		return waitFor("seed %s takes no other nodes, because its own cluster.seeds names none; add this node's peer address there and restart it", member.seed)
	}
	if member.HelloResponse != nil {
		return verdict{join: member.HelloResponse}
	}

	if veteran {
		return waitFor("this node had data before, and no seed belongs to a cluster; start the other nodes, or use `flotilla restore`")
	}
	isSeed := len(seeds) == 0
	for _, a := range answers {
		switch {
		case a.err != nil:
			return waitFor("a new cluster needs all its seeds, and %s does not answer: %v", a.seed, a.err)
		case a.Veteran:
			return waitFor("seed %s had data before, so no new cluster is founded over it; use `flotilla restore`, or empty its directory", a.seed)
		case !slices.Equal(sorted(a.Seeds), sorted(seeds)):
			return waitFor("a new cluster needs one list of seeds, and %s has [%s]", a.seed, strings.Join(a.Seeds, ", "))
		}
		isSeed = isSeed || a.store() == self
	}
	if !isSeed || slices.ContainsFunc(answers, func(a answer) bool { return a.store() < self }) {
		return waitFor("the seed with the lowest store ID has not founded the cluster yet")
	}
	return verdict{found: true}
}

func sorted(list []string) []string { return slices.Sorted(slices.Values(list)) }

// Join returns once the store belongs to a cluster: one that a seed belongs to,
// or one that it makes by calling found, which must store the cluster's ID.
func (n *Network) Join(ctx context.Context, found func() error) error {
	if n.disk.Identity().ClusterId != 0 {
		return nil
	}
	return pollSeeds(ctx, n.opts, &wire.HelloRequest{}, func(answers []answer) (string, error) {
		switch v := decideJoin(n.id, n.opts.Seeds, n.opts.Veteran, answers); {
		case v.found:
			n.noteSolitude(answers)
			return "", found()
		case v.join != nil:
			n.opts.Log.Info("joining cluster", "cluster", wire.ClusterID(v.join.ClusterId), "through", v.join.Self.GetName())
			return "", n.disk.UpdateIdentity(func(id *wire.Identity) {
				id.ClusterId, id.TreeSeed, id.Peers = v.join.ClusterId, v.join.TreeSeed, []*wire.Peer{v.join.Self}
			})
		default:
			return v.waitingFor, nil
		}
	})
}

func (n *Network) noteSolitude(answers []answer) {
	n.solitary.Store(!slices.ContainsFunc(answers, func(a answer) bool { return a.store() != n.id }))
}

// courtSeeds keeps asking the seeds that no link reaches. That finds members
// which have moved, and names a seed that belongs to another cluster.
func (n *Network) courtSeeds() {
	reported := map[string]uint64{}
	known := map[string]wire.StoreID{}
	for first := true; ; first = false {
		missing := slices.DeleteFunc(slices.Clone(n.opts.Seeds), func(seed string) bool { return n.Up(known[seed]) })
		answers := askSeeds(n.ctx, n.opts, missing, &wire.HelloRequest{})
		if first {
			n.noteSolitude(answers)
		}
		ours := n.disk.Identity().ClusterId
		for _, a := range answers {
			switch theirs := a.GetClusterId(); {
			case theirs == ours:
				known[a.seed] = a.store()
				if l := n.learn(a.Self); l != nil {
					l.relocate(a.Self.Address)
				}
			case theirs != 0 && reported[a.seed] != theirs:
				reported[a.seed] = theirs
				n.opts.Log.Error("refusing a seed of another cluster", "seed", a.seed, "name", a.Self.GetName(),
					"its_cluster", wire.ClusterID(theirs), "this_cluster", wire.ClusterID(ours))
			}
		}
		if !wait.Sleep(n.ctx, maxSeedPause) {
			return
		}
	}
}
