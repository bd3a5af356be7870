package controller

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// namesakeWait is how long a member must stay silent before a new store with
	// its name, but another address, is taken for its successor.
	namesakeWait = 2 * time.Second
	// answerMargin is the time left for an answer to reach a caller before its deadline.
	answerMargin = 250 * time.Millisecond
)

// roster is the member list, removed members included.
type roster []*wire.Member

func (ms roster) find(store wire.StoreID) *wire.Member {
	if i := slices.IndexFunc(ms, func(m *wire.Member) bool { return m.StoreId == uint64(store) }); i >= 0 {
		return ms[i]
	}
	return nil
}

func (ms roster) name(store wire.StoreID) string {
	if m := ms.find(store); m != nil {
		return fmt.Sprintf("%s/%v", m.Name, store)
	}
	return store.String()
}

func (ms roster) replaced(store wire.StoreID) bool {
	return slices.ContainsFunc(ms, func(m *wire.Member) bool { return slices.Contains(m.Replaces, uint64(store)) })
}

func (ms roster) leaving(store wire.StoreID) bool {
	return ms.find(store).GetState() != wire.Member_ACTIVE || ms.replaced(store)
}

// staying counts the members that are not leaving.
func (ms roster) staying() (count int) {
	for _, m := range ms {
		if !ms.leaving(wire.StoreID(m.StoreId)) {
			count++
		}
	}
	return count
}

// enrol adds a member, or updates its name and addresses. Whether a new store
// replaces a namesake is decided here, once: a namesake that is alive now must
// not be thrown out when it next restarts.
func (r *reign) enrol(ctx context.Context, member *wire.Member) error {
	if err := r.membership.Acquire(ctx, 1); err != nil {
		return status.FromContextError(err).Err()
	}
	defer r.membership.Release(1)
	members, ok := r.members()
	if !ok {
		return errNotController
	}
	member = proto.CloneOf(member)
	known := members.find(wire.StoreID(member.StoreId))
	member.State, member.Replaces = known.GetState(), known.GetReplaces()
	if proto.Equal(member, known) {
		return nil
	}
	for _, old := range members {
		store := wire.StoreID(old.StoreId)
		if known != nil || old.Name != member.Name || members.leaving(store) {
			continue
		}
		if r.answers(ctx, store, old.PeerAddress != member.PeerAddress) {
			r.opts.Log.Warn("two live nodes have the same name", "name", old.Name, "address", old.PeerAddress, "other_address", member.PeerAddress)
		} else {
			member.Replaces = append(member.Replaces, old.StoreId)
		}
	}
	if err := ctx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	if err := r.submit(ctx, &wire.Command{Op: &wire.Command_RegisterMember{RegisterMember: member}}); err != nil {
		return err
	}
	r.opts.Log.Info("member registered", "name", member.Name, "store", wire.StoreID(member.StoreId), "address", member.PeerAddress, "stores_replaced", len(member.Replaces))
	r.roundSoon.Ring()
	return nil
}

// answers reports whether a store is alive, giving it namesakeWait to say so if patient.
func (r *reign) answers(ctx context.Context, store wire.StoreID, patient bool) bool {
	for start := time.Now(); len(r.survey(ctx, []wire.StoreID{store}, &wire.ReportRequest{})) == 0; {
		if !patient || time.Since(start) > namesakeWait || !wait.Sleep(ctx, namesakeWait/20) {
			return false
		}
	}
	return true
}

// remove starts to drain a member, and waits until it is removed.
func (r *reign) remove(ctx context.Context, store wire.StoreID, retry bool) error {
	if err := r.drain(ctx, store, retry); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-answerMargin))
		defer cancel()
	}
	for pause := (backoff{next: 5 * time.Millisecond, limit: 50 * time.Millisecond}); ; {
		members, ok := r.members()
		switch {
		case !ok:
			return errNotController
		case members.find(store).GetState() == wire.Member_REMOVED:
			return nil
		case !pause.wait(ctx):
			// etcd's client would retry DeadlineExceeded, and never show these words.
			return status.Errorf(codes.Aborted,
				"member %v is still handing its replicas over, and will be removed when that is done; `flotilla status` shows the progress", store)
		}
	}
}

func (r *reign) drain(ctx context.Context, store wire.StoreID, retry bool) error {
	if err := r.membership.Acquire(ctx, 1); err != nil {
		return status.FromContextError(err).Err()
	}
	defer r.membership.Release(1)
	members, ok := r.members()
	switch member := members.find(store); {
	case !ok:
		return errNotController
	case member == nil || member.State == wire.Member_REMOVED && !retry:
		return rpctypes.ErrGRPCMemberNotFound
	case member.State != wire.Member_ACTIVE:
		return nil
	}
	// A split or merge in progress can make one survey incomplete.
	for tries := 1; ; tries++ {
		cluster, _ := r.look(ctx, members)
		if placement.Whole(cluster.Ranges) && placement.CanLose(cluster, store) {
			break
		}
		if tries == 3 || !wait.Sleep(ctx, 100*time.Millisecond) {
			return rpctypes.ErrGRPCMemberNotEnoughStarted
		}
	}
	return r.setState(ctx, members, store, wire.Member_DRAINING)
}

func (r *reign) setState(ctx context.Context, members roster, store wire.StoreID, state wire.Member_State) error {
	change := &wire.SetMemberState{StoreId: uint64(store), State: state}
	if err := r.submit(ctx, &wire.Command{Op: &wire.Command_SetMemberState{SetMemberState: change}}); err != nil {
		return err
	}
	r.opts.Log.Info("member changed state", "member", members.name(store), "state", state)
	r.roundSoon.Ring()
	return nil
}

// finishRemovals marks the leaving members that hold nothing as removed. Only a
// range's leader is sure to know its descriptor, so every range must have one.
func (r *reign) finishRemovals(members roster, cluster placement.Cluster) {
	for _, node := range cluster.Nodes {
		if !node.Leaving || members.find(node.Store).GetState() == wire.Member_REMOVED || !placement.Whole(cluster.Ranges) {
			continue
		}
		needed := slices.ContainsFunc(cluster.Ranges, func(rng *placement.Range) bool {
			move, _ := rng.Doing.(placement.Move)
			return rng.Leader == 0 || rng.Desc.On(node.Store) != nil || move.To == node.Store
		})
		if !needed && r.setState(r.ctx, members, node.Store, wire.Member_REMOVED) == nil {
			r.removedAt[node.Store] = time.Now()
		}
	}
}
