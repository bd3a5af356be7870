package peer

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// maxStarts is how many of its own starts a store can vouch for.
	maxStarts = 64
	// witnessInterval bounds how stale the stored witness of a running peer can be.
	witnessInterval = 10 * time.Second
)

func recordStart(id *wire.Identity, sequence uint64) {
	start := &wire.Position{StartCount: currentStart(id).GetStartCount() + 1, StartId: rand.Uint64(), Sequence: sequence}
	id.Starts = append(id.Starts[max(0, len(id.Starts)+1-maxStarts):], start)
}

func currentStart(id *wire.Identity) *wire.Position {
	if len(id.Starts) == 0 {
		return nil
	}
	return id.Starts[len(id.Starts)-1]
}

// passedThrough reports whether a store with these starts has been where a peer saw it (A8).
func passedThrough(starts []*wire.Position, seen *wire.Position) bool {
	if seen == nil || seen.StartCount < starts[0].StartCount {
		return true
	}
	i := slices.IndexFunc(starts, func(p *wire.Position) bool { return p.StartId == seen.StartId })
	// The next start found the journal where this one had left it.
	return i >= 0 && (i == len(starts)-1 || starts[i+1].Sequence >= seen.Sequence)
}

func (n *Network) self() *wire.Peer {
	return &wire.Peer{StoreId: uint64(n.id), Name: n.opts.Name, Address: n.opts.Address, Seen: currentStart(n.disk.Identity())}
}

func (n *Network) greeting(to wire.StoreID) *wire.Handshake {
	return &wire.Handshake{
		Protocol:  Protocol,
		ClusterId: n.disk.Identity().ClusterId,
		Self:      n.self(),
		Peers:     n.book(),
		ToStore:   uint64(to),
		Refusal:   n.refusal(to),
	}
}

func (n *Network) refusal(store wire.StoreID) wire.Handshake_Refusal {
	switch id := n.disk.Identity(); {
	case slices.Contains(id.ReplacedStores, uint64(store)):
		return wire.Handshake_REPLACED
	case slices.Contains(id.RemovedStores, uint64(store)):
		return wire.Handshake_REMOVED
	default:
		return wire.Handshake_NONE
	}
}

// heedHandshake checks this store against what a member says of it, and learns the member's peers.
func (n *Network) heedHandshake(g *wire.Handshake) error {
	var err error
	mine := slices.IndexFunc(g.Peers, func(p *wire.Peer) bool { return p.GetStoreId() == uint64(n.id) })
	switch {
	case g.Refusal == wire.Handshake_REMOVED:
		err = ErrRemoved
	case g.Refusal == wire.Handshake_REPLACED:
		err = ErrReplaced
	case mine >= 0 && !passedThrough(n.disk.Identity().Starts, g.Peers[mine].Seen):
		err = ErrRolledBack
	}
	if err != nil {
		n.fail(fmt.Errorf("%w, says %q", err, g.Self.GetName()))
		return err
	}
	for _, p := range g.Peers {
		n.learn(p)
	}
	return nil
}

// learn adds a store to the address book. What is known of it already gives
// way only to a later start, and only while the store cannot speak for itself.
func (n *Network) learn(p *wire.Peer) *link {
	store := wire.StoreID(p.GetStoreId())
	n.mu.Lock()
	defer n.mu.Unlock()
	if store == 0 || store == n.id || n.ctx.Err() != nil || n.refusal(store) != wire.Handshake_NONE {
		return nil
	}
	l := n.links[store]
	if l == nil {
		l = &link{
			network: n, store: store, known: p, sequence: p.GetSeen().GetSequence(),
			redial: wait.NewBell(), wakeUp: wait.NewBell(),
		}
		l.ctx, l.cancel = context.WithCancel(n.ctx)
		l.silence.Store(silentPings)
		n.links[store] = l
		n.tasks.Go(l.keep)
		n.unsaved.Ring()
		return l
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.up.Load() && p.GetSeen().GetStartCount() > l.known.GetSeen().GetStartCount() {
		l.known, l.sequence = p, p.Seen.Sequence
	}
	return l
}

// Retire refuses a store from now on. A removed one then stays out; a replaced
// one sets its files aside and joins again.
func (n *Network) Retire(store wire.StoreID, replaced bool) error {
	if store == n.id {
		if replaced {
			n.fail(ErrReplaced)
		} else {
			n.fail(ErrRemoved)
		}
		return nil
	}
	if n.refusal(store) != wire.Handshake_NONE {
		return nil
	}
	err := n.disk.UpdateIdentity(func(id *wire.Identity) {
		if replaced {
			id.ReplacedStores = append(id.ReplacedStores, uint64(store))
		} else {
			id.RemovedStores = append(id.RemovedStores, uint64(store))
		}
	})
	if err != nil {
		return fmt.Errorf("retire store %v: %w", store, err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if l := n.links[store]; l != nil {
		l.cancel()
		delete(n.links, store)
	}
	return nil
}

func (n *Network) allLinks() []*link {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return slices.Collect(maps.Values(n.links))
}

func (n *Network) book() []*wire.Peer {
	var peers []*wire.Peer
	for _, store := range n.Stores() {
		if l := n.link(store); l != nil {
			peers = append(peers, l.entry())
		}
	}
	return peers
}

// keepBook stores the address book now and then, and at once when a peer comes
// or goes: a directory is rolled back while its node is down.
func (n *Network) keepBook() {
	ticker := time.NewTicker(witnessInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-n.unsaved:
		case <-n.ctx.Done():
			n.saveBook()
			return
		}
		n.saveBook()
	}
}

func (n *Network) saveBook() {
	peers := n.book()
	if slices.EqualFunc(peers, n.disk.Identity().Peers, func(a, b *wire.Peer) bool { return proto.Equal(a, b) }) {
		return
	}
	if err := n.disk.UpdateIdentity(func(id *wire.Identity) { id.Peers = peers }); err != nil {
		n.opts.Log.Warn("cannot store the address book", "error", err)
	}
}
