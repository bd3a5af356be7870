package resilience

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

var seed = flag.Uint64("seed", 1, "seed of the faults")

func newRandom(t *testing.T) *rand.Rand {
	t.Logf("seed %d", *seed)
	return rand.New(rand.NewPCG(*seed, 0))
}

// load is a set of clients that run beside the faults.
type load struct {
	t         *testing.T
	ctx       context.Context
	cancel    context.CancelFunc
	clients   sync.WaitGroup
	successes atomic.Int64
}

// errWrong marks an answer that no fault excuses. Other errors are expected while nodes are down.
var errWrong = errors.New("wrong answer")

func newLoad(t *testing.T) *load {
	l := &load{t: t}
	l.ctx, l.cancel = context.WithCancel(t.Context())
	t.Cleanup(l.stop)
	return l
}

// repeat runs one client until the load stops, or until it gets a wrong answer.
func (l *load) repeat(request func(context.Context) error) {
	l.clients.Go(func() {
		for l.ctx.Err() == nil {
			ctx, cancel := context.WithTimeout(l.ctx, 3*time.Second)
			err := request(ctx)
			cancel()
			switch {
			case err == nil:
				l.successes.Add(1)
			case errors.Is(err, errWrong):
				l.t.Error(err)
				return
			}
			time.Sleep(time.Millisecond) // leaves the machine to the other tests
		}
	})
}

// advance waits until that many more requests have succeeded.
func (l *load) advance(requests int64) {
	l.t.Helper()
	goal := l.successes.Load() + requests
	cluster.Eventually(l.t, "the load to advance", func(context.Context) error {
		if l.t.Failed() {
			l.t.FailNow()
		}
		if missing := goal - l.successes.Load(); missing > 0 {
			return fmt.Errorf("%d of %d requests are missing", missing, requests)
		}
		return nil
	})
}

func (l *load) stop() {
	l.cancel()
	l.clients.Wait()
}

func waitUntilVerified(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	if c.System() != cluster.Flotilla {
		return
	}
	cluster.Eventually(t, "verify to pass", func(context.Context) error {
		if out, err := c.Run("verify"); err != nil {
			return fmt.Errorf("%w\n%s", err, out)
		}
		return nil
	})
}

func needFlotilla(t *testing.T) {
	if cluster.SystemUnderTest() != cluster.Flotilla {
		t.Skip("only Flotilla has ranges and repairs itself")
	}
}
