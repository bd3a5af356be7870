package placement_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

var churnSeeds = flag.Uint64("churn", 2, "how many `seeds` TestChurnEndsHealthy tries")

// TestChurnEndsHealthy crashes and wipes nodes in the middle of placement's work.
func TestChurnEndsHealthy(t *testing.T) {
	for seed := range *churnSeeds {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			withFleet(t, 4, func(t *testing.T, f *fleet) {
				const keys = 150
				random := rand.New(rand.NewPCG(seed, 0))
				f.fill(keys)
				for range 8 {
					f.stir(random, keys)
					time.Sleep(time.Duration(random.IntN(60)) * time.Millisecond)
					f.strike(random)
				}
				f.wantHealthy()
				f.wantKeys(keys)
			})
		})
	}
}

// stir gives placement work, and does not wait for it. Refusals are expected.
func (f *fleet) stir(random *rand.Rand, keys int) {
	ranges := f.status().Ranges
	r, node := ranges[random.IntN(len(ranges))], f.Nodes[random.IntN(len(f.Nodes))]
	ctx, cancel := context.WithTimeout(f.t.Context(), 5*time.Millisecond)
	defer cancel()
	switch random.IntN(4) {
	case 0:
		_, _ = f.admin().Split(ctx, &wire.BoundaryRequest{Key: []byte(dataKey(random.IntN(keys)))})
	case 1:
		_, _ = f.admin().Merge(ctx, &wire.BoundaryRequest{Key: r.Start})
	case 2:
		_, _ = f.admin().Move(ctx, &wire.MoveRequest{RangeId: r.Id, From: r.Replicas[0].Node, To: node.Config.Name})
	case 3:
		f.AddNode()
	}
}

// strike takes one node down, and waits until the cluster has got over it.
func (f *fleet) strike(random *rand.Rand) {
	n := f.Nodes[random.IntN(len(f.Nodes))]
	if random.IntN(2) == 0 {
		n = f.Leader(wire.FirstRange)
	}
	n.Crash()
	if random.IntN(3) == 0 {
		must.Succeed(f.t, os.RemoveAll(n.Config.DataDir))
	}
	time.Sleep(time.Duration(random.IntN(3000)) * time.Millisecond)
	n.Start()
	n.WaitReady()
	f.until(func(status *wire.ClusterStatus) error {
		if len(status.Problems) > 0 {
			return errors.New("not healed")
		}
		return nil
	})
}
