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

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// recoveryStepTimeout bounds one step on one replica, which may have a long log to apply.
const recoveryStepTimeout = time.Minute

// Recovery revives the ranges that cannot serve again by themselves. It runs on any node, and needs no quorum.
type Recovery struct {
	store    *raftstore.Store
	nodes    *Surveyor
	keyspace *keyspace.Keyspace
}

// assessment is a recovery plan, with the facts that it was made from.
type assessment struct {
	plan      *wire.RecoveryPlan
	alive     []wire.StoreID
	lost      []uint64
	disputes  []*dispute
	survivors map[wire.RangeID][]placement.Survivor
	// skipsOn is the store whose replica of range 1 is to skip revisions, or zero.
	skipsOn wire.StoreID
}

// PlanRecovery says what Recover would do now. It changes nothing.
func (r *Recovery) PlanRecovery(ctx context.Context) (*wire.RecoveryPlan, error) {
	found, err := r.assess(ctx)
	if err != nil {
		return nil, err
	}
	return found.plan, nil
}

func (r *Recovery) assess(ctx context.Context) (*assessment, error) {
	reports := r.nodes.detailedReports(ctx)
	found := &assessment{plan: &wire.RecoveryPlan{}, survivors: map[wire.RangeID][]placement.Survivor{}}
	names := map[wire.StoreID]string{}
	ranges := placement.Ranges(reports, nil)
	// A damaged range 1 lists no members, so also collect the stores that are known as peers or named in descriptors.
	for _, store := range slices.Concat(r.nodes.peers.Stores(), placement.Stores(ranges)) {
		names[store] = ""
	}
	for _, report := range reports {
		store := wire.StoreID(report.StoreId)
		found.alive = append(found.alive, store)
		for _, m := range append(report.Detail.GetMembers(), report.Detail.GetMember()) {
			if m.GetState() != wire.Member_REMOVED {
				names[wire.StoreID(m.GetStoreId())] = m.GetName()
			}
		}
		for _, replica := range report.Replicas {
			id := wire.RangeID(replica.Status.GetRangeId())
			found.survivors[id] = append(found.survivors[id], placement.Survivor{Store: store, Status: replica.Status})
		}
	}

	found.disputes = disputesIn(reports)
	found.plan.Disputes = slicesx.Map(found.disputes, func(d *dispute) *wire.Dispute { return d.Dispute })

	// Rescues runs twice: first to find the ranges to recover, and again, once their logs are measured, to pick the best survivors.
	rescues, err := placement.Rescues(ranges, found.survivors)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	for _, rescue := range rescues {
		survivors := found.survivors[wire.RangeID(rescue.RangeId)]
		for i := range survivors {
			if err := r.measureLog(ctx, &survivors[i]); err != nil {
				return nil, status.Errorf(codes.Aborted, "cannot measure range %d on %s: %v", rescue.RangeId, names[survivors[i].Store], err)
			}
		}
	}
	found.plan.Ranges, _ = placement.Rescues(ranges, found.survivors) // It succeeded above, and the log ends do not affect its error.
	found.skipsOn = placement.SkipsRevisionsOn(ranges[0].Desc, found.plan.Ranges)
	found.plan.SkipRevisions = found.skipsOn != 0
	for _, rescue := range found.plan.Ranges {
		rescue.Node = names[wire.StoreID(rescue.StoreId)]
	}
	if slices.ContainsFunc(found.plan.Ranges, func(r *wire.RangeRescue) bool { return r.Kind != wire.RangeRescue_ACCEPT }) {
		return found, found.addLostNodes(names, placement.Refusals(reports))
	}
	return found, nil
}

// addLostNodes adds the nodes that did not answer to the plan. It fails if one of them may be serving clients.
func (a *assessment) addLostNodes(names map[wire.StoreID]string, refusals map[wire.StoreID]*wire.Refusal) error {
	for _, store := range slices.Sorted(maps.Keys(names)) {
		if slices.Contains(a.alive, store) {
			continue
		}
		if refusals[store].GetMayServe() {
			return status.Errorf(codes.FailedPrecondition,
				"node %s runs and may be serving, so a recovery could make two clusters: %s; correct that, or stop it first",
				cmp.Or(names[store], store.String()), refusals[store].Reason)
		}
		a.lost = append(a.lost, uint64(store))
		a.plan.LostNodes = append(a.plan.LostNodes, &wire.LostNode{Id: store.String(), Name: names[store], Refusal: refusals[store].GetReason()})
	}
	return nil
}

