package repair_test

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// pullFrom replaces the node's state with that of a source, which it reaches through via.
func (n *node) pullFrom(source *node, via faultySource) (*wire.Repair, error) {
	via.ReconcileClient = peer.Reconciling(n.Parts().Network)(source.ID())
	service := antientropy.New(antientropy.Options{
		Store: n.Parts().RaftStore, Peers: func(wire.StoreID) wire.ReconcileClient { return via }, Log: slog.New(slog.DiscardHandler),
	})
	r := n.first()
	err := r.Replace(n.t.Context(), func(ctx context.Context) (*storage.Stage, error) {
		return service.Puller.Pull(ctx, r.Storage(), source.ID())
	})
	if err != nil {
		return nil, err
	}
	if got, want := n.view().Tree().Root(), source.view().Tree().Root(); got != want {
		n.t.Errorf("root = %v after a pull, want %v", got, want)
	}
	return service.Report().Recent[0], nil
}

// TestPullMovesOnlyTheDifference guards A2.
func TestPullMovesOnlyTheDifference(t *testing.T) {
	simulate(t, 1000, func(t *testing.T, c *cluster) {
		leader, follower, _ := c.roles()
		follower.diverge(wire.FirstRange, dropping(rand.New(rand.NewPCG(1, 1)).Perm(1000)[:100]...))
		repair, err := follower.pullFrom(leader, faultySource{})
		must.Succeed(t, err)
		if repair.Records != 100 || repair.Removed != 0 || repair.SourceStore != uint64(leader.ID()) || repair.Comparisons == 0 {
			t.Errorf("repair = %v, want 100 records from store %d", repair, leader.ID())
		}
		c.wantHealed(1000)
	})
}

func records(t *testing.T, view *storage.View) (all []storage.Record) {
	start, end := storage.Span(view.State().Desc)
	eachVersion(t, view.Tree(), start, end, func(key string, v mst.Version) { all = append(all, must.Get(view.Record(key, v))) })
	return all
}

// TestPullLevelsAnyHistories guards A2 and A6 with histories that have gaps,
// compacted versions and versions that the source never had, and that are too
// large for one reply.
func TestPullLevelsAnyHistories(t *testing.T) {
	simulate(t, 0, func(t *testing.T, c *cluster) {
		random := rand.New(rand.NewPCG(1, 1))
		leader, follower, source := c.roles()
		write := func() {
			for i := range 200 {
				value := strings.Repeat("x", random.IntN(8)<<random.IntN(15))
				must.Get(leader.client.Put(t.Context(), keyName(random.IntN(1+i%20)), value))
			}
			c.settle()
		}
		write()
		all := records(t, leader.view())
		c.compact()
		write()
		all = append(all, records(t, leader.view())...)
		source.diverge(wire.FirstRange, dropping(0, 0, 1))

		for _, share := range []float64{0, 0.1, 0.5, 0.95, 1} {
			follower.diverge(wire.FirstRange, func(stage *storage.Stage) {
				for _, record := range all {
					key, v, _ := record.Parse()
					if must.Succeed(t, stage.Remove(t.Context(), key, v)); random.Float64() < share {
						must.Succeed(t, stage.Add(t.Context(), record))
					}
				}
			})
			here, there := follower.view().Tree(), source.view().Tree()
			missing, extra := lacking(t, here, there), lacking(t, there, here)
			repair, err := follower.pullFrom(source, faultySource{})
			must.Succeed(t, err)
			if repair.Records != missing || repair.Removed != extra {
				t.Errorf("holding %v of all versions: pulled %d and removed %d, want %d and %d", share, repair.Records, repair.Removed, missing, extra)
			}
			records(t, follower.view())
		}
	})
}

// TestPullAlignsALongHistory guards I2 and A2: the gaps are too many for one batch, and no page stays cached.
func TestPullAlignsALongHistory(t *testing.T) {
	simulate(t, 0, func(t *testing.T, c *cluster) {
		const versions = 10_000
		leader, follower, _ := c.roles()
		put := &wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte("k"), Value: []byte("v")}}}
		done := make(chan error, 1)
		leader.first().Propose(leader.first().Leadership().Term, &wire.Entry{Commands: slices.Repeat([]*wire.Command{put}, versions)},
			func(_ *wire.Results, err error) { done <- err })
		must.Succeed(t, <-done)
		c.settle()
		follower.diverge(wire.FirstRange, func(stage *storage.Stage) {
			eachVersion(t, stage.Base(), treeKey("k"), treeKey("l"), func(key string, v mst.Version) {
				if v.Rev%2 == 0 {
					must.Succeed(t, stage.Remove(t.Context(), key, v))
				}
			})
		})
		repair, err := follower.pullFrom(leader, faultySource{versions: func(h *wire.PullHistories) error {
			if len(h.Histories) > 4096 {
				t.Errorf("%d gaps were held at once", len(h.Histories))
			}
			return nil
		}})
		if must.Succeed(t, err); repair.Records != versions/2 || repair.Removed != 0 {
			t.Errorf("repair = %v, want every other version", repair)
		}
	})
}

// lacking counts the versions of other that tree does not have.
func lacking(t *testing.T, tree, other mst.Tree) (count uint64) {
	eachVersion(t, other, "", "", func(key string, v mst.Version) {
		_, held, err := itemOf(tree, key).Find(v.Rev, v.Op)
		if must.Succeed(t, err); !held {
			count++
		}
	})
	return count
}

