package peer

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// otherProtocol is in the words with which every version refuses another.
const otherProtocol = "speaks protocol"

// refusalOf returns nil unless the failure to link to a store shows that something answers at its address.
func refusalOf(store wire.StoreID, err error) *wire.Refusal {
	failure := status.Convert(err)
	if !mayServe(err) && failure.Code() != codes.FailedPrecondition && failure.Code() != codes.PermissionDenied {
		return nil
	}
	return &wire.Refusal{StoreId: uint64(store), Reason: failure.Message(), MayServe: mayServe(err)}
}

// mayServe reports whether a call failed only because the two nodes cannot talk: their versions or certificates do not fit.
func mayServe(err error) bool {
	return err != nil && (strings.Contains(err.Error(), otherProtocol) || strings.Contains(err.Error(), "tls: ") || strings.Contains(err.Error(), "certificate"))
}

// Refusals says of each member that runs but cannot be linked, why not.
func (n *Network) Refusals() (refusals []*wire.Refusal) {
	for _, l := range n.allLinks() {
		if refusal := l.refusal.Load(); refusal != nil && !l.up.Load() {
			refusals = append(refusals, refusal)
		}
	}
	return refusals
}
