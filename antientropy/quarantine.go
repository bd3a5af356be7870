package antientropy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// alarmAfter gives peers that are only starting time to answer before a failed repair raises an alarm.
const alarmAfter = 5 * time.Second

// replicaRepairer quarantines replicas, and brings quarantined ones back into service (A5).
type replicaRepairer struct {
	store     *raftstore.Store
	peers     peers
	reads     *ReadRepairer
	puller    *Puller
	scrubSoon wait.Bell
	log       *slog.Logger
	ranges    rangeMap[repairState]
}

type repairState struct {
	// majority is the stores that outvoted the replica, if any did.
	majority []wire.StoreID
	// failure says why the last attempt failed, and failingSince when the first one did.
	failure      string
	failingSince time.Time
}

// quarantine takes a replica out of service until it is repaired, preferably from one of majority.
func (rr *replicaRepairer) quarantine(stored *storage.Replica, reason string, majority []wire.StoreID) error {
	rr.log.Warn("the replica needs repair", "range", stored.RangeID(), "reason", reason)
	rr.ranges.update(stored.RangeID(), func(state *repairState) { state.majority = majority })
	err := stored.Quarantine(reason)
	if r := rr.store.Replica(stored.RangeID()); r != nil {
		r.Wake() // If it leads, it must transfer leadership.
	}
	return err
}

// repair makes one attempt to repair a quarantined replica.
func (rr *replicaRepairer) repair(ctx context.Context, r *raftstore.Replica) {
	var err error
	if wanted := r.Storage().Suspended(); wanted != nil && wanted.Chunk.Exists() {
		err = rr.restoreChunk(ctx, r, wanted)
	} else if wanted != nil {
		err = rr.resume(ctx, r, wanted)
	} else {
		err = rr.replace(ctx, r)
	}
	if err == nil {
		rr.scrubSoon.Ring() // The same fault may have damaged values too.
		return
	}
	if ctx.Err() != nil {
		return
	}
	failure := fmt.Sprintf("the replica is quarantined (%s) and cannot be repaired yet: %v", r.Storage().QuarantineCause(), err)
	rr.ranges.update(r.RangeID(), func(state *repairState) {
		if state.failure == "" {
			state.failingSince = time.Now()
		}
		if state.failure != failure {
			rr.log.Warn("cannot repair yet", "range", r.RangeID(), "reason", r.Storage().QuarantineCause(), "error", err)
		}
		state.failure = failure
	})
}

// alarms returns the replicas that repair cannot help at present, by range.
func (rr *replicaRepairer) alarms() map[uint64]*wire.RangeAlarm {
	alarms := map[uint64]*wire.RangeAlarm{}
	for _, r := range rr.store.Replicas() {
		if state := rr.ranges.get(r.RangeID()); state.failure != "" && time.Since(state.failingSince) > alarmAfter {
			alarms[uint64(r.RangeID())] = &wire.RangeAlarm{Kind: wire.RangeAlarm_UNREPAIRED, Cause: state.failure}
		} else if dispute := r.Storage().Dispute(); dispute != nil {
			alarms[uint64(r.RangeID())] = &wire.RangeAlarm{Kind: wire.RangeAlarm_DISPUTE, Cause: dispute.Cause}
		}
	}
	return alarms
}

