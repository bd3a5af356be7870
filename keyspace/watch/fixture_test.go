package watch

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// memory is a Source that keeps its history in a slice.
type memory struct {
	mu       sync.Mutex
	at       position
	history  []*wire.Change
	latest   map[string]*mvccpb.KeyValue
	advanced chan struct{}
	// dead is a span whose reads hang, as those of a range with no quorum do.
	dead *span
	// page is the most revisions that one read covers.
	page   int64
	starts []string
	// slow makes reads take up to a few milliseconds, so that writes overtake them.
	slow bool
	// lost is a revision of the key "a" that cannot be read.
	lost int64
	// held keeps the next read waiting until it is closed.
	held chan struct{}
	// needed is what the hub last asked to be held.
	needed int64
}

func newMemory() *memory {
	return &memory{at: position{1, -1}, latest: map[string]*mvccpb.KeyValue{}, advanced: make(chan struct{}), page: 1000}
}

// write changes keys at one revision. A nil value deletes them.
func (m *memory) write(value []byte, keys ...string) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.at.revision++
	for _, key := range keys {
		previous := m.latest[key]
		kv := &mvccpb.KeyValue{Key: []byte(key), ModRevision: m.at.revision}
		delete(m.latest, key)
		if value != nil {
			kv.Value, kv.Version, m.latest[key] = value, previous.GetVersion()+1, kv
		}
		m.history = append(m.history, &wire.Change{Kv: kv, PrevKv: previous})
	}
	close(m.advanced)
	m.advanced = make(chan struct{})
	return m.at.revision
}

func (m *memory) put(keys ...string) int64 { return m.write([]byte("v"), keys...) }

func (m *memory) change(edit func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
}

func (m *memory) RangeStarts() []string { return m.starts }

func (m *memory) HoldHistory(_ context.Context, after int64) { m.change(func() { m.needed = after }) }

func (m *memory) WaitOpen(context.Context) error { return nil }
func (m *memory) Leader() (wire.StoreID, uint64) { return 1, 1 }

func (m *memory) Revision(context.Context, bool) (int64, int64, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.at.revision, m.at.compacted, nil
}

