package watch

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var goClient = Client{RequireLeader: true, ClientV3: true}

func (c *client) wantReconnect() {
	c.t.Helper()
	if err := <-c.ended; status.Code(err) != codes.Unavailable || errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader) {
		c.t.Fatalf("the stream ended with %v", err)
	}
}

// Progress is sent only to those that would resume below the compaction point, or before their start.
func TestReconnectingWatchersResumeWhereTheyWere(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		var expired atomic.Bool
		c := connectAs(t, hub, "connection", goClient)
		c.watch(keys("quiet", "", 0))
		store.put("other")
		store.put("other")
		store.put("a")
		c.must(c.Create(t.Context(), keys("a", "", 0), authorizer(func() (Permit, error) {
			return func(context.Context) error {
				if expired.Load() {
					return rpctypes.ErrGRPCInvalidAuthToken
				}
				return nil
			}, nil
		})))
		c.watch(keys("b", "", 0))
		c.take()
		store.change(func() { store.at.compacted = 3 })
		expired.Store(true)
		store.put("a")
		c.wantReconnect()
		told := map[int64]int64{}
		for _, r := range c.take() {
			if told[r.ID] = r.Revision; len(r.Events) > 0 || r.Canceled {
				t.Errorf("got %+v", r)
			}
		}
		if len(told) != 2 || told[0] != 5 || told[1] != 4 {
			t.Errorf("the watchers were told %v", told)
		}
	})
}

func TestUnreadableHistoryIsRefusedOnReconnecting(t *testing.T) {
	for reason, spoil := range map[string]func(*memory){
		"lost":                  func(m *memory) { m.lost = 3 },
		"etcdserver: no leader": func(m *memory) { m.dead = &span{"a", "b"} },
	} {
		simulate(t, func(t *testing.T, store *memory, hub *Hub) {
			c := connectAs(t, hub, "connection", goClient)
			c.watch(keys("a", "", 0))
			c.watch(keys("z", "", 9))
			store.put("a")
			c.take()
			store.change(func() { spoil(store) })
			store.put("a")
			c.wantReconnect()
			c.want()

			c = connectAs(t, hub, "connection", goClient)
			c.watch(keys("a", "", 3))
			c.watch(keys("z", "", 9))
			c.want("-1@3 created canceled "+reason, "0@3 created")
			store.change(func() { store.lost, store.dead = 0, nil })
			c.watch(keys("a", "", 3))
			time.Sleep(time.Second)
			c.want("1@3 created", "1@3 a")
		})
	}
}

func TestFailoverDuringAPermissionCheckCancelsNothing(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		c, elected := connect(t, hub, false), time.Now().Add(time.Second)
		c.must(c.Create(t.Context(), keys("a", "", 0), authorizer(func() (Permit, error) {
			return func(context.Context) error {
				if time.Now().Before(elected) {
					return rpctypes.ErrGRPCNoLeader
				}
				return nil
			}, nil
		})))
		store.put("a")
		time.Sleep(2 * time.Second)
		c.want("0@1 created", "0@2 a")
	})
}
