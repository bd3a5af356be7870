package quota

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	logBurst    = 10
	logInterval = 10 * time.Second
)

// Throttle returns a log for lines that clients can cause at will. After a
// burst it passes one every logInterval, with a count of those left out.
func Throttle(log *slog.Logger) *slog.Logger {
	return slog.New(throttled{log.Handler(), rate.NewLimiter(rate.Every(logInterval), logBurst), new(atomic.Int64)})
}

type throttled struct {
	slog.Handler
	limiter *rate.Limiter
	omitted *atomic.Int64
}

func (t throttled) Handle(ctx context.Context, record slog.Record) error {
	if !t.limiter.Allow() {
		t.omitted.Add(1)
		return nil
	}
	if omitted := t.omitted.Swap(0); omitted > 0 {
		record.AddAttrs(slog.Int64("lines_omitted", omitted))
	}
	return t.Handler.Handle(ctx, record)
}
