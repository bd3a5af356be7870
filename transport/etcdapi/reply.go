package etcdapi

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
)

var (
	errReplyTooLarge = status.Error(codes.ResourceExhausted, "flotilla: the reply would be larger than 2 GiB; set a limit, or use RangeStream")
	// errNoRoom ends an attempt that has changed nothing, so that it holds no memory while it waits for more.
	errNoRoom = errors.New("no room for the reply")
)

// smallReplyBytes covers what the store first reserves for the reply to an ordinary Txn.
const smallReplyBytes = 96 << 10

// answer runs a unary handler, and returns with room reserved for the reply.
// cost says what a reply takes until it has been sent.
func (c *call) answer(ctx context.Context, request any, handler grpc.UnaryHandler, cost func(proto.Message) int64) (reply any, _ error) {
	if metered(request) {
		ctx = statemachine.WithMeter(ctx, c.charge)
	}
	err := c.retry(ctx, func() error {
		built, err := handler(ctx, request)
		if err != nil {
			return err
		}
		// A reply that cannot be built again must be kept, room or no room. Those that can be large were metered.
		if bytes := cost(built.(proto.Message)); bytes > smallBytes && repeatable(request) {
			if err := c.need(bytes); err != nil {
				return err
			}
		}
		reply = built
		return nil
	})
	return reply, err
}

// metered reports whether the store may charge for the request's reply. A plain put or get needs no meter.
func metered(request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return len(r.RangeEnd) > 0
	case *pb.PutRequest:
		return r.PrevKv
	case *pb.DeleteRangeRequest, *pb.TxnRequest:
		return true
	}
	return false
}

// repeatable reports whether the request is a read whose reply may be large.
func repeatable(request any) bool {
	switch r := request.(type) {
	case *pb.TxnRequest:
		return keyspace.ReadOnly(r)
	case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest, *electionpb.LeaderRequest,
		*pb.AuthUserGetRequest, *pb.AuthUserListRequest, *pb.AuthRoleGetRequest, *pb.AuthRoleListRequest:
		return true
	}
	return false
}

// retry repeats an attempt that found no room, once there is room for somewhat more than it had come to.
func (c *call) retry(ctx context.Context, attempt func() error) error {
	err := attempt()
	if !errors.Is(err, errNoRoom) {
		return err
	}
	limited, cancel := context.WithTimeoutCause(ctx, replyTimeout, errTooManyRequests)
	defer cancel()
	for errors.Is(err, errNoRoom) {
		c.conn.mu.Lock()
		bytes := c.charged + min(c.charged/4, (c.conn.memory.replies.Most()-c.charged)/2)
		c.charged = 0
		c.conn.mu.Unlock()
		if err := c.await(limited, bytes); err != nil {
			return err
		}
		err = attempt()
	}
	return err
}

// charge is the call's meter. A read of several ranges calls it from several goroutines.
func (c *call) charge(bytes int) error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.needLocked(c.charged + int64(bytes))
}

// need says what the reply takes in all.
func (c *call) need(bytes int64) error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.needLocked(bytes)
}

func (c *call) needLocked(bytes int64) error {
	switch most := c.conn.memory.replies.Most(); {
	case bytes > maxReplyBytes:
		return errReplyTooLarge
	case bytes > most:
		return status.Errorf(codes.ResourceExhausted,
			"flotilla: the reply would be larger than %d MiB, the most that this node's memory allows; set a limit, or use RangeStream", most>>20)
	case c.phase == callEnded:
		return context.Canceled
	}
	if c.charged = bytes; !c.reserveLocked(bytes) {
		return errNoRoom
	}
	return nil
}

// await reserves so many bytes in all. It holds none while it waits, or two calls could wait for each other.
func (c *call) await(ctx context.Context, bytes int64) error {
	c.conn.mu.Lock()
	fits := c.reserveLocked(bytes)
	if !fits {
		c.setReplies(0, c.unsent)
	}
	c.conn.mu.Unlock()
	if fits {
		return nil
	}
	return c.conn.memory.await(ctx, c, bytes)
}

// reserve raises the reservation to so many bytes, if there is room.
func (c *call) reserve(bytes int64) bool {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.reserveLocked(bytes)
}

func (c *call) reserveLocked(bytes int64) bool {
	if bytes <= c.reserved {
		return true
	}
	m, more := c.conn.memory, bytes-c.reserved
	if !c.withinShareLocked(bytes) || m.streamed.Load()-c.reserved >= c.streamLimit(bytes) || !m.replies.Take(&c.conn.replies, more) {
		return false
	}
	if c.streaming {
		m.streamed.Add(more)
	}
	c.reserved = bytes
	return true
}

func (c *call) withinShare(bytes int64) bool {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.withinShareLocked(bytes)
}

// withinShareLocked keeps a connection's many replies from taking as much as one
// huge reply may. Streams stop first, so that paused watches leave it room for reads.
// Small replies are exempt, or a large list would hold up its connection's writes.
func (c *call) withinShareLocked(bytes int64) bool {
	if c.streaming && c.unsent == 0 && bytes <= promptBytes || !c.streaming && bytes <= smallReplyBytes {
		return true
	}
	share := c.conn.memory.replies.Size / 4
	if c.streaming {
		share /= 2
	}
	return c.conn.replies.Held()-c.reserved < share
}

// queue turns the reservation into so many bytes that wait for the client. They are given back by sent.
func (c *call) queue(bytes int64) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.dropped {
		bytes = 0
	} else if c.unsent == 0 {
		c.touch()
	}
	c.setReplies(0, c.unsent+bytes)
}

func (c *call) sent(bytes int64) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.dropped {
		return
	}
	if c.streaming && bytes > promptBytes {
		c.trust()
	}
	if c.setReplies(c.reserved, c.unsent-bytes); c.unsent > 0 {
		c.touch()
	}
}