// resume ends a suspension if the record can be read again, here or on another replica (K1).
func (rr *replicaRepairer) resume(ctx context.Context, r *raftstore.Replica, wanted *storage.Suspension) error {
	r.Wake() // If it leads, it must transfer leadership.
	stored, view := r.Storage(), r.Storage().View()
	if _, err := view.Record(wanted.Key, wanted.Version); errors.Is(err, storage.ErrDamaged) {
		purpose := storage.ForApply
		if wanted.Need == storage.ToServe {
			purpose = storage.ForRead
		}
		record, err := rr.reads.fetchOnce(ctx, view, wanted.Key, wanted.Version, purpose)
		switch {
		case errors.Is(err, errPeerAhead), errors.Is(err, storage.ErrGone):
			// A peer has applied further, perhaps with the record. Applying without it could diverge, so pull a whole state.
			if err := rr.quarantine(stored, "it cannot apply without "+storage.Describe(wanted.Key, wanted.Version), nil); err != nil {
				return err
			}
			return rr.replace(ctx, r)
		case err == nil:
			err = stored.Rewrite(record)
		case wanted.Need == storage.ToApplyUnlessLost && errors.Is(err, storage.ErrLost):
			err = nil
		}
		if err != nil {
			return err
		}
	}
	rr.log.Info("the replica has resumed", "range", r.RangeID(), "after", stored.QuarantineCause())
	r.Resume()
	return nil
}

// restoreChunk ends a suspension by fetching the chunk. If no replica has it but one has applied its entry, it pulls a state (I6).
func (rr *replicaRepairer) restoreChunk(ctx context.Context, r *raftstore.Replica, wanted *storage.Suspension) error {
	r.Wake() // If it leads, it must transfer leadership.
	err := r.RestoreChunk(ctx, wanted.Chunk, wanted.Index)
	if errors.Is(err, storage.ErrQuarantined) {
		return rr.replace(ctx, r)
	} else if err == nil {
		r.Resume()
	}
	return err
}

// replace pulls from the first source that works. If none does, it tries a backfill from all of them.
func (rr *replicaRepairer) replace(ctx context.Context, r *raftstore.Replica) error {
	if stored := r.Storage(); stored.QuarantineCause() == storage.CauseIndexRebuilt && addsUp(stored.View()) {
		return rr.restore(ctx, r)
	}
	var failures []string
	for _, from := range rr.sources(r) {
		err := r.Replace(ctx, func(ctx context.Context) (*storage.Stage, error) {
			return rr.puller.Pull(ctx, r.Storage(), from)
		})
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Sprintf("store %v: %v", from, err))
	}
	if len(failures) == 0 {
		return errors.New("the range has no other replica")
	}
	if view := r.Storage().View(); deficit(view).Versions > 0 {
		err := r.Replace(ctx, func(ctx context.Context) (*storage.Stage, error) {
			return rr.puller.backfill(ctx, r.Storage())
		})
		if err == nil {
			return nil
		}
		failures = append(failures, err.Error())
	}
	return errors.New(strings.Join(failures, "; "))
}

func addsUp(view *storage.View) bool { return deficit(view) == storage.Tally{} }

// restore ends the quarantine of a replica whose rebuilt index has the stored count and sum. It needs no other replica (I3).
func (rr *replicaRepairer) restore(ctx context.Context, r *raftstore.Replica) error {
	err := r.Replace(ctx, func(context.Context) (*storage.Stage, error) {
		stage, err := r.Storage().Stage(r.Storage().View().State().Desc)
		if err != nil {
			return nil, err
		}
		if err := stage.SealRestored(); err != nil {
			stage.Abort()
			return nil, err
		}
		return stage, nil
	})
	if err == nil {
		rr.log.Info("the replica's records add up, and it serves again", "range", r.RangeID())
	}
	return err
}

// sources returns the stores to repair from, the best first.
func (rr *replicaRepairer) sources(r *raftstore.Replica) []wire.StoreID {
	stores := slices.Clone(rr.ranges.get(r.RangeID()).majority)
	// The leader may be missing from the descriptor, if it joined after this replica stopped applying.
	if leader := r.Leadership().Leader; leader != 0 && leader != rr.store.ID() && !slices.Contains(stores, leader) {
		stores = append(stores, leader)
	}
	for _, member := range rr.peers.others(r.Storage().View().State().Desc) {
		if !slices.Contains(stores, member.Store()) {
			stores = append(stores, member.Store())
		}
	}
	return stores
}
