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

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// sameNameTimeout is how long a member must stay silent before a new store with
	// the same name, but another address, replaces it.
	sameNameTimeout = 2 * time.Second
	// replyMargin is the time left for a reply to reach a caller before its deadline.
	replyMargin = 250 * time.Millisecond
)

// memberList is the member list, removed members included.
type memberList []*wire.Member

func (ms memberList) find(store wire.StoreID) *wire.Member {
	return slicesx.Find(ms, func(m *wire.Member) bool { return m.StoreId == uint64(store) })
}

func (ms memberList) name(store wire.StoreID) string {
	if m := ms.find(store); m != nil {
		return fmt.Sprintf("%s/%v", m.Name, store)
	}
	return store.String()
}

func (ms memberList) replaced(store wire.StoreID) bool {
	return slices.ContainsFunc(ms, func(m *wire.Member) bool { return slices.Contains(m.Replaces, uint64(store)) })
}

// leaving reports whether a store is draining, removed or replaced.
func (ms memberList) leaving(store wire.StoreID) bool {
	return ms.find(store).GetState() != wire.Member_ACTIVE || ms.replaced(store)
}

// staying counts the members that are not leaving.
func (ms memberList) staying() int {
	return slicesx.Count(ms, func(m *wire.Member) bool { return !ms.leaving(wire.StoreID(m.StoreId)) })
}

// changeMembers runs one change of the member list at a time, and gives it range 1's state.
func (h *adminHandler) changeMembers(ctx context.Context, change func(*statemachine.State) error) error {
	if err := h.membership.Acquire(ctx, 1); err != nil {
		return status.FromContextError(err).Err()
	}
	defer h.membership.Release(1)
	if first := h.leader.state(); first != nil {
		return change(first)
	}
	return errDeposed
}

// register adds a member, or updates its name and addresses. A new store replaces any member of the same name
// that does not answer. That is decided once, at the first registration, so that a member that is alive
// now is not replaced later just because it restarts.
func (h *adminHandler) register(ctx context.Context, first *statemachine.State, member *wire.Member) error {
	members := memberList(first.Members())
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
		if h.isAlive(ctx, store, old.PeerAddress != member.PeerAddress) {
			h.leader.log.Warn("two live nodes have the same name", "name", old.Name, "address", old.PeerAddress, "other_address", member.PeerAddress)
		} else {
			member.Replaces = append(member.Replaces, old.StoreId)
		}
	}
	if err := ctx.Err(); err != nil {
		return status.FromContextError(err).Err()
	}
	if err := h.leader.submit(ctx, &wire.Command{Op: &wire.Command_RegisterMember{RegisterMember: member}}); err != nil {
		return err
	}
	h.leader.log.Info("member registered", "name", member.Name, "store", wire.StoreID(member.StoreId), "address", member.PeerAddress, "stores_replaced", len(member.Replaces))
	h.leader.wake.Ring()
	return nil
}

// isAlive reports whether a store answers. With retry set, it keeps asking for sameNameTimeout.
func (h *adminHandler) isAlive(ctx context.Context, store wire.StoreID, retry bool) bool {
	for start := time.Now(); len(h.nodes.reports(ctx, reportTimeout, []wire.StoreID{store}, &wire.ReportRequest{})) == 0; {
		if !retry || time.Since(start) > sameNameTimeout || !wait.Sleep(ctx, sameNameTimeout/20) {
			return false
		}
	}
	return true
}

// removeMember starts to drain a member, and waits until it is removed.
func (h *adminHandler) removeMember(ctx context.Context, store wire.StoreID, retry bool) error {
	if err := h.changeMembers(ctx, func(first *statemachine.State) error { return h.drain(ctx, first, store, retry) }); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-replyMargin))
		defer cancel()
	}
	for pause := (backoff{next: 5 * time.Millisecond, limit: 50 * time.Millisecond}); ; {
		members, ok := h.leader.members()
		switch {
		case !ok:
			return errDeposed
		case members.find(store).GetState() == wire.Member_REMOVED:
			return nil
		case !pause.wait(ctx):
			// Not DeadlineExceeded: etcd's client would retry that, and never show this message.
			return status.Errorf(codes.Aborted,
				"member %v is still handing its replicas over, and will be removed when that is done; `flotilla status` shows the progress", store)
		}
	}
}

// drain marks a member as draining, unless a range would lose its quorum.
func (h *adminHandler) drain(ctx context.Context, first *statemachine.State, store wire.StoreID, retry bool) error {
	members := memberList(first.Members())
	switch member := members.find(store); {
	case member == nil || member.State == wire.Member_REMOVED && !retry:
		return rpctypes.ErrGRPCMemberNotFound
	case member.State != wire.Member_ACTIVE:
		return nil
	}
	// A split or merge in progress can make one survey incomplete.
	for tries := 1; ; tries++ {
		cluster, _ := h.observer.observe(ctx, first)
		if placement.Whole(cluster.Ranges) && placement.CanLose(cluster, store) {
			break
		}
		if tries == 3 || !wait.Sleep(ctx, 100*time.Millisecond) {
			return rpctypes.ErrGRPCMemberNotEnoughStarted
		}
	}
	return h.leader.setMemberState(ctx, members, store, wire.Member_DRAINING)
}
