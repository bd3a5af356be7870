package placement_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestClusterOpensWithEnoughVoters guards J2 and K7.
func TestClusterOpensWithEnoughVoters(t *testing.T) {
	for seeds, voters := range map[int]int{1: 1, 2: 2, 3: 3, 4: 3, 5: 5} {
		testcluster.Simulate(t, func(t *testing.T) {
			f := newFleet(t, testcluster.New(t, testcluster.Options{Nodes: seeds}))
			for _, n := range f.Nodes {
				n.Start()
			}
			_, err := f.client().Put(t.Context(), "k", "v")
			must.Succeed(f.t, err)
			state, err := f.Leader(wire.FirstRange).Replica(wire.FirstRange).State()
			if must.Succeed(f.t, err); len(state.Desc().Voters()) != voters {
				t.Errorf("%d seeds took a write with %v", seeds, state.Desc())
			}
		})
	}
}

// TestFourthNodeOnlyForwards guards J1.
func TestFourthNodeOnlyForwards(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		client := f.Client(f.AddNode())
		_, err := client.Put(t.Context(), "k", "v")
		must.Succeed(f.t, err)
		got, err := client.Get(t.Context(), "k")
		if must.Succeed(f.t, err); len(got.Kvs) != 1 {
			t.Errorf("read %v", got.Kvs)
		}
		f.want("members", f.members(), "n1", "n2", "n3", "n4")
		f.want("replicas", holders(f.wantHealthy().Ranges[0]), "n1", "n2", "n3")
	})
}

func TestMemberListFollowsANewAddress(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		n := f.Nodes[2]
		n.Stop()
		n.Move()
		n.Start()
		must.Eventually(t, func() error {
			list, err := f.client().MemberList(t.Context())
			must.Succeed(f.t, err)
			for _, m := range list.Members {
				if m.Name == "n3" && m.ClientURLs[0] == "http://"+n.Config.Client.Listen {
					return nil
				}
			}
			return fmt.Errorf("members are %v", list.Members)
		})
		f.wantHealthy()
	})
}

// TestWipedNodeReplacesItsOldStore guards A8.
func TestWipedNodeReplacesItsOldStore(t *testing.T) {
	for name, moved := range map[string]bool{"same address": false, "new address": true} {
		t.Run(name, func(t *testing.T) {
			withFleet(t, 3, func(t *testing.T, f *fleet) {
				f.fill(100)
				f.settle()
				n := f.Leader(wire.FirstRange)
				old := n.ID()
				n.Crash()
				must.Succeed(f.t, os.RemoveAll(n.Config.DataDir))
				if moved {
					n.Move()
				}
				n.Start()
				start := time.Now()
				n.WaitReady()
				f.until(func(status *wire.ClusterStatus) error {
					if len(status.Problems) > 0 {
						return errors.New("not healed")
					}
					return nil
				})
				t.Logf("healed after %v on the fake clock", time.Since(start))
				f.wantHealthy()
				f.want("members", f.members(), "n1", "n2", "n3")
				for _, other := range f.Nodes {
					if other.Parts().Network.Address(old) != "" {
						t.Errorf("%s still knows the old store", other.Config.Name)
					}
				}
				f.Running(n)[0].Stop()
				f.wantKeys(100)
			})
		})
	}
}

func TestLiveNamesakeIsNotReplaced(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		twin := f.NewNode()
		twin.Config.Name = "n3"
		twin.Start()
		twin.WaitReady()
		f.wantProblem("n3 shares its name")
		f.Nodes[2].Stop()
		time.Sleep(deadAfter / 2)
		twin.Stop()
		twin.Start()
		twin.WaitReady()
		f.want("members", f.members(), "n1", "n2", "n3", "n3")
		f.Nodes[2].Start()
		f.Nodes[2].WaitReady()
	})
}

func wantRemoved(t *testing.T, n *testcluster.Node) {
	t.Helper()
	select {
	case err := <-n.Failed():
		if !errors.Is(err, peer.ErrRemoved) {
			t.Fatalf("%s stopped with %v", n.Config.Name, err)
		}
	case <-time.After(must.Timeout):
		t.Fatalf("%s goes on running", n.Config.Name)
	}
	n.Stop()
}

