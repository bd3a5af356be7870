package gossip

import (
	"log/slog"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// echo announces the roots that it last heard.
type echo struct {
	Listener
	roots []*wire.AnnouncedRoot
}

func (e *echo) Roots() []*wire.AnnouncedRoot                      { return e.roots }
func (e *echo) Heard(_ wire.StoreID, roots []*wire.AnnouncedRoot) { e.roots = roots }

func FuzzRootAnnouncement(f *testing.F) {
	gossipOf := func(l Listener) delegate {
		return delegate{&Gossip{self: 1, listener: l, log: slog.New(slog.DiscardHandler)}}
	}
	state := gossipOf(&echo{roots: []*wire.AnnouncedRoot{{RangeId: 1, Index: 7, Root: []byte("root")}}}).LocalState(false)
	f.Add(state)
	f.Add(state[:len(state)-1])
	f.Fuzz(func(t *testing.T, data []byte) {
		var sent wire.RootAnnouncement
		if proto.Unmarshal(data, &sent) != nil {
			sent.Roots = nil // No part of a damaged message counts.
		}
		heard := &echo{}
		gossipOf(heard).MergeRemoteState(data, false)
		if !proto.Equal(&wire.RootAnnouncement{Roots: heard.roots}, &wire.RootAnnouncement{Roots: sent.Roots}) {
			t.Fatalf("heard %v, want %v", heard.roots, sent.Roots)
		}
	})
}
