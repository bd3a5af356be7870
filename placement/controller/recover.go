package controller

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// rescueTimeout bounds one step on one replica, which may have a long log to apply.
const rescueTimeout = time.Minute

// wreck is a cluster as recovery finds it.
type wreck struct {
	plan      *wire.RecoveryPlan
	alive     []wire.StoreID
	lost      []uint64
	disputes  []*dispute
	survivors map[wire.RangeID][]placement.Survivor
}

// PlanRecovery says what Recover would do now. It changes nothing, and needs no quorum.
func (s *Controller) PlanRecovery(ctx context.Context) (*wire.RecoveryPlan, error) {
	w, err := s.examine(ctx)
	if err != nil {
		return nil, err
	}
	return w.plan, nil
}

func (s *Controller) examine(ctx context.Context) (*wreck, error) {
	reports := s.surveyInDetail(ctx)
	w := &wreck{plan: &wire.RecoveryPlan{}, survivors: map[wire.RangeID][]placement.Survivor{}}
	names := map[wire.StoreID]string{}
	ranges := placement.Ranges(reports, nil)
	// A damaged range 1 lists no members.
	for _, store := range s.opts.Peers.Stores() {
		names[store] = ""
	}
	for _, r := range ranges {
		for _, replica := range r.Desc.Replicas {
			names[replica.Store()] = ""
		}
	}
	for _, report := range reports {
		store := wire.StoreID(report.StoreId)
		w.alive = append(w.alive, store)
		for _, m := range append(report.Detail.GetMembers(), report.Detail.GetMember()) {
			if m.GetState() != wire.Member_REMOVED {
				names[wire.StoreID(m.GetStoreId())] = m.GetName()
			}
		}
		for _, replica := range report.Replicas {
			id := wire.RangeID(replica.Status.GetRangeId())
			w.survivors[id] = append(w.survivors[id], placement.Survivor{Store: store, Status: replica.Status})
		}
	}

	w.disputes = disputesIn(reports)
	for _, d := range w.disputes {
		w.plan.Disputes = append(w.plan.Disputes, d.Dispute)
	}

	// Only the replicas of ranges in trouble are measured.
	rescues, err := placement.Rescues(ranges, w.survivors)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	for _, rescue := range rescues {
		survivors := w.survivors[wire.RangeID(rescue.RangeId)]
		for i := range survivors {
			if err := s.measureLog(ctx, &survivors[i]); err != nil {
				return nil, status.Errorf(codes.Aborted, "cannot measure range %d on %s: %v", rescue.RangeId, names[survivors[i].Store], err)
			}
		}
	}
	w.plan.Ranges, _ = placement.Rescues(ranges, w.survivors) // Measurements cannot make it fail.
	for _, rescue := range w.plan.Ranges {
		rescue.Node = names[wire.StoreID(rescue.StoreId)]
	}
	if slices.ContainsFunc(w.plan.Ranges, func(r *wire.RangeRescue) bool { return r.Kind != wire.RangeRescue_ACCEPT }) {
		refusals := placement.Refusals(reports)
		for _, store := range slices.Sorted(maps.Keys(names)) {
			if slices.Contains(w.alive, store) {
				continue
			}
			if refusals[store].GetMayServe() {
				return nil, status.Errorf(codes.FailedPrecondition,
					"node %s runs and may be serving, so a recovery could make two clusters: %s; correct that, or stop it first",
					cmp.Or(names[store], store.String()), refusals[store].Reason)
			}
			w.lost = append(w.lost, uint64(store))
			w.plan.LostNodes = append(w.plan.LostNodes, &wire.LostNode{Id: store.String(), Name: names[store], Refusal: refusals[store].GetReason()})
		}
	}
	return w, nil
}

func (s *Controller) measureLog(ctx context.Context, survivor *placement.Survivor) (err error) {
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	req := &wire.FenceRequest{RangeId: survivor.Status.RangeId, ReplicaId: survivor.Status.ReplicaId, Term: survivor.Status.Term}
	var resp *wire.FenceResponse
	if survivor.Store == s.id {
		resp, err = s.opts.Store.Fence(ctx, req)
	} else {
		resp, err = s.opts.Peers.Fence(ctx, survivor.Store, req)
	}
	if err != nil {
		return err
	}
	if resp.Term != req.Term {
		return fmt.Errorf("it has just moved to term %d", resp.Term)
	}
	history, err := wire.DecodeHistory(resp.History)
	survivor.LastIndex, survivor.LastTerm = resp.LastIndex, history.TermAt(resp.LastIndex)
	return err
}

