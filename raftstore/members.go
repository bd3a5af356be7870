package raftstore

import (
	"context"
	"fmt"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// ChangeReplicas adds a learner, promotes one, removes a replica, or promotes and
// removes in one joint change. It returns once the range has left the joint configuration.
// The leader cannot remove itself: transfer leadership first.
func (r *Replica) ChangeReplicas(ctx context.Context, change *wire.ReplicaChange) error {
	if _, err := r.proposeAndWait(ctx, kindChange, change); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return r.waitUntil(ctx, func() bool {
		state, err := r.State()
		return err != nil || !state.View().State().Desc.Joint()
	})
}

// changeReplicas returns the descriptor after a change, and the steps of the matching raft ConfChange.
func changeReplicas(desc *wire.Descriptor, change *wire.ReplicaChange) (*wire.Descriptor, []*pb.ConfChangeSingle, error) {
	next := proto.CloneOf(desc)
	next.Generation++
	add := wire.StoreID(change.AddLearnerStore)
	promote, remove := next.On(wire.StoreID(change.PromoteStore)), next.On(wire.StoreID(change.RemoveStore))
	refusal := ""
	switch {
	case change.Generation != desc.Generation || desc.Joint():
		refusal = "the range has changed meanwhile"
	case (add == 0) == (change.PromoteStore == 0 && change.RemoveStore == 0):
		refusal = "a change either adds a learner, or promotes and removes"
	case add != 0 && desc.On(add) != nil:
		refusal = "the store already has a replica"
	case change.PromoteStore != 0 && promote.GetRole() != wire.Replica_LEARNER:
		refusal = "the store to promote has no learner"
	case change.RemoveStore != 0 && remove == nil:
		refusal = "the store to remove has no replica"
	case promote != nil && remove.GetRole() == wire.Replica_LEARNER:
		refusal = "a promotion can only replace a voter"
	case promote == nil && remove != nil && remove.Role == wire.Replica_VOTER && len(desc.Voters()) == 1:
		refusal = "the last voter cannot be removed"
	}
	if refusal != "" {
		return nil, nil, fmt.Errorf("%w: range %d: %s", ErrChangeRefused, desc.RangeId, refusal)
	}

	step := func(kind pb.ConfChangeType, r *wire.Replica) *pb.ConfChangeSingle {
		return &pb.ConfChangeSingle{Type: &kind, NodeId: new(r.ReplicaId)}
	}
	switch {
	case add != 0:
		learner := &wire.Replica{ReplicaId: next.NextReplicaId, StoreId: uint64(add), Role: wire.Replica_LEARNER}
		next.NextReplicaId++
		next.Replicas = append(next.Replicas, learner)
		return next, []*pb.ConfChangeSingle{step(pb.ConfChangeAddLearnerNode, learner)}, nil
	case remove == nil:
		promote.Role = wire.Replica_VOTER
		return next, []*pb.ConfChangeSingle{step(pb.ConfChangeAddNode, promote)}, nil
	case promote == nil:
		next.Replicas = slices.DeleteFunc(next.Replicas, func(r *wire.Replica) bool { return r == remove })
		return next, []*pb.ConfChangeSingle{step(pb.ConfChangeRemoveNode, remove)}, nil
	default:
		promote.Role, remove.Role = wire.Replica_INCOMING, wire.Replica_OUTGOING
		return next, []*pb.ConfChangeSingle{step(pb.ConfChangeAddNode, promote), step(pb.ConfChangeRemoveNode, remove)}, nil
	}
}

// leaveJoint returns the descriptor after a joint change has ended.
func leaveJoint(desc *wire.Descriptor) *wire.Descriptor {
	next := proto.CloneOf(desc)
	next.Generation++
	next.Replicas = slices.DeleteFunc(next.Replicas, func(r *wire.Replica) bool { return r.Role == wire.Replica_OUTGOING })
	for _, r := range next.Replicas {
		if r.Role == wire.Replica_INCOMING {
			r.Role = wire.Replica_VOTER
		}
	}
	return next
}

// confState derives raft's configuration from the descriptor, so the configuration need not be stored separately.
func confState(desc *wire.Descriptor) *pb.ConfState {
	joint := desc.Joint()
	conf := &pb.ConfState{AutoLeave: &joint}
	for _, r := range desc.GetReplicas() {
		if r.Role == wire.Replica_LEARNER {
			conf.Learners = append(conf.Learners, r.ReplicaId)
			continue
		}
		if r.Role != wire.Replica_OUTGOING {
			conf.Voters = append(conf.Voters, r.ReplicaId)
		}
		if joint && r.Role != wire.Replica_INCOMING {
			conf.VotersOutgoing = append(conf.VotersOutgoing, r.ReplicaId)
		}
	}
	return conf
}
