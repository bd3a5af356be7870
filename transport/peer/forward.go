package peer

import (
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/wire"
)

// ServeForwarding lets members call this node's keyspace. It must come before Serve.
func ServeForwarding(n *Network, service wire.KeyspaceServer) {
	wire.RegisterKeyspaceServer(n, service)
}

// Forwarding returns the other nodes' keyspaces.
func Forwarding(n *Network) keyspace.Peers { return n }
