package backup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// importTimeout is how long after its first failure a request is sent again, while the cluster is unavailable or overloaded.
	importTimeout = time.Minute
	// The pause between attempts grows, since each sends a whole batch.
	firstImportPause, maxImportPause = 200 * time.Millisecond, 2 * time.Second
)

// Stall describes a request that has failed and is being sent again.
type Stall struct {
	Cause error
	// Deadline is when the import gives up.
	Deadline time.Time
}

// Stalled returns what the import is waiting for, or nil. It may be called at any time.
func (im *Importer) Stalled() *Stall { return im.stall.Load() }

// retry repeats a request for as long as its error is transient, up to importTimeout.
func (im *Importer) retry(ctx context.Context, send func(context.Context) error) error {
	err := send(ctx)
	if !transient(err) {
		return err
	}
	deadline := time.Now().Add(importTimeout)
	limited, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	var stall *Stall
	defer func() { im.stall.CompareAndSwap(stall, nil) }()
	for pause := firstImportPause; transient(err); pause = min(2*pause, maxImportPause) {
		stall = &Stall{err, deadline}
		// Of several stalled requests, show the one that gives up first.
		if shown := im.stall.Load(); shown == nil || !shown.Deadline.Before(deadline) {
			im.stall.CompareAndSwap(shown, stall)
		}
		if wait.Sleep(limited, pause) {
			err = send(limited)
		}
		if err != nil && ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil && !time.Now().Before(deadline) || status.Code(err) == codes.DeadlineExceeded {
			return fmt.Errorf("gave up after %v: %w", importTimeout, rpctypes.Error(stall.Cause))
		}
	}
	return err
}

func transient(err error) bool {
	return status.Code(err) == codes.Unavailable || errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests)
}
