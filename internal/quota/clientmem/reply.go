package clientmem

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// MaxReplyBytes is the largest message that protobuf can encode.
	MaxReplyBytes = 2<<30 - 1
	// smallReplyBytes covers what the store first reserves for the reply to an ordinary Txn.
	smallReplyBytes = 96 << 10
	// replyTimeout is how long a call waits for room for its reply.
	replyTimeout = 30 * time.Second
)

var (
	errReplyTooLarge = status.Error(codes.ResourceExhausted, "flotilla: the reply would be larger than 2 GiB; set a limit, or use RangeStream")
	// errNoRoom aborts an attempt that has changed nothing. Retry then waits for memory, and the call holds none meanwhile.
	errNoRoom = errors.New("no room for the reply")
)

// Retry calls attempt. If that fails because Charge or Need found no room, Retry
// waits until it has reserved somewhat more than was asked for, and calls it again.
func (c *Call) Retry(ctx context.Context, attempt func() error) error {
	err := attempt()
	if !errors.Is(err, errNoRoom) {
		return err
	}
	limited, cancel := context.WithTimeoutCause(ctx, replyTimeout, ErrTooManyRequests)
	defer cancel()
	for errors.Is(err, errNoRoom) {
		c.conn.mu.Lock()
		bytes := c.charged + min(c.charged/4, (c.conn.budget.Replies.Most()-c.charged)/2)
		c.charged = 0
		c.conn.mu.Unlock()
		if err := c.await(limited, bytes); err != nil {
			return err
		}
		err = attempt()
	}
	return err
}

// Charge adds bytes to the reservation for a reply that is being built. It is safe for concurrent use.
func (c *Call) Charge(bytes int) error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.needLocked(c.charged + int64(bytes))
}

// Need raises the reservation to bytes, the size of the whole reply.
func (c *Call) Need(bytes int64) error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.needLocked(bytes)
}

func (c *Call) needLocked(bytes int64) error {
	switch most := c.conn.budget.Replies.Most(); {
	case bytes > MaxReplyBytes:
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

// await raises the reservation to bytes. If it must wait, it gives up its reservation first, or two calls could wait for each other.
func (c *Call) await(ctx context.Context, bytes int64) error {
	c.conn.mu.Lock()
	fits := c.reserveLocked(bytes)
	if !fits {
		c.setReplies(0, c.unsent)
	}
	c.conn.mu.Unlock()
	if fits {
		return nil
	}
	return c.conn.budget.await(ctx, c, bytes)
}

// reserve raises the reservation to bytes, if there is room.
func (c *Call) reserve(bytes int64) bool {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	return c.reserveLocked(bytes)
}

func (c *Call) reserveLocked(bytes int64) bool {
	if bytes <= c.reserved {
		return true
	}
	b, more := c.conn.budget, bytes-c.reserved
	if !c.withinShare(bytes) || b.streamed.Load()-c.reserved >= c.streamLimit(bytes) || !b.Replies.Take(&c.conn.replies, more) {
		return false
	}
	if c.streaming {
		b.streamed.Add(more)
	}
	c.reserved = bytes
	return true
}

// withinShare reports whether c's connection may reserve a reply of this size. Its other replies must hold
// under a quarter of the pool, or an eighth if c is a stream, which leaves room for unary reads. Small
// replies are exempt, or a large list would hold up the connection's writes. The caller holds Connection.mu.
func (c *Call) withinShare(bytes int64) bool {
	if c.streaming && c.unsent == 0 && bytes <= exemptBytes || !c.streaming && bytes <= smallReplyBytes {
		return true
	}
	share := c.conn.budget.Replies.Size / 4
	if c.streaming {
		share /= 2
	}
	return c.conn.replies.Held()-c.reserved < share
}

// Queue replaces the reservation with the actual size of a reply that waits for the client.
func (c *Call) Queue(bytes int64) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.dropped {
		bytes = 0
	} else if c.unsent == 0 {
		c.Touch()
	}
	c.setReplies(0, c.unsent+bytes)
}

// Sent frees bytes that were given to Queue.
func (c *Call) Sent(bytes int64) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.dropped {
		return
	}
	if c.streaming && bytes > exemptBytes {
		c.trust()
	}
	if c.setReplies(c.reserved, c.unsent-bytes); c.unsent > 0 {
		c.Touch()
	}
}
