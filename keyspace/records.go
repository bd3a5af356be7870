package keyspace

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// settingsInterval is how often a node without a replica of range 1 asks for its records.
	settingsInterval = 500 * time.Millisecond
	settingsTimeout  = 2 * time.Second
)

// settings is the newest that this node has fetched of range 1's records.
type settings struct {
	cluster   atomic.Pointer[wire.Cluster]
	access    atomic.Pointer[wire.Access]
	compacted atomic.Int64

	mu      sync.Mutex
	applied atomic.Uint64
}

func (s *settings) update(answer *wire.RecordsResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if answer.AppliedIndex <= s.applied.Load() {
		return
	}
	if answer.Access != nil {
		s.access.Store(answer.Access)
	}
	s.cluster.Store(answer.Cluster)
	s.compacted.Store(answer.Compaction)
	s.applied.Store(answer.AppliedIndex)
}

// records reads range 1's records, from the local replica if that has a leader.
// After a linearizable read, a header covers every write acknowledged before it.
func (k *Keyspace) records(ctx context.Context, request *wire.RecordsRequest) (answer *wire.RecordsResponse, err error) {
	if request.Linearizable {
		if err := k.learnRevision(ctx); err != nil {
			return nil, err
		}
	}
	request.KnownAccessEpoch = k.settings.access.Load().GetEpoch()
	err = k.persist(ctx, nil, requestTimeout, func(ctx context.Context) (err error) {
		if replica, _ := k.local(wire.FirstRange); replica == nil || replica.Leadership().Leader == 0 {
			answer, err = ask(ctx, k.routes.first.outlet.Load(), Peer.Records, request)
		} else if answer, err = k.service.Records(ctx, request); err == nil {
			err = refusalError(answer.Refusal)
		}
		return err
	})
	if err == nil {
		k.settings.update(answer)
	}
	return answer, err
}

func (k *Keyspace) fetchSettings(ctx context.Context, linearizable bool) error {
	_, err := k.records(ctx, &wire.RecordsRequest{Linearizable: linearizable})
	return err
}

// newestSettings returns the local replica's state, unless what was fetched is newer.
func (k *Keyspace) newestSettings(ctx context.Context, fresh bool) (*statemachine.State, error) {
	_, state := k.local(wire.FirstRange)
	if fresh || state == nil && k.settings.applied.Load() == 0 {
		return nil, k.fetchSettings(ctx, fresh)
	}
	if state != nil && state.View().State().AppliedIndex >= k.settings.applied.Load() {
		return state, nil
	}
	return nil, nil
}

// Cluster returns the list of members. Unless it must be fresh, it needs no leader.
func (k *Keyspace) Cluster(ctx context.Context, fresh bool) (*wire.Cluster, error) {
	state, err := k.newestSettings(ctx, fresh)
	if state != nil {
		return &wire.Cluster{Members: state.Members(), Open: state.IsOpen()}, nil
	}
	return k.settings.cluster.Load(), err
}

// Access returns the users, roles and alarms. Unless it must be fresh, it needs
// no leader; with one, it is as new as any revision that this node has read at.
func (k *Keyspace) Access(ctx context.Context, fresh bool) (*wire.Access, error) {
	state, err := k.newestSettings(ctx, fresh)
	if err != nil {
		return nil, err
	}
	access := k.settings.access.Load()
	if state != nil {
		access = state.Access()
	}
	if !fresh && access.Epoch < k.clock.accessEpoch.Load() && k.hasLeader() {
		return k.Access(ctx, true)
	}
	return access, nil
}

// KnownAccess returns this node's newest copy of the Access record, or nil. It asks nobody.
func (k *Keyspace) KnownAccess() *wire.Access {
	fetched := k.settings.access.Load()
	if _, state := k.local(wire.FirstRange); state != nil && state.Access().Epoch > fetched.GetEpoch() {
		return state.Access()
	}
	return fetched
}

