package etcdapi

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// A closed connection's snapshot gives up its place within about so many pauses.
const vacateTries, vacatePause = 100, 20 * time.Millisecond

// displacingStalled calls save. If the node is making all the snapshots that it
// may, which save says before it sends anything, a stalled one gives way (K4).
func displacingStalled(ctx context.Context, save func() error) error {
	c := callOf(ctx)
	busy := func(err error) bool { return status.Code(err) == codes.ResourceExhausted && !c.snapshot.Load() }
	err := save()
	if !busy(err) {
		return err
	}
	stalled := c.conn.memory.stalledSnapshot(c.conn)
	if stalled == nil {
		return err
	}
	c.conn.memory.log.Warn("closed a client connection that had stopped reading a snapshot, to make another", "remote", stalled.socket.RemoteAddr().String())
	stalled.close()
	for try := 0; try < vacateTries && busy(err) && wait.Sleep(ctx, vacatePause); try++ {
		err = save()
	}
	return err
}

// stalledSnapshot returns the connection, other than the asker's, whose snapshot stalled
// last. An older one may have lost its place already.
func (m *clientMemory) stalledSnapshot(asker *connection) (found *connection) {
	m.mu.Lock()
	defer m.mu.Unlock()
	since, latest := m.now()-int64(stallTime), int64(-1)
	for conn := range m.connections {
		conn.mu.Lock()
		for _, c := range conn.calls {
			if moved := c.moved.Load(); c.snapshot.Load() && c.unsent > 0 && latest < moved && moved <= since && conn != asker {
				found, latest = conn, moved
			}
		}
		conn.mu.Unlock()
	}
	return found
}
