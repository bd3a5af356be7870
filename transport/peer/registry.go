package peer

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// saveInterval is how often the registry is stored, and so how stale a running peer's stored journal position can be.
const saveInterval = 10 * time.Second

// registry holds a link for each other member. It stores their addresses, and the furthest
// position that each was seen at, which is how a rolled-back store is detected (A8).
type registry struct {
	self wire.StoreID
	disk Disk
	// ctx is the parent of every link's context.
	ctx context.Context
	// start is called for each new link, under mu.
	start func(*link)
	// loaded is true once the stored peers have been added.
	loaded atomic.Bool
	// unsaved asks run to store the peers now.
	unsaved wait.Bell

	mu    sync.RWMutex
	links map[wire.StoreID]*link
}

func (r *registry) link(store wire.StoreID) *link {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.links[store]
}

// all returns the links, by store ID.
func (r *registry) all() []*link {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.SortedFunc(maps.Values(r.links), func(a, b *link) int { return cmp.Compare(a.store, b.store) })
}

func (r *registry) up(store wire.StoreID) bool {
	l := r.link(store)
	return store == r.self || l != nil && l.up.Load()
}

func (r *registry) peers() []*wire.Peer { return slicesx.Map(r.all(), (*link).peer) }

// learn adds or updates a store, and returns its link. It returns nil for a store that can have none.
func (r *registry) learn(p *wire.Peer) *link {
	store := wire.StoreID(p.GetStoreId())
	r.mu.Lock()
	defer r.mu.Unlock()
	if store == 0 || store == r.self || r.ctx.Err() != nil || r.refusal(store) != wire.Handshake_NONE {
		return nil
	}
	l := r.links[store]
	if l != nil {
		l.updateFromOthers(p)
		return l
	}
	l = newLink(r.ctx, p)
	r.links[store] = l
	r.start(l)
	r.unsaved.Ring()
	return l
}

// refusal says whether a store was removed or replaced. It returns NONE if neither.
func (r *registry) refusal(store wire.StoreID) wire.Handshake_Refusal {
	switch id := r.disk.Identity(); {
	case slices.Contains(id.ReplacedStores, uint64(store)):
		return wire.Handshake_REPLACED
	case slices.Contains(id.RemovedStores, uint64(store)):
		return wire.Handshake_REMOVED
	default:
		return wire.Handshake_NONE
	}
}

func (r *registry) retire(store wire.StoreID, replaced bool) error {
	if r.refusal(store) != wire.Handshake_NONE {
		return nil
	}
	err := r.disk.UpdateIdentity(func(id *wire.Identity) {
		if replaced {
			id.ReplacedStores = append(id.ReplacedStores, uint64(store))
		} else {
			id.RemovedStores = append(id.RemovedStores, uint64(store))
		}
	})
	if err != nil {
		return fmt.Errorf("retire store %v: %w", store, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if l := r.links[store]; l != nil {
		l.cancel()
		delete(r.links, store)
	}
	return nil
}

// run stores the peers periodically, and a last time when ctx ends. It also stores them as soon as one comes up or
// goes down: a directory is rolled back while its node is down, and only the last position seen can reveal that.
func (r *registry) run(log *slog.Logger) {
	for running := true; running; {
		running = wait.AtMost(r.ctx, saveInterval, r.unsaved)
		peers := r.peers()
		if slices.EqualFunc(peers, r.disk.Identity().Peers, func(a, b *wire.Peer) bool { return proto.Equal(a, b) }) {
			continue
		}
		if err := r.disk.UpdateIdentity(func(id *wire.Identity) { id.Peers = peers }); err != nil {
			log.Warn("cannot store the peer registry", "error", err)
		}
	}
}