// TestFollowerBehindTheLogPulls guards A6.
func TestFollowerBehindTheLogPulls(t *testing.T) {
	simulate(t, 2000, func(t *testing.T, c *cluster) {
		_, follower, _ := c.roles()
		c.leaveBehind(follower)
		follower.Start()
		if repair := follower.awaitRepair("behind"); repair.Records != 20 || repair.Bytes > 250_000 {
			t.Errorf("repair = %v, want 20 records of 10,000 bytes and little else", repair)
		}
		c.wantHealed(2000)
	})
}

// faultySource spoils a source's replies in the ways that are set.
type faultySource struct {
	wire.ReconcileClient
	offer    func(*wire.PullOffer)
	versions func(*wire.PullHistories) error
}

func (f faultySource) Open(ctx context.Context, req *wire.PullOpen, _ ...grpc.CallOption) (*wire.PullOffer, error) {
	offer, err := f.ReconcileClient.Open(ctx, req)
	if err == nil && f.offer != nil {
		f.offer(offer)
	}
	return offer, err
}

func (f faultySource) Versions(ctx context.Context, req *wire.PullWants, _ ...grpc.CallOption) (*wire.PullHistories, error) {
	reply, err := f.ReconcileClient.Versions(ctx, req)
	if err == nil && f.versions != nil {
		err = f.versions(reply)
	}
	return reply, err
}

// TestPullRefusesWhatItCannotProve guards F6, F5 and A6.
func TestPullRefusesWhatItCannotProve(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		leader, follower, _ := c.roles()
		follower.diverge(wire.FirstRange, dropping(7))
		before, crash := follower.view().Tree().Root(), errors.New("the source has crashed")
		for name, test := range map[string]struct {
			faultySource
			want error // nil for any
		}{
			"older term":     {faultySource{offer: func(o *wire.PullOffer) { o.Term-- }}, antientropy.ErrStaleTerm},
			"bad history":    {faultySource{offer: func(o *wire.PullOffer) { o.State.Terms = []*wire.TermStart{{}} }}, wire.ErrMalformedHistory},
			"before the log": {faultySource{offer: func(o *wire.PullOffer) { o.State.AppliedIndex = 1 }}, nil},
			"no state":       {faultySource{offer: func(o *wire.PullOffer) { o.State = nil }}, nil},
			"other root":     {faultySource{offer: func(o *wire.PullOffer) { o.TreeRoot[0]++ }}, mst.ErrMalformed},
			"unknown pin":    {faultySource{offer: func(o *wire.PullOffer) { o.Pin++ }}, nil},
			"crash":          {faultySource{versions: func(*wire.PullHistories) error { return crash }}, crash},
			"flipped bit":    {faultySource{versions: func(h *wire.PullHistories) error { h.Histories[0].Records[0][70]++; return nil }}, storage.ErrDamaged},
			"missing record": {faultySource{versions: func(h *wire.PullHistories) error { h.Histories[0].Records = nil; return nil }}, storage.ErrMismatch},
			"no histories":   {faultySource{versions: func(h *wire.PullHistories) error { h.Histories = nil; return nil }}, nil},
			"never ends":     {faultySource{versions: func(h *wire.PullHistories) error { h.More = true; return nil }}, nil},
		} {
			_, err := follower.pullFrom(leader, test.faultySource)
			if err == nil || test.want != nil && !errors.Is(err, test.want) {
				t.Errorf("%s: error = %v, want %v", name, err, test.want)
			}
			if follower.view().Tree().Root() != before {
				t.Fatalf("%s: the replica has changed", name)
			}
			stage := must.Get(follower.first().Storage().Stage(follower.view().State().Desc))
			stage.Resume()
			stage.Discard() // The next pull must need the record again.
		}
		must.Get(follower.pullFrom(leader, faultySource{}))
	})
}

// TestPullOutlastsAnElection guards F6: the pull stands only if its source has reached the new term.
func TestPullOutlastsAnElection(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		_, follower, source := c.roles()
		follower.diverge(wire.FirstRange, dropping(7))
		elect := func(*wire.PullHistories) error {
			leader, target, other := c.roles()
			if target == follower {
				target = other
			}
			must.Succeed(t, leader.first().TransferLeader(t.Context(), target.ID()))
			must.Await(t, "all to be in the new term", func() bool {
				term := target.first().Leadership().Term
				return follower.first().Storage().HardState().GetTerm() == term && source.first().Storage().HardState().GetTerm() == term
			})
			return nil
		}
		term := follower.first().Leadership().Term
		stale := faultySource{versions: elect, offer: func(o *wire.PullOffer) { o.Term = term }}
		if _, err := follower.pullFrom(source, stale); !errors.Is(err, antientropy.ErrStaleTerm) || follower.holds(7) {
			t.Fatalf("error = %v, want a source that missed the election to be refused", err)
		}
		follower.diverge(wire.FirstRange, dropping(8)) // The refused pull has kept key 7.
		must.Get(follower.pullFrom(source, faultySource{versions: elect}))
		c.wantHealed(100)
	})
}

func TestPullDoesNotSpreadDamage(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		leader, follower, _ := c.roles()
		leader.spoilValue(7)
		follower.diverge(wire.FirstRange, dropping(7))
		must.Get(follower.pullFrom(leader, faultySource{}))
		if !follower.holds(7) || !leader.holds(7) {
			t.Error("the record was not repaired on its way")
		}
	})
}
