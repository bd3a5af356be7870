package keyspace

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// callPatience is how long one range may hold up the others that share its
	// call, and one call the next.
	callPatience = 20 * time.Millisecond
	// deposedGrace is how long a write sent to a former leader may still be
	// answered. After a transfer it is, at once; after a hang it never is.
	deposedGrace = time.Second
)

// courier takes the batches for all the ranges that one node leads, in one trip
// at a time. So they share a call to the clock, Raft's messages and a sync of
// the journal, and many ranges cost little more than one.
type courier struct {
	k *Keyspace
	// trip returns once the outlets' batches are finished.
	trip func([]*outlet)

	mu sync.Mutex
	// waiting holds the outlets whose ordered lanes have announced a batch.
	waiting []*outlet
	busy    bool
}

func (k *Keyspace) courierTo(store wire.StoreID) *courier {
	trip := func(outlets []*outlet) { k.carry(takeAll(outlets)) }
	if store == k.self {
		trip = k.clock.stampAll
	}
	c, _ := k.couriers.LoadOrStore(store, &courier{k: k, trip: trip})
	return c.(*courier)
}

// forward sends the lane's next batch to the leader.
func (o *outlet) forward(l *lane, large bool) {
	if !large && l == &o.ordered {
		o.courier.add(o)
	} else if b := l.take(); b != nil && !o.k.spawn(func() { o.k.carry([]parcel{{b, o}}) }) {
		b.refuse(wire.Failure_NOT_LEADER)
	}
}

func (c *courier) add(o *outlet) {
	c.mu.Lock()
	c.waiting = append(c.waiting, o)
	idle := !c.busy
	c.busy = true
	c.mu.Unlock()
	if idle {
		c.start()
	}
}

func (c *courier) start() {
	// After Close, the lanes refuse their jobs by themselves.
	c.k.spawn(c.run)
}

// run makes trips until nothing waits, or until one is so slow that a successor takes over.
func (c *courier) run() {
	for {
		c.mu.Lock()
		outlets := c.waiting
		c.waiting, c.busy = nil, len(outlets) > 0
		c.mu.Unlock()
		if len(outlets) == 0 {
			return
		}
		successor := time.AfterFunc(callPatience, c.start)
		c.trip(outlets)
		if !successor.Stop() {
			return
		}
	}
}

// carry sends batches to the node that leads their ranges, and finishes them all.
func (k *Keyspace) carry(parcels []parcel) {
	if len(parcels) == 0 {
		return
	}
	peer, err := k.peer(parcels[0].to.leader)
	if err != nil {
		for _, p := range parcels {
			p.refuse(wire.Failure_NOT_LEADER)
		}
		return
	}
	ctx, cancel := context.WithTimeout(k.ctx, requestTimeout)
	defer cancel()
	request := &wire.ProposeRequest{}
	for _, p := range parcels {
		request.Proposals = append(request.Proposals, &wire.ProposeRequest_Proposal{RangeId: uint64(p.to.id), Entry: p.entry})
		defer p.to.whenDeposed(ctx, func() { p.finish(nil, rpctypes.ErrGRPCLeaderChanged) })()
	}
	// However the call ends, what it has not answered has an unknown outcome.
	_ = peer.Propose(ctx, request, func(reply *wire.ProposeResponse) error {
		for _, answer := range reply.Answers {
			if int(answer.Index) >= len(parcels) {
				continue
			}
			var err error
			if answer.Results == nil {
				err = unknownOutcome(answer.TimedOut)
			}
			parcels[answer.Index].finish(answer.Results, err)
		}
		return nil
	})
	for _, p := range parcels {
		p.finish(nil, unknownOutcome(errors.Is(ctx.Err(), context.DeadlineExceeded)))
	}
}

// whenDeposed calls giveUp once the leader has been gone for deposedGrace, unless ctx ends first.
func (o *outlet) whenDeposed(ctx context.Context, giveUp func()) (stop func() bool) {
	return context.AfterFunc(o.ctx, func() {
		if wait.Sleep(ctx, deposedGrace) || o.k.ctx.Err() != nil {
			giveUp()
		}
	})
}

// unknownOutcome is etcd's error for a write that may or may not be applied (R6).
func unknownOutcome(timedOut bool) error {
	if timedOut {
		return rpctypes.ErrGRPCTimeout
	}
	return rpctypes.ErrGRPCLeaderChanged
}

// Propose answers in one message, unless a range takes longer than callPatience.
func (s *service) Propose(ctx context.Context, request *wire.ProposeRequest, send func(*wire.ProposeResponse) error) error {
	propose := func(i int) *wire.ProposeResponse_Answer {
		p := request.Proposals[i]
		results, err := s.k.leading(ctx, wire.RangeID(p.RangeId)).submit(ctx, p.Entry.GetCommands(), p.Entry.GetControl())
		if err != nil {
			return &wire.ProposeResponse_Answer{Index: uint32(i), TimedOut: errors.Is(err, rpctypes.ErrGRPCTimeout)}
		}
		return &wire.ProposeResponse_Answer{Index: uint32(i), Results: results}
	}
	if len(request.Proposals) == 1 {
		return send(&wire.ProposeResponse{Answers: []*wire.ProposeResponse_Answer{propose(0)}})
	}
	answers := make(chan *wire.ProposeResponse_Answer, len(request.Proposals))
	for i := range request.Proposals {
		go func() { answers <- propose(i) }()
	}
	reply, patience := &wire.ProposeResponse{}, time.After(callPatience)
	for left := len(request.Proposals); left > 0; {
		select {
		case answer := <-answers:
			reply.Answers, left = append(reply.Answers, answer), left-1
		case <-patience:
			patience = nil
		}
		if len(reply.Answers) > 0 && (left == 0 || patience == nil && len(answers) == 0) {
			if err := send(reply); err != nil {
				return err
			}
			reply = &wire.ProposeResponse{}
		}
	}
	return nil
}
