package clientmem

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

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

// stalledSnapshot returns the connection, other than own, whose snapshot stalled
// last. An older one may have been aborted already.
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
