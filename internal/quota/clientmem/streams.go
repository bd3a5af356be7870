package clientmem

import (
	"cmp"
	"context"
	"math"
	"slices"
)

// All streams together may hold a third of the memory for replies (K4). The node
// learns whether a client reads only by sending it a message, which gRPC cannot
// discard afterwards. So any stream may use the first half of that third, and the
// second half is kept for trusted streams: those whose client has lately read a
// large message. Many clients that read nothing then delay only each other.

// exemptBytes is what a stream may have unsent even when streams have used up their share.
const exemptBytes = 32 << 10

// streamLimit returns what all streams may hold before c must wait to reserve
// so many bytes. It needs Connection.mu.
func (c *Call) streamLimit(bytes int64) int64 {
	b := c.conn.budget
	switch {
	case !c.streaming || c.unsent+bytes <= exemptBytes:
		return math.MaxInt64
	case c.unsent == 0 && b.now() < c.trustedUntil:
		return b.Replies.Size / 3
	}
	return b.Replies.Size / 6
}

// trust lets c use the second half for a while. It needs Connection.mu.
func (c *Call) trust() { c.trustedUntil = c.conn.budget.now() + int64(StallTime) }

// streamExcess returns what other streams must give back before c can reserve so
// many bytes. It is zero if c has first to wait for its own client.
func (c *Call) streamExcess(bytes int64) int64 {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.unsent > 0 {
		return 0
	}
	return c.conn.budget.streamed.Load() + 1 - c.streamLimit(bytes)
}

// trustSomeStreams lets three waiting streams prove that their client reads: the
// first in the queue, so that none waits for ever, and the last in the queue and
// the newest stream, which are the likeliest to be unrelated to the stalled ones.
func (b *Budget) trustSomeStreams() {
	b.mu.Lock()
	defer b.mu.Unlock()
	var held []*Call
	for place := b.waiting.Front(); place != nil; place = place.Next() {
		if w := place.Value.(*waiter); w.call.streamExcess(w.bytes) > 0 && w.call.withinShare(w.bytes) {
			held = append(held, w.call)
		}
	}
	if len(held) == 0 {
		return
	}
	youngest := slices.MaxFunc(held, func(x, y *Call) int { return cmp.Compare(x.opened, y.opened) })
	for _, c := range []*Call{held[0], held[len(held)-1], youngest} {
		c.conn.mu.Lock()
		c.trust()
		c.conn.mu.Unlock()
	}
}

// messageBytes is what to reserve for a message. It is capped, because an
// oversized message is in memory already, and would otherwise never be sent.
func (c *Call) messageBytes(bytes int64) int64 { return min(bytes, c.conn.budget.Replies.Size/4) }

// ReserveMessage reserves room for a stream's next message, if it can without waiting.
func (c *Call) ReserveMessage(bytes int64) bool { return c.reserve(c.messageBytes(bytes)) }

// AwaitMessage is ReserveMessage, but waits for room.
func (c *Call) AwaitMessage(ctx context.Context, bytes int64) error {
	return c.await(ctx, c.messageBytes(bytes))
}

// EnsureMessage is AwaitMessage, unless the message is small or some room has
// been reserved for it. Such a reservation is an estimate, which Queue corrects.
func (c *Call) EnsureMessage(ctx context.Context, bytes int64) error {
	c.conn.mu.Lock()
	ready := c.reserved > 0 || bytes <= SmallBytes && c.unsent == 0
	c.conn.mu.Unlock()
	if ready {
		return nil
	}
	return c.AwaitMessage(ctx, bytes)
}
