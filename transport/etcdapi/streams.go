package etcdapi

import (
	"cmp"
	"context"
	"math"
	"slices"
)

// Streams may hold only a part of the memory for replies (K4). Nothing tells a
// client that reads from one that does not until it has been sent a message,
// which gRPC cannot take back. So any stream may draw on the first half of that
// part, and the second half is kept for streams whose client is known to read.
// A crowd that reads nothing then holds up only itself.

// promptBytes is what a stream may have unsent although other streams have used up their share.
const promptBytes = 32 << 10

// streamLimit returns what all streams may hold before c must wait to reserve
// so many bytes. It needs the connection's lock.
func (c *call) streamLimit(bytes int64) int64 {
	m := c.conn.memory
	switch {
	case !c.streaming || c.unsent+bytes <= promptBytes:
		return math.MaxInt64
	case c.unsent == 0 && m.now() < c.trustedUntil:
		return m.replies.Size / 3
	}
	return m.replies.Size / 6
}

// trust lets c draw on the second half for a while. It needs the connection's lock.
func (c *call) trust() { c.trustedUntil = c.conn.memory.now() + int64(stallTime) }

// streamExcess returns what other streams must give back before c can reserve so
// many bytes. It is zero if c has first to wait for its own client.
func (c *call) streamExcess(bytes int64) int64 {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.unsent > 0 {
		return 0
	}
	return c.conn.memory.streamed.Load() + 1 - c.streamLimit(bytes)
}

// tryStreams gives a few of the waiting streams the chance to show that their client
// reads: the first in line, so that none waits for ever, and the last in line
// and the last to be opened, which may have nothing to do with the crowd.
func (m *clientMemory) tryStreams() {
	m.mu.Lock()
	defer m.mu.Unlock()
	var held []*call
	for place := m.waiting.Front(); place != nil; place = place.Next() {
		if w := place.Value.(*waiter); w.call.streamExcess(w.bytes) > 0 && w.call.withinShare(w.bytes) {
			held = append(held, w.call)
		}
	}
	if len(held) == 0 {
		return
	}
	youngest := slices.MaxFunc(held, func(a, b *call) int { return cmp.Compare(a.opened, b.opened) })
	for _, c := range []*call{held[0], held[len(held)-1], youngest} {
		c.conn.mu.Lock()
		c.trust()
		c.conn.mu.Unlock()
	}
}

// messageBytes is what to reserve for a message. One that could never fit has
// been built all the same, and goes once there is room for a large one.
func (c *call) messageBytes(bytes int64) int64 { return min(bytes, c.conn.memory.replies.Size/4) }

// awaitMessage waits for room for one of a stream's messages, unless that was
// reserved ahead. Such a reservation is an estimate, which queue corrects.
func (c *call) awaitMessage(ctx context.Context, bytes int64) error {
	c.conn.mu.Lock()
	ready := c.reserved > 0 || bytes <= smallBytes && c.unsent == 0
	c.conn.mu.Unlock()
	if ready {
		return nil
	}
	return c.await(ctx, c.messageBytes(bytes))
}