// within reports whether the wreck's plan gives up no node and no span that the approved one did not.
func (w *wreck) within(approved *wire.RecoveryPlan) bool {
	for _, node := range w.plan.LostNodes {
		if !slices.ContainsFunc(approved.LostNodes, func(a *wire.LostNode) bool { return a.Id == node.Id }) {
			return false
		}
	}
	return !slices.ContainsFunc(w.plan.Ranges, func(r *wire.RangeRescue) bool {
		return !slices.ContainsFunc(approved.Ranges, func(a *wire.RangeRescue) bool {
			return a.Kind == r.Kind && bytes.Compare(a.Start, r.Start) <= 0 && (len(a.End) == 0 || bytes.Compare(r.Start, a.End) < 0)
		})
	})
}

var errPlanChanged = status.Error(codes.Aborted, "the cluster has changed since the plan was made; run `flotilla recover` again")

// Recover carries out a plan that an operator has approved. If it is
// interrupted, a new plan covers what is left.
func (s *Controller) Recover(ctx context.Context, approved *wire.RecoveryPlan) error {
	w, err := s.examine(ctx)
	if err != nil {
		return err
	}
	if !w.within(approved) || len(w.plan.LostNodes) != len(approved.LostNodes) {
		return errPlanChanged
	}
	// First, so that the lost nodes never again make a quorum with a survivor.
	lost := w.lost
	for _, store := range w.alive {
		if err := s.order(ctx, store, &wire.PlacementOrder{RemovedStores: lost}); err != nil {
			return err
		}
	}
	if err := s.settleDisputes(ctx, w.disputes, approved); err != nil {
		return err
	}
	if w, err = s.settle(ctx, w, approved); err != nil {
		return err
	}
	for _, rescue := range w.plan.Ranges {
		if err := s.revive(ctx, rescue, w); err != nil {
			return err
		}
	}
	for _, store := range lost {
		// Placement takes it from there. A store that never became a member is simply unknown.
		change := &wire.SetMemberState{StoreId: store, State: wire.Member_DRAINING}
		if result, err := s.opts.Keyspace.Submit(ctx, &wire.Command{Op: &wire.Command_SetMemberState{SetMemberState: change}}); result == nil {
			return err
		}
	}
	return nil
}

// settle has each chosen survivor apply its whole log. That may split off more
// ranges with no quorum, so it goes on until no new one appears.
func (s *Controller) settle(ctx context.Context, w *wreck, approved *wire.RecoveryPlan) (*wreck, error) {
	settled := map[uint64]bool{0: true}
	for {
		before := len(settled)
		for _, rescue := range w.plan.Ranges {
			if settled[rescue.RangeId] {
				continue
			}
			settled[rescue.RangeId] = true
			settlement := &wire.Settlement{CommitLog: rescue.Kind == wire.RangeRescue_REVIVE, RootPassword: approved.RootPassword}
			if err := s.orderRescue(ctx, rescue, &wire.PlacementOrder{Settle: settlement}); err != nil {
				return nil, err
			}
		}
		if len(settled) == before {
			return w, nil
		}
		var err error
		if w, err = s.examine(ctx); err != nil {
			return nil, err
		}
		if !w.within(approved) {
			return nil, errPlanChanged
		}
	}
}

func (s *Controller) revive(ctx context.Context, rescue *wire.RangeRescue, w *wreck) error {
	switch rescue.Kind {
	case wire.RangeRescue_RECREATE:
		id, err := s.opts.Keyspace.NewRangeID(ctx)
		if err != nil {
			return err
		}
		rescue.RangeId, rescue.StoreId = uint64(id), uint64(s.id)
	case wire.RangeRescue_REVIVE:
	default:
		return nil
	}
	return s.orderRescue(ctx, rescue, &wire.PlacementOrder{Revive: placement.Revival(rescue, w.survivors)})
}

func (s *Controller) orderRescue(ctx context.Context, rescue *wire.RangeRescue, order *wire.PlacementOrder) error {
	ctx, cancel := context.WithTimeout(ctx, rescueTimeout)
	defer cancel()
	order.RangeId = rescue.RangeId
	if err := s.order(ctx, wire.StoreID(rescue.StoreId), order); err != nil {
		return status.Errorf(codes.Aborted, "range %d: %s", rescue.RangeId, status.Convert(err).Message())
	}
	return nil
}

// SetRootPassword replaces root's password by a bcrypt hash, with no check of who asks.
func (s *Controller) SetRootPassword(ctx context.Context, hash []byte) error {
	if statemachine.FindUser(s.NewestAccess(ctx), statemachine.Root).GetNoPassword() {
		return status.Error(codes.FailedPrecondition, "root has no password, and logs in with a certificate; `flotilla init --user root` issues one")
	}
	change := &wire.AuthChange{Change: &wire.AuthChange_ChangePassword{ChangePassword: &wire.User{Name: statemachine.Root, Password: hash}}}
	_, err := s.opts.Keyspace.Submit(ctx, &wire.Command{Op: &wire.Command_Auth{Auth: change}})
	return err
}
