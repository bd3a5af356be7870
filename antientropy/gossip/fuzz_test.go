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
	claims []*wire.RootClaim
}

func (e *echo) Claims() []*wire.RootClaim                      { return e.claims }
func (e *echo) Heard(_ wire.StoreID, claims []*wire.RootClaim) { e.claims = claims }

func FuzzRootClaims(f *testing.F) {
	gossipOf := func(l Listener) delegate {
		return delegate{&Gossip{self: 1, listener: l, log: slog.New(slog.DiscardHandler)}}
	}
	state := gossipOf(&echo{claims: []*wire.RootClaim{{RangeId: 1, Index: 7, Root: []byte("root")}}}).LocalState(false)
	f.Add(state)
	f.Add(state[:len(state)-1])
	f.Fuzz(func(t *testing.T, data []byte) {
		var sent wire.RootClaims
		if proto.Unmarshal(data, &sent) != nil {
			sent.Claims = nil // No part of a damaged message counts.
		}
		heard := &echo{}
		gossipOf(heard).MergeRemoteState(data, false)
		if !proto.Equal(&wire.RootClaims{Claims: heard.claims}, &wire.RootClaims{Claims: sent.Claims}) {
			t.Fatalf("heard %v, want %v", heard.claims, sent.Claims)
		}
	})
}
