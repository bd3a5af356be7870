package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/integration/workload"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxRanges = 6
	// commandTimeout is short, so that commands are abandoned halfway.
	commandTimeout = 2 * time.Second
)

// Operator splits, merges and moves ranges, moves the leader, and defragments.
// Any command may fail: what matters is what the clients see meanwhile.
type Operator struct {
	Nodes  func() []workload.Node
	Random *rand.Rand
	// Pause is the mean wait between two commands.
	Pause time.Duration
	// OneRange leaves the store unsplit, so that its revisions stay dense.
	OneRange bool
	Logf     func(format string, args ...any)
}

// Start gives commands until stop is called.
func (o Operator) Start() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for wait.Sleep(ctx, time.Duration(o.Random.ExpFloat64()*float64(o.Pause))) {
			// One command that waits for a dead node must not hold up the next.
			command := o
			command.Random = rand.New(rand.NewPCG(o.Random.Uint64(), 0))
			running.Go(func() { command.give(ctx) })
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// Pick returns one of some choices.
func Pick[T any](random *rand.Rand, choices []T) T { return choices[random.IntN(len(choices))] }

func (o Operator) give(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	n := Pick(o.Random, o.Nodes())
	admin := wire.NewAdminClient(n.Conn)
	status, err := admin.Status(ctx, &wire.ClusterStatusRequest{})
	if err != nil || len(status.Ranges) == 0 || len(status.Nodes) == 0 {
		return
	}
	var what string
	r, target := Pick(o.Random, status.Ranges), Pick(o.Random, status.Nodes)
	switch choice := o.Random.IntN(10); {
	case choice < 4 && !o.OneRange && len(status.Ranges) < maxRanges:
		key := workload.Key(4 * o.Random.IntN(workload.Keys/4))
		what = "split " + key
		_, err = admin.Split(ctx, &wire.BoundaryRequest{Key: []byte(key)})
	case choice < 6 && len(r.Start) > 0:
		what = fmt.Sprintf("merge %s (range %d)", r.Start, r.Id)
		_, err = admin.Merge(ctx, &wire.BoundaryRequest{Key: r.Start})
	case choice < 8 && len(r.Replicas) > 0 && !slices.ContainsFunc(r.Replicas, func(r *wire.ReplicaSummary) bool { return r.NodeId == target.Id }):
		from := Pick(o.Random, r.Replicas)
		what = fmt.Sprintf("move range %d from %s to %s", r.Id, from.Node, target.Name)
		_, err = admin.Move(ctx, &wire.MoveRequest{RangeId: r.Id, From: from.NodeId, To: target.Id})
	case choice < 9:
		what = "move the leader to " + target.Name
		for _, leader := range o.Nodes() {
			if leader.Name == status.Ranges[0].Leader {
				n = leader
			}
		}
		id, _ := strconv.ParseUint(target.Id, 16, 64) // An ID of zero is refused.
		_, err = pb.NewMaintenanceClient(n.Conn).MoveLeader(ctx, &pb.MoveLeaderRequest{TargetID: id})
	default:
		what = "defragment"
		_, err = pb.NewMaintenanceClient(n.Conn).Defragment(ctx, &pb.DefragmentRequest{})
	}
	o.Logf("through %s, %s: %v", n.Name, what, err)
}

// Whole returns nil if exactly these nodes are members, nothing is amiss, and
// every range has all its voters, whose records are sound and whose roots agree.
func Whole(ctx context.Context, nodes []workload.Node) error {
	admin := wire.NewAdminClient(nodes[0].Conn)
	status, err := admin.Status(ctx, &wire.ClusterStatusRequest{})
	if err != nil {
		return err
	}
	unsettled := func(n *wire.NodeSummary) bool { return !n.Up || n.Membership != "active" }
	// After a removal the seeds may name more nodes than there are. Verify goes by the members.
	amiss := slices.ContainsFunc(status.Verdict.Problems, func(p *wire.Problem) bool { return p.Kind != "too-few-copies" })
	if amiss || len(status.Nodes) != len(nodes) || slices.ContainsFunc(status.Nodes, unsettled) {
		return fmt.Errorf("problems %q in %v", status.Problems, &wire.ClusterStatus{Nodes: status.Nodes, Ranges: status.Ranges})
	}
	stream, err := admin.Verify(ctx, &wire.VerifyRequest{})
	for err == nil {
		var v *wire.Verification
		if v, err = stream.Recv(); v.GetFinished() {
			for _, problem := range v.Problems {
				err = errors.Join(err, errors.New(problem))
			}
			break
		}
	}
	return err
}
