package lease_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/keyspace/lease"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// cluster is a real range 1 whose elections the test decides.
type cluster struct {
	*machinetest.Range
	*lease.Service
	t          *testing.T
	gate       *auth.Gate
	started    time.Time
	term       atomic.Uint64
	leaderless atomic.Bool
	// refuse, if set, makes the batches that it picks fail.
	refuse func([]*wire.Command) bool
	// beforeKeys, if set, runs just before a lease's keys are read.
	beforeKeys func()

	mu           sync.Mutex
	largestBatch int
}

// simulate runs test on a simulated clock.
func simulate(t *testing.T, test func(*testing.T, *cluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{Range: machinetest.New(t), t: t, started: time.Now()}
		c.term.Store(2)
		c.gate = auth.NewGate(c)
		c.Service = lease.New(c)
		var running sync.WaitGroup
		running.Go(func() { c.Run(t.Context()) })
		t.Cleanup(running.Wait)
		test(t, c)
	})
}

func (c *cluster) Gate() *auth.Gate               { return c.gate }
func (c *cluster) Leader() (wire.StoreID, uint64) { return 1, c.term.Load() }
func (c *cluster) HasLeader() bool                { return true }

func (c *cluster) Access(context.Context, bool) (*wire.Access, error) { return c.State().Access(), nil }

func (c *cluster) Header(int64) *pb.ResponseHeader {
	return &pb.ResponseHeader{Revision: c.State().Revision()}
}

func (c *cluster) Leading() (*statemachine.State, uint64, bool) {
	return c.State(), c.term.Load(), !c.leaderless.Load()
}

func (c *cluster) Lease(_ context.Context, id int64) (*wire.Lease, int64, error) {
	return c.State().Lease(id), c.State().LeaseTime(), nil
}

func (c *cluster) Leases(context.Context) (ids []int64, _ error) {
	for l := range c.State().Leases() {
		ids = append(ids, l.Id)
	}
	return ids, nil
}

func (c *cluster) LeaseKeys(ctx context.Context, id int64) ([][]byte, error) {
	if c.beforeKeys != nil {
		c.beforeKeys()
	}
	return c.State().LeaseKeys(ctx, id)
}

// SubmitAll gives each leader a clock that is an hour ahead of the last one's.
func (c *cluster) SubmitAll(_ context.Context, commands []*wire.Command) ([]*wire.Result, error) {
	c.mu.Lock()
	c.largestBatch = max(c.largestBatch, len(commands))
	refused := c.refuse != nil && c.refuse(commands)
	c.mu.Unlock()
	if refused || c.leaderless.Load() {
		return nil, rpctypes.ErrGRPCNoLeader
	}
	term := c.term.Load()
	now := time.Since(c.started) + time.Duration(term)*time.Hour
	return c.Apply(term, &wire.Entry{Commands: commands, LeaderTime: now.Milliseconds()}, true).Results, nil
}

func (c *cluster) Submit(ctx context.Context, command *wire.Command) (*wire.Result, error) {
	results, err := c.SubmitAll(ctx, []*wire.Command{command})
	if err != nil {
		return nil, err
	}
	return results[0], statemachine.Err(results[0])
}

func (c *cluster) grant(ttl int64) int64 {
	return must.Get(c.LeaseGrant(c.t.Context(), &pb.LeaseGrantRequest{TTL: ttl})).ID
}

func (c *cluster) elect(gap time.Duration) {
	c.leaderless.Store(true)
	time.Sleep(gap)
	c.term.Add(1)
	c.leaderless.Store(false)
}

func (c *cluster) electEvery(period, gap time.Duration) {
	var running sync.WaitGroup
	running.Go(func() {
		for c.t.Context().Err() == nil {
			time.Sleep(period - gap)
			c.elect(gap)
		}
	})
	c.t.Cleanup(running.Wait)
}

// wantEnd checks that ended becomes true no sooner than earliest from now, and no later than latest.
func (c *cluster) wantEnd(earliest, latest time.Duration, ended func() bool) {
	c.t.Helper()
	start := time.Now()
	for !ended() && time.Since(start) <= latest {
		time.Sleep(10 * time.Millisecond)
	}
	if took := time.Since(start); took < earliest || took > latest {
		c.t.Fatalf("ended or still there after %v, want %v to %v", took, earliest, latest)
	}
}

func (c *cluster) gone(id int64) func() bool {
	return func() bool { return c.State().Lease(id) == nil }
}

func attach(key string, id int64) *wire.Command {
	return &wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte(key), Lease: id}}}
}

