package etcdapi

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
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
	// errNotSent has the words after which etcd's client repeats even a write on another node.
	errNotSent = status.Error(codes.Unavailable, "there is no connection available")
)

// gatePause is longer than etcd's client waits before it opens a stream again, and shorter than etcdctl's dial timeout.
const gatePause = time.Second

// joinGate keeps clients from a node that has not joined.
type joinGate struct {
	state atomic.Int32

	mu sync.Mutex
	// open ends when the node stops waiting, and shut when it next begins to.
	open, shut       context.Context
	endOpen, endShut context.CancelCauseFunc
	// paused ends gatePause after the last pause, and is nil before the first.
	paused context.Context
}

func newJoinGate() *joinGate {
	g := &joinGate{}
	g.state.Store(int32(Waiting))
	g.open, g.endOpen = context.WithCancelCause(context.Background())
	g.set(Joined)
	return g
}

func (g *joinGate) get() JoinState { return JoinState(g.state.Load()) }

func (g *joinGate) set(state JoinState) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch before := JoinState(g.state.Swap(int32(state))); {
	case before == Waiting && state != Waiting:
		g.endOpen(nil)
		g.shut, g.endShut = context.WithCancelCause(context.Background())
	case before != Waiting && state == Waiting:
		g.endShut(errNotJoined)
		g.open, g.endOpen = context.WithCancelCause(context.Background())
	}
}

// pause holds back new connections for a moment.
func (g *joinGate) pause() {
	ctx, end := context.WithCancel(context.Background())
	time.AfterFunc(gatePause, end)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.paused = ctx
}

// untilOpen returns a context that has ended unless the node is waiting, or is cut off and paused.
func (g *joinGate) untilOpen() context.Context {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.get() == CutOff && g.paused != nil {
		return g.paused
	}
	return g.open
}

// untilShut returns a context that ends when the node goes back to waiting.
func (g *joinGate) untilShut() context.Context {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.shut
}

// check refuses a call before it has had any effect. A stream's request is nil.
func (g *joinGate) check(method string, request any) error {
	state := g.get()
	if state == Joined || state == CutOff && needsNoQuorum(method, request) {
		return nil
	}
	if _, read := request.(*pb.RangeRequest); read || request == nil {
		return errNotJoined
	}
	return errNotSent
}

func needsNoQuorum(method string, request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return r.Serializable
	case *pb.TxnRequest:
		return !slices.ContainsFunc(slices.Concat(r.Success, r.Failure), func(op *pb.RequestOp) bool {
			return !op.GetRequestRange().GetSerializable()
		})
	case *pb.MemberListRequest:
		return !r.Linearizable
	case *pb.AuthenticateRequest, *pb.StatusRequest, *pb.DefragmentRequest:
		return true
	default:
		// What is not etcd's is the admin service, and gRPC's health and reflection.
		return method == pb.Maintenance_Snapshot_FullMethodName || strings.HasPrefix(method, "/flotilla.") || strings.HasPrefix(method, "/grpc.")
	}
}

// JoinState returns what SetJoinState was last given.
func (s *Server) JoinState() JoinState { return s.gate.get() }