// Lease returns a lease, or nil, and the lease clock. It is linearizable.
func (k *Keyspace) Lease(ctx context.Context, id int64) (_ *wire.Lease, now int64, _ error) {
	answer, err := k.records(ctx, &wire.RecordsRequest{Kind: wire.RecordsRequest_LEASE, Linearizable: true, LeaseId: id})
	return answer.GetLease(), answer.GetLeaseClock(), err
}

// Leases returns the IDs of all leases, the one that ends soonest first. It is linearizable.
func (k *Keyspace) Leases(ctx context.Context) ([]int64, error) {
	answer, err := k.records(ctx, &wire.RecordsRequest{Kind: wire.RecordsRequest_LEASE_IDS, Linearizable: true})
	return answer.GetLeaseIds(), err
}

// LeaseKeys returns the keys that a lease holds, in order.
func (k *Keyspace) LeaseKeys(ctx context.Context, id int64) ([][]byte, error) {
	v, err := k.now(ctx)
	if err != nil {
		return nil, err
	}
	if state := v.one[0]; state != nil {
		return state.LeaseKeys(id), nil
	}
	lease, _, err := k.Lease(ctx, id)
	if lease == nil {
		return nil, err
	}
	return v.LeaseKeys(ctx, lease)
}

// LeaseKeys reads range 1, and the spans beyond it that the lease is registered for.
func (v *view) LeaseKeys(ctx context.Context, lease *wire.Lease) ([][]byte, error) {
	query := &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_LeaseKeys{LeaseKeys: lease.Id}}
	first, err := v.readRange(ctx, statemachine.Span{}, query)
	if err != nil || len(first.Desc.End) == 0 {
		return first.GetLeaseKeys(), err
	}
	keys := slices.Clip(first.LeaseKeys)
	for _, s := range lease.Spans {
		span := statemachine.Span{Start: s.Start, End: s.End}.Within(&wire.Descriptor{Start: first.Desc.End})
		if span.Empty() {
			continue
		}
		answers, err := v.walk(ctx, span, query)
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			keys = append(keys, answer.LeaseKeys...)
		}
	}
	return keys, nil
}

// WaitOpen returns once the cluster serves clients (J2).
func (k *Keyspace) WaitOpen(ctx context.Context) error { return k.waitFor(ctx, k.opened) }

// followSettings opens the node to clients, and stands in for a replica of range 1 where there is none.
func (k *Keyspace) followSettings() {
	for open := false; k.ctx.Err() == nil; {
		var applied, news <-chan struct{}
		if !open {
			news = k.routes.news.Next()
			if replica := k.store.Replica(wire.FirstRange); replica != nil {
				applied = replica.Changed()
			}
		}
		replica, state := k.local(wire.FirstRange)
		if (state == nil || replica.Leadership().Leader == 0) && (open || state == nil || !state.IsOpen()) {
			k.pollSettings()
		}
		if !open && (state != nil && state.IsOpen() || k.settings.cluster.Load().GetOpen()) {
			open = true
			close(k.opened)
		}
		interval := settingsInterval
		if !open {
			interval = maxPause
		}
		select {
		case <-applied:
		case <-news:
		case <-time.After(interval):
		case <-k.ctx.Done():
		}
	}
}

// pollSettings also finds out that range 1's leader is gone. It does not wake the range.
func (k *Keyspace) pollSettings() {
	ctx, cancel := context.WithTimeout(k.ctx, settingsTimeout)
	defer cancel()
	o := k.routes.first.outlet.Load()
	answer, err := ask(ctx, o, Peer.Records, &wire.RecordsRequest{KnownAccessEpoch: k.settings.access.Load().GetEpoch()})
	if err == nil {
		k.settings.update(answer)
	} else {
		k.routes.forget(k.routes.first, o)
	}
	if err != nil || answer.Term != o.term {
		k.routes.discover(nil)
	}
}