func (m *memory) WaitRevision(ctx context.Context, revision int64) (int64, error) {
	for {
		m.mu.Lock()
		now, advanced := m.at.revision, m.advanced
		m.mu.Unlock()
		if now > revision {
			return now, nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (m *memory) Changes(ctx context.Context, r *wire.ChangesRequest) (*wire.Changes, error) {
	keys := span{string(r.Start), string(r.End)}
	m.mu.Lock()
	history, compacted, dead, page := m.history, m.at.compacted, m.dead, m.page
	held := m.held
	m.held = nil
	m.mu.Unlock()
	if held != nil {
		<-held
	}
	if dead != nil && dead.overlaps(keys) {
		wait.Sleep(ctx, 7*time.Second)
		return nil, rpctypes.ErrGRPCNoLeader
	}
	if m.slow {
		time.Sleep(time.Duration((r.After+int64(len(r.End)))%4) * time.Millisecond)
	}
	if r.After+1 < compacted {
		return nil, rpctypes.ErrGRPCCompacted
	}
	reply, size := &wire.Changes{Through: min(r.Through, r.After+page)}, int64(0)
	if holds(keys, "a") && m.lost > r.After {
		if reply.Through = min(reply.Through, m.lost-1); reply.Through == r.After {
			return nil, status.Error(codes.DataLoss, "lost")
		}
	}
	first, _ := slices.BinarySearchFunc(history, r.After+1, func(c *wire.Change, revision int64) int { return int(c.Kv.ModRevision - revision) })
	for _, c := range history[first:] {
		if c.Kv.ModRevision > reply.Through {
			break
		}
		if !holds(keys, string(c.Kv.Key)) {
			continue
		}
		if c.Kv.ModRevision == r.After+1 && size > r.MaxRevisionBytes {
			return nil, statemachine.ErrRevisionTooLarge
		}
		if !r.PrevKv {
			c = &wire.Change{Kv: c.Kv}
		}
		reply.Changes = append(reply.Changes, c)
		if size += int64(len(c.Kv.Value)); size >= r.MaxBytes {
			reply.Through = c.Kv.ModRevision
		}
	}
	return reply, nil
}

func holds(s span, key string) bool { return s.start <= key && before(key, s.end) }

const (
	testProgressInterval = time.Minute
	testMaxPerConnection = 500
	testMemory           = 128 << 20
)

// simulate runs a test on a fake clock, in which synctest.Wait lets everything settle.
func simulate(t *testing.T, test func(*testing.T, *memory, *Hub)) {
	simulateWithin(t, testMemory, test)
}

func simulateWithin(t *testing.T, bytes int, test func(*testing.T, *memory, *Hub)) {
	synctest.Test(t, func(t *testing.T) {
		store := newMemory()
		hub := NewHub(store, Options{ProgressInterval: testProgressInterval, MaxPerConnection: testMaxPerConnection, Memory: bytes})
		t.Cleanup(func() {
			synctest.Wait()
			if left := hub.Stats(); left != (Stats{}) || len(hub.memory.connections) > 0 || hub.synced.index.root != nil || len(hub.synced.index.groups) > 0 {
				t.Errorf("closed streams left %+v", left)
			}
			if hub.memory.events.used != 0 || hub.memory.watchers.used != 0 {
				t.Errorf("closed streams left memory: %+v, %+v", hub.memory.events, hub.memory.watchers)
			}
			hub.Close()
		})
		test(t, store, hub)
	})
}

// client keeps what one stream sends.
type client struct {
	*Stream
	t *testing.T
	// reading is empty while the client is stalled.
	reading chan struct{}
	ended   chan error
	mu      sync.Mutex
	replies []Reply
}

func connect(t *testing.T, hub *Hub, requireLeader bool) *client {
	return connectAs(t, hub, "connection", Client{RequireLeader: requireLeader})
}

func connectAs(t *testing.T, hub *Hub, connection string, kind Client) *client {
	return connectThrough(t, hub, connection, kind, unlimited{})
}

func connectThrough(t *testing.T, hub *Hub, connection string, kind Client, room room) *client {
	c := &client{Stream: hub.Open(connection, kind), t: t, reading: make(chan struct{}, 1), ended: make(chan error, 1)}
	c.resume()
	go func() { c.ended <- c.Run(t.Context(), sender{room, c}) }()
	return c
}

// room is the half of a Sender that limits memory.
type room interface {
	ReserveMessage(bytes int64) bool
	AwaitMessage(ctx context.Context, bytes int64) error
}

type unlimited struct{}

func (unlimited) ReserveMessage(int64) bool                 { return true }
func (unlimited) AwaitMessage(context.Context, int64) error { return nil }

type sender struct {
	room
	*client
}

// authorizer gives the same answer for all keys.
type authorizer func() (Permit, error)

func (a authorizer) PermitWatch(context.Context, []byte, []byte) (Permit, error) { return a() }

func (c *client) Send(r *Reply) error {
	kept := *r
	kept.Events = slices.Clone(r.Events)
	r.Release()
	select {
	case <-c.reading:
		defer c.resume()
	case <-c.t.Context().Done():
		return context.Canceled
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.replies = append(c.replies, kept)
	return nil
}

func (c *client) stall()  { <-c.reading }
func (c *client) resume() { c.reading <- struct{}{} }

func (c *client) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *client) watch(r *pb.WatchCreateRequest) {
	c.t.Helper()
	c.must(c.Create(c.t.Context(), r, authorizer(func() (Permit, error) { return func(context.Context) error { return nil }, nil })))
}

// take returns the replies since the last call, once all is quiet.
func (c *client) take() []Reply {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	replies := c.replies
	c.replies = nil
	return replies
}