// measureLog fences a survivor, to learn where its log ends.
func (r *Recovery) measureLog(ctx context.Context, survivor *placement.Survivor) error {
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	req := &wire.FenceRequest{RangeId: survivor.Status.RangeId, ReplicaId: survivor.Status.ReplicaId, Term: survivor.Status.Term}
	resp, err := r.store.FenceOn(ctx, survivor.Store, req)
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

// within reports whether the approved plan covers every node and key span that this one gives up.
func (a *assessment) within(approved *wire.RecoveryPlan) bool {
	for _, node := range a.plan.LostNodes {
		if !slices.ContainsFunc(approved.LostNodes, func(given *wire.LostNode) bool { return given.Id == node.Id }) {
			return false
		}
	}
	return !slices.ContainsFunc(a.plan.Ranges, func(r *wire.RangeRescue) bool {
		return !slices.ContainsFunc(approved.Ranges, func(given *wire.RangeRescue) bool {
			return given.Kind == r.Kind && bytes.Compare(given.Start, r.Start) <= 0 && (len(given.End) == 0 || bytes.Compare(r.Start, given.End) < 0)
		})
	})
}

var errPlanChanged = status.Error(codes.Aborted, "the cluster has changed since the plan was made; run `flotilla recover` again")

// Recover carries out a plan that an operator has approved. If it is
// interrupted, a new plan covers what is left.
func (r *Recovery) Recover(ctx context.Context, approved *wire.RecoveryPlan) error {
	found, err := r.assess(ctx)
	if err != nil {
		return err
	}
	if !found.within(approved) || len(found.plan.LostNodes) != len(approved.LostNodes) {
		return errPlanChanged
	}
	// The lost nodes are retired first, so that they can never again form a quorum with a survivor.
	lost := found.lost
	for _, store := range found.alive {
		if err := r.nodes.sendOrder(ctx, store, &wire.PlacementOrder{RemovedStores: lost}); err != nil {
			return err
		}
	}
	if err := r.resolveDisputes(ctx, found.disputes, approved); err != nil {
		return err
	}
	if found, err = r.applyLogs(ctx, found, approved); err != nil {
		return err
	}
	for _, rescue := range found.plan.Ranges {
		if err := r.revive(ctx, rescue, found); err != nil {
			return err
		}
	}
	for _, store := range lost {
		// The control loop finishes the removal. An applied command that fails is ignored: the store may never have been a member.
		change := &wire.SetMemberState{StoreId: store, State: wire.Member_DRAINING}
		if result, err := r.keyspace.Submit(ctx, &wire.Command{Op: &wire.Command_SetMemberState{SetMemberState: change}}); result == nil {
			return err
		}
	}
	return nil
}

// applyLogs has each chosen survivor apply its whole log. A log may hold a split that creates another
// range with no quorum, so applyLogs assesses the cluster again until no new range appears.
func (r *Recovery) applyLogs(ctx context.Context, found *assessment, approved *wire.RecoveryPlan) (*assessment, error) {
	applied := map[uint64]bool{0: true}
	for {
		before := len(applied)
		// The skip comes first: once a replica is accepted, a new plan cannot tell that it lacked records.
		if first := uint64(wire.FirstRange); found.skipsOn != 0 && !applied[first] {
			applied[first] = true
			settlement := &wire.Settlement{SkipRevisions: true, RootPassword: approved.RootPassword}
			if err := r.orderReplica(ctx, found.skipsOn, &wire.PlacementOrder{RangeId: first, Settle: settlement}); err != nil {
				return nil, err
			}
		}
		for _, rescue := range found.plan.Ranges {
			if applied[rescue.RangeId] {
				continue
			}
			applied[rescue.RangeId] = true
			settlement := &wire.Settlement{CommitLog: rescue.Kind == wire.RangeRescue_REVIVE, RootPassword: approved.RootPassword}
			if err := r.orderReplica(ctx, wire.StoreID(rescue.StoreId), &wire.PlacementOrder{RangeId: rescue.RangeId, Settle: settlement}); err != nil {
				return nil, err
			}
		}
		if len(applied) == before {
			return found, nil
		}
		var err error
		if found, err = r.assess(ctx); err != nil {
			return nil, err
		}
		if !found.within(approved) {
			return nil, errPlanChanged
		}
	}
}

func (r *Recovery) revive(ctx context.Context, rescue *wire.RangeRescue, found *assessment) error {
	switch rescue.Kind {
	case wire.RangeRescue_RECREATE:
		id, err := r.keyspace.NewRangeID(ctx)
		if err != nil {
			return err
		}
		rescue.RangeId, rescue.StoreId = uint64(id), uint64(r.store.ID())
	case wire.RangeRescue_REVIVE:
	default:
		return nil
	}
	return r.orderReplica(ctx, wire.StoreID(rescue.StoreId), &wire.PlacementOrder{RangeId: rescue.RangeId, Revive: placement.Revival(rescue, found.survivors)})
}

func (r *Recovery) orderReplica(ctx context.Context, store wire.StoreID, order *wire.PlacementOrder) error {
	ctx, cancel := context.WithTimeout(ctx, recoveryStepTimeout)
	defer cancel()
	if err := r.nodes.sendOrder(ctx, store, order); err != nil {
		return status.Errorf(codes.Aborted, "range %d: %s", order.RangeId, status.Convert(err).Message())
	}
	return nil
}

// SetRootPassword replaces root's password by a bcrypt hash, without checking who asks.
func (r *Recovery) SetRootPassword(ctx context.Context, hash []byte) error {
	if statemachine.FindUser(r.nodes.NewestAccess(ctx), statemachine.Root).GetNoPassword() {
		return status.Error(codes.FailedPrecondition, "root has no password, and logs in with a certificate; `flotilla init --user root` issues one")
	}
	change := &wire.AuthChange{Change: &wire.AuthChange_ChangePassword{ChangePassword: &wire.User{Name: statemachine.Root, Password: hash}}}
	_, err := r.keyspace.Submit(ctx, &wire.Command{Op: &wire.Command_Auth{Auth: change}})
	return err
}

// dispute is a range whose replicas disagree with no majority, and the stores that report it.
type dispute struct {
	*wire.Dispute
	// stores[i] is the store of Dispute.Nodes[i].
	stores []wire.StoreID
}

// disputesIn collects the disputes that the reports name, by range ID.
func disputesIn(reports []*wire.NodeReport) (disputes []*dispute) {
	for _, report := range reports {
		for id, alarm := range report.Detail.GetRepairs().GetRangeAlarms() {
			if alarm.Kind != wire.RangeAlarm_DISPUTE {
				continue
			}
			i, found := slices.BinarySearchFunc(disputes, id, func(d *dispute, id uint64) int { return cmp.Compare(d.RangeId, id) })
			if !found {
				disputes = slices.Insert(disputes, i, &dispute{Dispute: &wire.Dispute{RangeId: id, Cause: alarm.Cause}})
			}
			d := disputes[i]
			d.Nodes, d.stores = append(d.Nodes, report.Detail.GetMember().GetName()), append(d.stores, wire.StoreID(report.StoreId))
		}
	}
	return disputes
}

// resolveDisputes makes the other replicas adopt the data of the node that the operator chose.
// It skips the disputes that the approved plan does not list.
func (r *Recovery) resolveDisputes(ctx context.Context, open []*dispute, approved *wire.RecoveryPlan) error {
	for _, d := range open {
		kept := slices.Index(d.Nodes, approved.KeepNode)
		if kept < 0 || !slices.ContainsFunc(approved.Disputes, func(a *wire.Dispute) bool { return a.RangeId == d.RangeId }) {
			continue
		}
		// The chosen node is told last. Otherwise it would detect the same dispute again.
		winner := d.stores[kept]
		for _, store := range append(slices.Delete(d.stores, kept, kept+1), winner) {
			settlement := &wire.Settlement{Concede: store != winner, Prevail: store == winner}
			if err := r.orderReplica(ctx, store, &wire.PlacementOrder{RangeId: d.RangeId, Settle: settlement}); err != nil {
				return err
			}
		}
	}
	return nil
}
