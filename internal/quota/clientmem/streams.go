package clientmem

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// All streams together may hold a third of the memory for replies (K4). The node
// learns whether a client reads only by sending it a message, which gRPC cannot
// discard afterwards. So any stream may use the first half of that third, and the
// second half is kept for trusted streams: those whose client has lately read a
// large message. Many clients that read nothing then delay only each other.

// exemptBytes is what a stream may have unsent even when streams have used up their share.
const exemptBytes = 32 << 10

// streamLimit returns how much all streams together may hold before c must wait to reserve bytes. The caller holds Connection.mu.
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

// trust lets c use the memory that is kept for clients that read, for StallTime. The caller holds Connection.mu.
func (c *Call) trust() { c.trustedUntil = c.conn.budget.now() + int64(StallTime) }

// shortage says why c cannot reserve bytes. overShare means that its own connection holds too much.
// Otherwise, if streamExcess is positive, other streams must free that much.
func (c *Call) shortage(bytes int64) (overShare bool, streamExcess int64) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if overShare = !c.withinShare(bytes); overShare || c.unsent > 0 {
		return overShare, 0
	}
	return false, c.conn.budget.streamed.Load() + 1 - c.streamLimit(bytes)
}

// trustSomeStreams lets three waiting streams prove that their client reads: the
// first in the queue, so that none waits for ever, and the last in the queue and
// the newest stream, which are the likeliest to be unrelated to the stalled ones.
func (b *Budget) trustSomeStreams() {
	b.mu.Lock()
	defer b.mu.Unlock()
	var held []*Call
	for place := b.waiting.Front(); place != nil; place = place.Next() {
		w := place.Value.(*waiter)
		if _, excess := w.call.shortage(w.bytes); excess > 0 {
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

// These bound the wait for the snapshot of a closed connection to end.
const snapshotRetries, snapshotRetryDelay = 100, 20 * time.Millisecond

// MarkSnapshot records that the call has begun to send a snapshot file.
func (c *Call) MarkSnapshot() { c.snapshot.Store(true) }

// RetrySnapshot calls save. If that fails with ResourceExhausted before it sends anything,
// the node is at its limit of snapshots, so it closes a stalled one's connection and tries again.
func (c *Call) RetrySnapshot(ctx context.Context, save func() error) error {
	busy := func(err error) bool { return status.Code(err) == codes.ResourceExhausted && !c.snapshot.Load() }
	err := save()
	if !busy(err) {
		return err
	}
	stalled := c.conn.budget.stalledSnapshot(c.conn)
	if stalled == nil {
		return err
	}
	c.conn.budget.log.Warn("closed a client connection that had stopped reading a snapshot, to make another", "remote", stalled.socket.RemoteAddr().String())
	stalled.Close()
	for try := 0; try < snapshotRetries && busy(err) && wait.Sleep(ctx, snapshotRetryDelay); try++ {
		err = save()
	}
	return err
}

// stalledSnapshot returns the connection, other than own, whose snapshot stalled most recently. A snapshot
// that stalled earlier may have been aborted already, and closing its connection would gain nothing.
func (b *Budget) stalledSnapshot(own *Connection) (found *Connection) {
	b.mu.Lock()
	defer b.mu.Unlock()
	since, latest := b.now()-int64(StallTime), int64(-1)
	for conn := range b.connections {
		conn.mu.Lock()
		for _, c := range conn.calls {
			if moved := c.moved.Load(); c.snapshot.Load() && c.unsent > 0 && latest < moved && moved <= since && conn != own {
				found, latest = conn, moved
			}
		}
		conn.mu.Unlock()
	}
	return found
}
