package etcdapi

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/wire"
)

// JoinState says how far a node has joined its cluster, and so which clients it takes (K5).
type JoinState int32

const (
	// Joined nodes take every call.
	Joined JoinState = iota
	// CutOff members have not reached a quorum since they started. They take only
	// the calls that need none, and send the others elsewhere at once.
	CutOff
	// Waiting nodes complete no gRPC connection.
	Waiting
)

var (
	errNotJoined = status.Error(codes.Unavailable, "this node has not joined its cluster; `flotilla status` says what it waits for")
	errDamaged   = status.Error(codes.Unavailable, "this node's data is damaged, and it does not serve yet; `flotilla status` says what to do")
	// errNotSent has gRPC's text for a call that never left the client, so clientv3 retries even a write on another endpoint.
	errNotSent = status.Error(codes.Unavailable, "there is no connection available")
)

// joinGate keeps clients from a node that has not joined.
type joinGate struct {
	state atomic.Int32
	// damaged says that the node's replica of range 1 is quarantined.
	damaged atomic.Bool
	// opened fires when the node leaves the state Waiting, and closed when it enters that state.
	opened, closed trigger
	// pausedUntil is when a CutOff node takes new gRPC connections again. See redirect.go.
	pausedUntil atomic.Pointer[time.Time]
}

func (g *joinGate) get() JoinState { return JoinState(g.state.Load()) }

func (g *joinGate) set(state JoinState) {
	switch before := JoinState(g.state.Swap(int32(state))); {
	case before == Waiting && state != Waiting:
		g.opened.fire(nil)
	case before != Waiting && state == Waiting:
		g.closed.fire(errNotJoined)
	}
}

// untilOpen returns a context that ends when a new gRPC connection may complete.
func (g *joinGate) untilOpen() (context.Context, context.CancelFunc) {
	opened := g.opened.next()
	var deadline time.Time
	switch state, pausedUntil := g.get(), g.pausedUntil.Load(); {
	case state == Waiting:
		return context.WithCancel(opened)
	case state == CutOff && pausedUntil != nil:
		deadline = *pausedUntil
	}
	return context.WithDeadline(context.Background(), deadline)
}

// check refuses a call that the node's JoinState does not allow, before the call has any effect. request is nil for a stream.
func (g *joinGate) check(method string, request any) error {
	state := g.get()
	if state == Joined || state == CutOff && needsNoQuorum(method, request) {
		return nil
	}
	if _, read := request.(*pb.RangeRequest); read || request == nil {
		return g.refusal()
	}
	return errNotSent
}

// refusal says why the node does not take every call.
func (g *joinGate) refusal() error {
	if g.get() == CutOff && g.damaged.Load() {
		return errDamaged
	}
	return errNotJoined
}

func needsNoQuorum(method string, request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return r.Serializable
	case *pb.TxnRequest:
		_, serializable := keyspace.Classify(r)
		return serializable
	case *wire.IngestRequest:
		return false
	case *pb.MemberListRequest:
		return !r.Linearizable
	case *pb.AuthenticateRequest, *pb.StatusRequest, *pb.DefragmentRequest:
		return true
	default:
		// The prefixes are those of the admin service, and of gRPC's health and reflection.
		return method == pb.Maintenance_Snapshot_FullMethodName || strings.HasPrefix(method, "/flotilla.") || strings.HasPrefix(method, "/grpc.")
	}
}