// TestRemovedNodeHandsOverAndStaysOut guards J1.
func TestRemovedNodeHandsOverAndStaysOut(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.fill(100)
		f.AddNode()
		n := f.Leader(wire.FirstRange)
		id := n.ID()
		_, err := f.Client(n).MemberRemove(t.Context(), uint64(id))
		must.Succeed(f.t, err)
		wantRemoved(t, n)
		for _, r := range f.status().Ranges {
			f.want("replicas", holders(r), f.members()...)
		}
		if err := f.remove(id); !errors.Is(err, rpctypes.ErrMemberNotFound) {
			t.Errorf("a second removal: %v", err)
		}

		if err := n.StartOn(n.Disk); err == nil {
			wantRemoved(t, n)
		} else if !errors.Is(err, peer.ErrRemoved) {
			t.Fatal(err)
		}
		must.Succeed(f.t, os.RemoveAll(n.Config.DataDir))
		n.Start()
		n.WaitReady()
		f.want("members", f.members(), "n1", "n2", "n3", "n4")
		f.wantHealthy()
		f.wantKeys(100)
	})
}

func TestRemovalNeverCostsTheQuorum(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		n1, n2, n3 := f.Nodes[0], f.Nodes[1], f.Nodes[2]
		down := n3.ID()
		n3.Stop()
		if err := f.remove(n2.ID()); !errors.Is(err, rpctypes.ErrMemberNotEnoughStarted) {
			t.Fatalf("removing one of two live voters of three: %v", err)
		}
		must.Succeed(f.t, f.remove(down))
		n3.Start()
		wantRemoved(t, n3)
		must.Succeed(f.t, f.remove(n2.ID()))
		wantRemoved(t, n2)
		if err := f.remove(n1.ID()); !errors.Is(err, rpctypes.ErrMemberNotEnoughStarted) {
			t.Fatalf("removing the last member: %v", err)
		}
		f.want("replicas", holders(f.settle().Ranges[0]), "n1")
		f.want("failures of verify", f.verify())
		// The seeds still name three nodes (H1).
		f.wantProblem("range 1: has only 1 of 3 voters")
	})
}

func TestRemovalOutlivesItsCaller(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		spare, n := f.AddNode(), f.Nodes[2]
		spare.Stop()
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		if _, err := f.client().MemberRemove(ctx, uint64(n.ID())); err == nil || ctx.Err() != nil {
			t.Fatalf("while the only spare node is down: %v", err)
		}
		f.want("replicas", holders(f.status().Ranges[0]), "n1", "n2", "n3")
		spare.Start()
		wantRemoved(t, n)
		f.want("replicas", holders(f.wantHealthy().Ranges[0]), "n1", "n2", "n4")
	})
}

func TestMoveLeader(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		spare, leader := f.AddNode(), f.Leader(wire.FirstRange)
		target, client := f.Running(leader)[0], f.Client(leader)
		if _, err := client.MoveLeader(t.Context(), uint64(spare.ID())); !errors.Is(err, rpctypes.ErrBadLeaderTransferee) {
			t.Errorf("to a node with no voter: %v", err)
		}
		_, err := client.MoveLeader(t.Context(), uint64(target.ID()))
		if must.Succeed(f.t, err); f.settle().Ranges[0].Leader != target.Config.Name {
			t.Errorf("%s does not lead", target.Config.Name)
		}
	})
}

// TestLeadersSettingsHold guards J3.
func TestLeadersSettingsHold(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.AddNode()
		leader := f.Leader(wire.FirstRange)
		odd := f.Running(leader)[1]
		odd.Stop()
		odd.Config.Ranges.Replicas = 4
		odd.Start()
		odd.WaitReady()
		f.wantProblem(odd.Config.Name + " has ranges.replicas = 4, but 3 is in force")
		f.want("replicas", holders(f.settle().Ranges[0]), "n1", "n2", "n3")

		_, err := f.Client(leader).MoveLeader(t.Context(), uint64(odd.ID()))
		must.Succeed(f.t, err)
		f.want("replicas", holders(f.settle().Ranges[0]), "n1", "n2", "n3", "n4")
		f.wantProblem(leader.Config.Name + " has ranges.replicas = 3, but 4 is in force")
	})
}
