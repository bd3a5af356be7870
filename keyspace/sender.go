package keyspace

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/wire"
)

// slowCallLimit is how long a slow range may delay the other ranges' answers in a call, and how long a slow call may delay the next.
const slowCallLimit = 20 * time.Millisecond

// sender combines the small batches of all the ranges that one node leads, and sends them one call at a time. The batches
// then share a call to the oracle, Raft's messages and a sync of the journal, so that many ranges cost little more than one.
type sender struct {
	// store is the node that leads the ranges, and may be this one.
	store  wire.StoreID
	node   *node
	oracle *oracleClient

	mu sync.Mutex
	// waiting holds the clients that have an ordered batch due.
	waiting []*leaderClient
	running bool
}

func (s *sender) add(l *leaderClient) {
	s.mu.Lock()
	s.waiting = append(s.waiting, l)
	idle := !s.running
	s.running = true
	s.mu.Unlock()
	if idle {
		s.start()
	}
}

// start begins a goroutine that sends. After Close it does nothing, which is safe: closed batchers refuse their own proposals.
func (s *sender) start() { s.node.tasks.Go(s.run) }

// run sends until nothing waits, or until a call is so slow that a new goroutine takes over.
func (s *sender) run() {
	for {
		s.mu.Lock()
		clients := s.waiting
		s.waiting, s.running = nil, len(clients) > 0
		s.mu.Unlock()
		if len(clients) == 0 {
			return
		}
		takeover := time.AfterFunc(slowCallLimit, s.start)
		if s.store == s.node.id {
			s.oracle.stampAndWait(clients)
		} else {
			s.forward(takeOrdered(clients))
		}
		if !takeover.Stop() {
			return
		}
	}
}

// forward sends batches to the other node's peerService.Propose, and finishes them all.
func (s *sender) forward(batches []*batch) {
	if len(batches) == 0 {
		return
	}
	peer, err := s.node.peers.Keyspace(s.store)
	if err != nil {
		refuseAll(batches, wire.Failure_NOT_LEADER)
		return
	}
	ctx, cancel := context.WithTimeout(s.node.ctx, requestTimeout)
	defer cancel()
	request := &wire.ProposeRequest{}
	for _, b := range batches {
		request.Proposals = append(request.Proposals, &wire.ProposeRequest_Proposal{RangeId: uint64(b.to.rangeID), Entry: b.entry})
		defer b.to.whenDeposed(ctx, func() { b.finish(nil, rpctypes.ErrGRPCLeaderChanged) })()
	}
	for stream, err := peer.Propose(ctx, request); err == nil; {
		var reply *wire.ProposeResponse
		reply, err = stream.Recv()
		for _, answer := range reply.GetAnswers() {
			if int(answer.Index) >= len(batches) {
				continue
			}
			if answer.Results == nil {
				batches[answer.Index].finish(nil, unknownOutcome(answer.TimedOut))
			} else {
				batches[answer.Index].finish(answer.Results, nil)
			}
		}
	}
	// However the call ends, the batches that it has not answered have an unknown outcome.
	for _, b := range batches {
		b.finish(nil, unknownOutcome(errors.Is(ctx.Err(), context.DeadlineExceeded)))
	}
}
