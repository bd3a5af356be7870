package keyspace

import (
	"context"
	"log/slog"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

const leadingStore, leadingTerm = 1, 2

// leadingReplica leads range 1, and applies each proposal at once.
type leadingReplica struct {
	Replica
	machine *machinetest.Range
}

func (leadingReplica) RangeID() wire.RangeID                 { return wire.FirstRange }
func (r leadingReplica) State() (*statemachine.State, error) { return r.machine.State(), nil }

func (leadingReplica) Leadership() raftstore.Leadership {
	return raftstore.Leadership{Term: leadingTerm, Leader: leadingStore, Serving: true}
}

func (r leadingReplica) Propose(term uint64, entry *wire.Entry, done func(*wire.Results, error)) {
	done(r.machine.Apply(term, entry, true), nil)
}

type oneReplica struct {
	LocalReplicas
	replica Replica
}

func (s oneReplica) Replica(wire.RangeID) Replica { return s.replica }
func (oneReplica) LeaderChanges() <-chan struct{} { return nil }

// A poll of range 1's leader can fail just as this node becomes that leader.
func TestLeaderThatFailedItsOwnPollTakesForwardedWrites(t *testing.T) {
	replica := leadingReplica{machine: machinetest.New(t)}
	n := &node{id: leadingStore, replicas: oneReplica{replica: replica}, log: slog.New(slog.DiscardHandler), ctx: t.Context()}
	rt := newRouter(n, &leaderClientFactory{node: n, keyBudget: quota.Pool{Size: budgetBytes}})
	rt.learnLocal(replica)

	rt.forgetFirstLeader(rt.firstLeader())
	if known, _ := rt.Leader(); known != n.id {
		t.Fatalf("the leader takes %v for the leader", known)
	}
	forwarded := &wire.ProposeRequest{Proposals: []*wire.ProposeRequest_Proposal{
		{RangeId: uint64(wire.FirstRange), Entry: &wire.Entry{Commands: putOf(nil)}},
	}}
	service := &peerService{node: n, router: rt}
	must.Succeed(t, service.Propose(forwarded, ReplyStream{Ctx: t.Context(), Deliver: func(reply *wire.ProposeResponse) error {
		if results := reply.Answers[0].Results.GetResults(); len(results) != 1 || results[0].Failure != wire.Failure_NO_FAILURE {
			t.Errorf("the forwarded write got %v", reply)
		}
		return nil
	}}))
}

// ReplyStream is the server's end of a Propose call.
type ReplyStream struct {
	wire.Keyspace_ProposeServer
	Ctx     context.Context
	Deliver func(*wire.ProposeResponse) error
}

func (s ReplyStream) Context() context.Context               { return s.Ctx }
func (s ReplyStream) Send(reply *wire.ProposeResponse) error { return s.Deliver(reply) }
