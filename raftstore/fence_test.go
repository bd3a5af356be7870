package raftstore_test

import (
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestFencedReplicaRefusesTheOldLeader guards F1.
func TestFencedReplicaRefusesTheOldLeader(t *testing.T) {
	g := newGroup(t, 3)
	old := g.leader()
	old.put("before")
	g.settle(old, g.nodes...)

	// The old leader's append is held up in the network.
	var late sync.Map
	var refused atomic.Bool
	g.setDrop(func(from, to *node, m *pb.Message) bool {
		if from == old && len(m.Entries) > 0 {
			late.LoadOrStore(to, m)
		}
		if to == old && m.GetType() == pb.MsgAppResp && m.GetTerm() > old.leadership().Term {
			refused.Store(true)
		}
		return from == old && m.GetType() != pb.MsgAppResp || to == old
	})
	outcome := old.propose("late")
	leader := g.leader(g.others(old)...)
	follower := g.find("the follower", g.others(old), func(n *node) bool { return n != leader })
	g.settle(leader, follower)
	must.Await(t, "the old leader to fall silent", func() bool { return old.leadership().Leader == 0 })
	term := leader.leadership().Term
	before := must.Get(leader.fenceOf(follower, term))
	if last := before.History[len(before.History)-1]; before.Term != term || last.Term != term || last.Index != before.LastIndex {
		t.Fatalf("measured %v at term %d", before, term)
	}

	refused.Store(false)
	m, _ := late.Load(follower)
	old.network.Send(follower.id, []*wire.RaftMessage{{RangeId: uint64(wire.FirstRange), Message: m.(*pb.Message)}})
	must.Await(t, "the refusal", refused.Load)
	if after := must.Get(leader.fenceOf(follower, term)); !proto.Equal(after, before) {
		t.Fatalf("the measurement moved from %v to %v", before, after)
	}

	g.setDrop(nil)
	if err := <-outcome; !errors.Is(err, raftstore.ErrNotLeader) && !errors.Is(err, raftstore.ErrUnknownOutcome) {
		t.Fatalf("the late proposal ended with %v", err)
	}
}

// TestFenceNeverMovesATerm guards F1 and F3: a request above the replica's term is refused, and one below is superseded.
func TestFenceNeverMovesATerm(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	follower, term := g.others(leader)[0], leader.leadership().Term
	g.settle(leader, follower)

	if resp, err := leader.fenceOf(follower, term+1); err == nil || !strings.Contains(err.Error(), raftstore.ErrTermAhead.Error()) {
		t.Fatalf("a request above the term got %v, %v", resp, err)
	}
	if resp := must.Get(leader.fenceOf(follower, term-1)); !proto.Equal(resp, &wire.FenceResponse{Term: term}) {
		t.Fatalf("a request below the term got %v", resp)
	}
	if now := follower.first().Storage().HardState().GetTerm(); now != term {
		t.Fatalf("the term moved from %d to %d", term, now)
	}
}

// TestFenceWaitsForWritesInFlight guards F1.
func TestFenceWaitsForWritesInFlight(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	follower := g.others(leader)[0]
	g.settle(leader, follower)

	follower.stall()
	leader.put("in flight")
	must.Await(t, "the write to hang", func() bool { return follower.disk.Stalled() > 0 })
	answer := make(chan *wire.FenceResponse, 1)
	go func() { answer <- must.Get(leader.fenceOf(follower, leader.leadership().Term)) }()
	g.heartbeats(2)
	follower.resume()
	if got, want := (<-answer).LastIndex, leader.first().Status().LastIndex; got != want {
		t.Fatalf("measured last index %d, and then the log moved to %d", got, want)
	}
}

// TestFenceUsesTheNewLeadersTerm guards F4, also for a replica that is fenced late.
func TestFenceUsesTheNewLeadersTerm(t *testing.T) {
	var fenced sync.Map
	g := newGroup(t, 3, func(g *group) {
		g.fence = func(to *node, req *wire.FenceRequest, next func() (*wire.FenceResponse, error)) (*wire.FenceResponse, error) {
			resp, err := next()
			if err == nil && resp.Term == req.Term {
				fenced.Store(to, req.Term)
			}
			return resp, err
		}
	})
	first := g.leader()
	target, late := g.others(first)[0], g.others(first)[1]
	g.isolate(late)
	must.Succeed(t, first.first().TransferLeader(t.Context(), target.id))
	term := g.leader(target).leadership().Term
	if at, _ := fenced.Load(first); at != term {
		t.Fatalf("serving in term %d after a fence at %v", term, at)
	}
	g.setDrop(nil)
	must.Await(t, "the late replica's fence", func() bool { at, _ := fenced.Load(late); return at == term })
}

// TestUnfencedReplicaIsAbsent guards F2 and F4: Raft has its quorum, but the leader serves
// only once one more replica is fenced, which with the leader itself is enough.
func TestUnfencedReplicaIsAbsent(t *testing.T) {
	for name, serve := range map[string]func(net.Listener) (stop func()){
		"a listener that closes": func(l net.Listener) func() {
			go func() {
				for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
					_ = conn.Close()
				}
			}()
			return func() { _ = l.Close() }
		},
		"a server with no fence handler": func(l net.Listener) func() {
			server := grpc.NewServer()
			wire.RegisterFencingServer(server, wire.UnimplementedFencingServer{})
			go func() { _ = server.Serve(l) }()
			return server.Stop
		},
	} {
		t.Run(name, func(t *testing.T) {
			listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
			t.Cleanup(serve(listener))
			conn := must.Get(grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
			t.Cleanup(func() { must.Succeed(t, conn.Close()) })
			var reachable atomic.Pointer[node]
			g := newGroup(t, 3, func(g *group) {
				g.fence = func(to *node, req *wire.FenceRequest, next func() (*wire.FenceResponse, error)) (*wire.FenceResponse, error) {
					if to == reachable.Load() {
						return next()
					}
					return wire.NewFencingClient(conn).Fence(t.Context(), req)
				}
			})
			leader := g.find("an elected leader", nil, func(n *node) bool {
				return n.leadership().Leader == n.id && n.first().Status().AppliedIndex > wire.InitialIndex
			})
			read := make(chan error, 1)
			go func() { _, err := g.others(leader)[1].first().ReadIndex(t.Context()); read <- err }()
			g.heartbeats(3)
			wantError(t, <-leader.propose("early"), raftstore.ErrNotLeader)
			if len(read) > 0 {
				t.Fatalf("a read ended before fencing was complete: %v", <-read)
			}

			reachable.Store(g.others(leader)[0])
			g.leader(leader).put("served")
			must.Succeed(t, <-read)
		})
	}
}

// TestOneNewerTermDeposesTheLeader guards F3.
func TestOneNewerTermDeposesTheLeader(t *testing.T) {
	g := newGroup(t, 3)
	first := g.leader()
	target, ahead := g.others(first)[0], g.others(first)[1]
	g.settle(first, g.nodes...)
	// Only the fence can tell the others of the newer term.
	g.isolate(ahead)
	newer := first.leadership().Term + 5
	ahead.inject(first, &pb.Message{Type: pb.MsgAppResp.Enum(), Term: &newer})
	must.Await(t, "the newer term", func() bool { return ahead.leadership().Term == newer })
	majority := make(chan struct{})
	g.setFence(func(to *node, _ *wire.FenceRequest, next func() (*wire.FenceResponse, error)) (*wire.FenceResponse, error) {
		if to == ahead {
			select {
			case <-majority:
			case <-t.Context().Done():
			}
		}
		return next()
	})

	must.Succeed(t, first.first().TransferLeader(t.Context(), target.id))
	g.leader(target)
	close(majority)
	must.Await(t, "the target to step down", func() bool { return target.leadership().Term >= newer })
}

// TestLostCommittedDataRaisesAnAlarm guards F4.
func TestLostCommittedDataRaisesAnAlarm(t *testing.T) {
	g := newGroup(t, 3, func(g *group) {
		g.fence = func(_ *node, _ *wire.FenceRequest, next func() (*wire.FenceResponse, error)) (*wire.FenceResponse, error) {
			resp, err := next()
			if err == nil {
				// The replica remembers entries of the first term that the leader does not have.
				resp.CommitIndex, resp.History = wire.InitialIndex+5, []*wire.TermStart{{Term: wire.InitialTerm, Index: wire.InitialIndex}}
			}
			return resp, err
		}
	})
	leader := g.find("the alarm", nil, func(n *node) bool { return strings.Contains(n.first().Status().Alarm, "committed data was lost") })
	g.heartbeats(3)
	wantError(t, <-leader.propose("refused"), raftstore.ErrNotLeader)
}
