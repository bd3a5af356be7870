package etcdapi

import (
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/statemachine"
)

// Limits on requests. docs/compatibility.md lists them for users.
const (
	maxWriteBytes   = 3 << 19 // 1.5 MiB, as in etcd
	maxMessageBytes = 2 << 20 // any gRPC request
	maxJSONBytes    = 3 << 20 // a message of maxMessageBytes in base64
	maxHeaderBytes  = 64 << 10
	maxTxnOps       = 128
	maxTxnDepth     = 32

	// Kubernetes and clientv3 put all of a process's watches on one connection.
	maxWatchesPerConnection = 100_000
	maxStreamsPerConnection = 100_000
)

// Roughly what a connection and an HTTP page take in memory.
const connectionBytes, pageBytes = 128 << 10, 1 << 20

// Limits are what all the clients of a node may take together (K4).
type Limits struct {
	// ReplyBytes is for replies that are being built or sent.
	ReplyBytes int64
	// RequestBytes is for open calls, and their requests.
	RequestBytes int64
	// WatchBytes is for watchers, and the events that wait for them.
	WatchBytes int64
	// Connections are those of the client port, and ProbeConnections those of the metrics port.
	Connections, ProbeConnections int
}

// callsPerConnection is how many calls a gRPC client is told that it may have open. They fill at most 3/5 of RequestBytes,
// below the 3/4 that quota.Pool allows one connection, so that a burst waits in the client and is not refused.
func (l Limits) callsPerConnection() uint32 {
	return uint32(min(l.RequestBytes/5*3/clientmem.CallBytes, maxStreamsPerConnection))
}

// LimitsFor returns the limits of a node that may use the given memory and number of file descriptors.
func LimitsFor(memory int64, files int) Limits {
	// kept is the file descriptors that are reserved for peers and storage.
	kept := min(max(files/4, 64), files/2, 1024)
	probes := min(max(kept/8, 1), 64)
	return Limits{
		// The largest reply to a write must fit on any node, so that whether a write succeeds does not depend on the node's memory.
		ReplyBytes:       min(max(memory/5*2, statemachine.MaxWriteReply/2*3), 4<<30),
		RequestBytes:     max(memory/5, 64<<20),
		WatchBytes:       memory / 8,
		Connections:      int(min(int64(files-kept-probes), max(memory/connectionBytes, 1024))),
		ProbeConnections: probes,
	}
}