func TestLeaseEndsJustAfterItsTTL(t *testing.T) {
	for offset := time.Duration(0); offset < 250*time.Millisecond; offset += 70 * time.Millisecond {
		simulate(t, func(t *testing.T, c *cluster) {
			c.grant(60)
			id := c.grant(3)
			time.Sleep(2*time.Second + offset)
			if ttl := must.Get(c.Renew(t.Context(), []int64{id}))[0].TTL; ttl != 3 {
				t.Fatalf("renewed for %d s", ttl)
			}
			c.wantEnd(3*time.Second, 3500*time.Millisecond, c.gone(id))
		})
	}
}

func TestElectionsDoNotKeepALeaseAlive(t *testing.T) {
	for _, gap := range []time.Duration{0, 130 * time.Millisecond, 500 * time.Millisecond} {
		simulate(t, func(_ *testing.T, c *cluster) {
			id := c.grant(6)
			c.electEvery(2*time.Second, gap)
			c.wantEnd(6*time.Second, 12*time.Second, c.gone(id))
		})
	}
}

func TestLeaderlessTimeDoesNotCount(t *testing.T) {
	simulate(t, func(_ *testing.T, c *cluster) {
		id := c.grant(6)
		time.Sleep(2 * time.Second)
		c.elect(time.Minute)
		c.Reopen()
		c.wantEnd(4*time.Second, 5*time.Second, c.gone(id))
	})
}

func TestStoreWithoutLeasesLogsNothing(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.wantEnd(0, 3*time.Second, c.gone(c.grant(2)))
		before := c.State()
		time.Sleep(time.Minute)
		if c.State() != before {
			t.Fatal("an entry was logged")
		}
	})
}

func (c *cluster) grantMany(n int64) {
	var commands []*wire.Command
	for id := int64(1); id <= n; id++ {
		commands = append(commands,
			&wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: id, TTL: 2}}}, attach(fmt.Sprint(id), id))
	}
	c.Apply(c.term.Load(), &wire.Entry{Commands: commands}, false)
}

func TestManyLeasesExpireInBatches(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		const n = 20_000
		c.grantMany(n)
		c.wantEnd(2*time.Second, 4*time.Second, func() bool { return c.State().LeaseCount() == 0 })
		if got := c.State().Revision(); got != 1+2*n {
			t.Errorf("revision %d: each expiry should take its own", got)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.largestBatch > 1000 {
			t.Errorf("a batch of %d", c.largestBatch)
		}
	})
}

func TestStuckLeasesDoNotHoldUpTheRest(t *testing.T) {
	simulate(t, func(_ *testing.T, c *cluster) {
		c.mu.Lock()
		c.refuse = func(commands []*wire.Command) bool { return commands[0].GetRevokeLease().GetId() == 1 }
		c.mu.Unlock()
		c.grantMany(2500)
		c.wantEnd(2*time.Second, 4*time.Second, c.gone(2500))
	})
}

func TestCalls(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		ctx := t.Context()
		long, id := c.grant(60), c.grant(10)
		c.Do(attach("b", id))
		c.Do(attach("a", id))
		if _, err := c.LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: id}); !errors.Is(err, rpctypes.ErrGRPCLeaseExist) {
			t.Errorf("granting twice: %v", err)
		}
		time.Sleep(3500 * time.Millisecond)
		left := must.Get(c.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true}))
		if left.TTL != 6 || left.GrantedTTL != 10 || fmt.Sprintf("%s", left.Keys) != "[a b]" {
			t.Errorf("time to live: %v", left)
		}
		listed := must.Get(c.LeaseLeases(ctx, &pb.LeaseLeasesRequest{})).Leases
		if !slices.EqualFunc(listed, []int64{id, long}, func(l *pb.LeaseStatus, id int64) bool { return l.ID == id }) {
			t.Errorf("listed %v", listed)
		}

		if got := must.Get(c.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})).Header.Revision; got != 4 {
			t.Errorf("revoked at revision %d", got)
		}
		if _, err := c.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id}); !errors.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
			t.Errorf("revoking twice: %v", err)
		}
		if got := must.Get(c.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id})); got.TTL != -1 {
			t.Errorf("time to live once revoked: %v", got)
		}
		if got := must.Get(c.Renew(ctx, []int64{id, long})); got[0].TTL != 0 || got[1].TTL != 60 {
			t.Errorf("renewals: %v", got)
		}
	})
}

// R1: a revocation between the two reads does not show a live lease that has lost its keys.
func TestTimeToLiveIsNotTorn(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		id := c.grant(60)
		c.Do(attach("a", id))
		c.beforeKeys = func() { must.Get(c.LeaseRevoke(t.Context(), &pb.LeaseRevokeRequest{ID: id})) }
		if got := must.Get(c.LeaseTimeToLive(t.Context(), &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})); got.TTL != -1 && len(got.Keys) == 0 {
			t.Errorf("time to live: %v", got)
		}
	})
}
