package peer

import (
	"fmt"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

// TestIsOutnumbered guards K6. Each letter is a node's address.
func TestIsOutnumbered(t *testing.T) {
	for name, tc := range map[string]struct {
		peers, foreign string
		founders       uint32
		want           bool
	}{
		"alone":                                 {"", "", 0, false},
		"alone among another cluster's seeds":   {"", "b", 0, true},
		"one stray seed":                        {"bc", "c", 0, false},
		"one stray seed under two names":        {"bc", "cc", 0, false},
		"the only seed has strayed":             {"bcde", "b", 0, false},
		"one of two has strayed":                {"b", "b", 0, false},
		"left over from before a restore":       {"bc", "bc", 0, true},
		"a restore's founder, before any joins": {"", "de", 3, false},
	} {
		var peers []*wire.Peer
		for _, address := range tc.peers {
			peers = append(peers, &wire.Peer{Address: string(address)})
		}
		foreign := map[string]answer{"restored": {HelloResponse: &wire.HelloResponse{}}}
		for i, address := range tc.foreign {
			self := &wire.Peer{StoreId: uint64(address), Address: string(address)}
			foreign[fmt.Sprint("seed", i)] = answer{HelloResponse: &wire.HelloResponse{ClusterId: 9, Self: self}}
		}
		if got := isOutnumbered(&wire.Identity{Founders: tc.founders}, peers, foreign); got != tc.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
	stray := map[string]answer{"b": {HelloResponse: &wire.HelloResponse{ClusterId: 9}}}
	if isOutnumbered(&wire.Identity{RemovedStores: []uint64{2, 3}}, nil, stray) {
		t.Error("one stray seed stops the survivor of a recovery")
	}
}
