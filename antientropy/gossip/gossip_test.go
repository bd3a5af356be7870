package gossip

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/wire"
)

var errCut = errors.New("cut off")

// mesh connects stores 1 to n, but for the one that is isolated.
type mesh struct {
	mu       sync.Mutex
	stores   []*store
	isolated wire.StoreID
}

type store struct {
	*Gossip
	mesh  *mesh
	roots map[wire.StoreID]int // how many each store announced
	died  []wire.StoreID
}

const rootsPerStore = 2000 // more than one chunk

func startMesh(t *testing.T, size int) *mesh {
	m := &mesh{}
	for i := range size {
		s := &store{mesh: m, roots: map[wire.StoreID]int{}}
		s.Gossip = New(wire.StoreID(i+1), s, s, slog.New(slog.DiscardHandler))
		m.stores = append(m.stores, s)
	}
	var running sync.WaitGroup
	for _, s := range m.stores {
		running.Go(func() {
			if err := s.Run(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	t.Cleanup(func() {
		running.Wait()
		time.Sleep(time.Minute) // memberlist lets its last probes time out.
	})
	return m
}

func (m *mesh) isolate(id wire.StoreID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isolated = id
}

func (s *store) Reachable() (reachable []wire.StoreID) {
	s.mesh.mu.Lock()
	defer s.mesh.mu.Unlock()
	for _, other := range s.mesh.stores {
		if other != s && other.self != s.mesh.isolated && s.self != s.mesh.isolated {
			reachable = append(reachable, other.self)
		}
	}
	return reachable
}

func (s *store) SendPacket(_ context.Context, to wire.StoreID, data []byte) error {
	if !slices.Contains(s.Reachable(), to) {
		return errCut
	}
	s.mesh.stores[to-1].ReceivePacket(s.self, data)
	return nil
}

func (s *store) OpenStream(ctx context.Context, to wire.StoreID) (Stream, error) {
	if !slices.Contains(s.Reachable(), to) {
		return nil, errCut
	}
	ctx, cancel := context.WithCancel(ctx)
	there, back := make(chan *wire.GossipBytes), make(chan *wire.GossipBytes)
	go func() {
		defer cancel()
		_ = s.mesh.stores[to-1].ServeStream(ctx, pipe{ctx, there, back})
	}()
	return pipe{ctx, back, there}, nil
}

type pipe struct {
	ctx     context.Context
	in, out chan *wire.GossipBytes
}

func (p pipe) Send(chunk *wire.GossipBytes) error {
	select {
	case p.out <- chunk:
		return nil
	case <-p.ctx.Done():
		return io.EOF
	}
}

func (p pipe) Recv() (*wire.GossipBytes, error) {
	select {
	case chunk := <-p.in:
		return chunk, nil
	case <-p.ctx.Done():
		return nil, io.EOF
	}
}

func (s *store) Roots() []*wire.AnnouncedRoot {
	return slices.Repeat([]*wire.AnnouncedRoot{{RangeId: 1, Index: 20, Root: make([]byte, 16)}}, rootsPerStore)
}

func (s *store) Heard(from wire.StoreID, roots []*wire.AnnouncedRoot) {
	s.mesh.mu.Lock()
	defer s.mesh.mu.Unlock()
	s.roots[from] = len(roots)
}

func (s *store) Died(id wire.StoreID) {
	s.mesh.mu.Lock()
	defer s.mesh.mu.Unlock()
	s.died = append(s.died, id)
}

func wantAlive(t *testing.T, s *store, want ...wire.StoreID) {
	t.Helper()
	if got := s.Alive(); !slices.Equal(got, want) {
		t.Errorf("store %v takes %v to be alive, want %v", s.self, got, want)
	}
}

// TestGossipCarriesRoots guards A3.
func TestGossipCarriesRoots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := startMesh(t, 3)
		time.Sleep(time.Minute)
		m.mu.Lock()
		defer m.mu.Unlock()
		for _, s := range m.stores {
			for _, other := range m.stores {
				if got := s.roots[other.self]; other != s && got != rootsPerStore {
					t.Errorf("store %v heard %d roots from %v, want %d", s.self, got, other.self, rootsPerStore)
				}
			}
			if len(s.died) > 0 {
				t.Errorf("store %v saw %v die", s.self, s.died)
			}
		}
	})
}

func TestGossipHealsAfterLongPartition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := startMesh(t, 3)
		time.Sleep(5 * time.Second)
		wantAlive(t, m.stores[0], 1, 2, 3)

		m.isolate(3)
		time.Sleep(2 * time.Minute)
		wantAlive(t, m.stores[0], 1, 2)
		wantAlive(t, m.stores[2], 3)

		m.isolate(0)
		time.Sleep(10 * time.Second)
		for _, s := range m.stores {
			wantAlive(t, s, 1, 2, 3)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		if died := m.stores[0].died; !slices.Equal(died, []wire.StoreID{3}) {
			t.Errorf("store 1 saw %v die, want [3]", died)
		}
	})
}
