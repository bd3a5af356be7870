package peer

import (
	"context"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	helloTimeout = time.Second
	// rejoinTimeout is longer than helloTimeout, because a seed first surveys the other nodes, and may have to wait out one that is stuck.
	rejoinTimeout = 5 * time.Second
	// Seeds are asked eagerly at first, and then once every maxSeedPause.
	minSeedPause = 20 * time.Millisecond
	maxSeedPause = time.Second
	// A node logs that it waits for its seeds after quietWait, and again every remindWait.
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

// isMember reports whether the seed belongs to a cluster.
func (a answer) isMember() bool { return a.GetClusterId() != 0 }

func askSeeds(ctx context.Context, opts Options, seeds []string, req *wire.HelloRequest) []answer {
	timeout := helloTimeout
	if req.WantsRejoin {
		timeout = rejoinTimeout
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
	c, err := dial(opts, seed)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	return c.hello(ctx, req)
}

// pollSeeds asks the seeds and passes their answers to step, until step is done or fails. After a zero Wait it asks again at once.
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
		opts.Waiting(waiting)
		if time.Now().After(remindAt) || reported != (Wait{}) && reported != waiting {
			opts.Log.Warn("waiting to join a cluster", "because", waiting.Cause, "remedy", waiting.Remedy)
			reported, remindAt = waiting, time.Now().Add(remindWait)
		}
		if !wait.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

// Join returns once the store belongs to a cluster. It joins a seed's cluster, founds one from the snapshot that the
// store holds, or founds an empty one by calling found, which must store the new cluster's ID. See also ErrOtherFounder.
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

type meetingServer struct {
	wire.UnsafeMeetingServer
	*transport
	network *Network
}

func (s meetingServer) Hello(ctx context.Context, req *wire.HelloRequest) (*wire.HelloResponse, error) {
	hello := s.network.hello()
	hello.MayRejoin = req.WantsRejoin && hello.Joinable && s.network.cluster.CanSpareAbsent(ctx)
	return hello, nil
}

func (n *Network) hello() *wire.HelloResponse {
	id, seeds := n.disk.Identity(), n.seeds.report.Load()
	return &wire.HelloResponse{
		Protocol: Protocol,
		// Self leaves out Seen, this store's position: peers may record that only after a handshake has checked it for a rollback.
		Self:       &wire.Peer{StoreId: id.StoreId, Name: n.opts.Name, Address: n.opts.Address},
		ClusterId:  id.ClusterId,
		TreeSeed:   id.TreeSeed,
		Seeds:      n.opts.Seeds,
		HadData:    n.opts.HadData,
		Standalone: seeds != nil && seeds.standalone,
		Joinable:   seeds != nil && !seeds.outnumbered && n.cluster.HasLeader(),
		Restore:    id.Restore,
		Pledge:     id.Pledge,
	}
}

// rejoinServer answers for a node in AwaitRejoin.
type rejoinServer struct {
	wire.UnimplementedMeetingServer
	opts Options
}

func (s rejoinServer) Hello(context.Context, *wire.HelloRequest) (*wire.HelloResponse, error) {
	self := &wire.Peer{Name: s.opts.Name, Address: s.opts.Address}
	return &wire.HelloResponse{Protocol: Protocol, Self: self, Seeds: s.opts.Seeds, HadData: true}, nil
}

func (s rejoinServer) Link(wire.Meeting_LinkServer) error {
	return status.Errorf(codes.FailedPrecondition, "node %q cannot use its data, and waits to join again", s.opts.Name)
}

// AwaitRejoin is for a node whose store must not vote (A8). It returns nil once a seed finds that no
// range needs this node, so that its files can be set aside. Until then it logs why it waits, and
// tells callers on listener that it had data, which keeps the seeds from founding a new cluster.
func AwaitRejoin(ctx context.Context, listener net.Listener, opts Options) error {
	server := newServer(opts)
	wire.RegisterMeetingServer(server, rejoinServer{opts: opts})
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Stop()
	serving.Go(func() { _ = server.Serve(listener) }) // If it fails, the seeds get no answer, and wait as well.
	return pollSeeds(ctx, opts, &wire.HelloRequest{WantsRejoin: true}, func(answers []answer) (bool, Wait, error) {
		return slices.ContainsFunc(answers, answer.GetMayRejoin), Wait{
			Cause: "a range has no quorum without this node, or this node holds the only copy",
			Remedy: "start the other nodes, or else use `flotilla recover` on a survivor; if none has the newest writes, stop all nodes and run `flotilla recover --config FILE` on this host; " +
				"to restore a backup instead, first move this node's directory away",
		}, nil
	})
}

// RunningMember returns one of the addresses at which a member of some cluster answers, or "".
func RunningMember(ctx context.Context, opts Options, addresses []string) string {
	answers := askSeeds(ctx, opts, addresses, &wire.HelloRequest{})
	return slicesx.Find(answers, func(a answer) bool { return a.isMember() || isIncompatible(a.err) }).seed
}
