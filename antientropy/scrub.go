package antientropy

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// scrubBytes is how much a scrub reads from one view.
	scrubBytes = 256 << 10
	// The background scrub reads at the repair rate divided by backgroundShare.
	backgroundShare = 8
	// scrubPause separates scrubs that damage has brought forward, and precedes the first.
	scrubPause = time.Second
	// scrubRetry is the wait after a scrub that left damage behind.
	scrubRetry = time.Minute
)

// scrubber rereads records, to find damage in those that no client reads (A7).
type scrubber struct {
	store    *raftstore.Store
	reads    *ReadRepairer
	repairs  *repairLog
	interval time.Duration
	// limiter has the full repair rate.
	limiter *rate.Limiter
	// soon brings the next scrub forward.
	soon wait.Bell
	log  *slog.Logger
}

// run scrubs every replica after the start, and then at the set interval.
func (s *scrubber) run(ctx context.Context) {
	limiter := rate.NewLimiter(s.limiter.Limit()/backgroundShare, scrubBytes)
	// The first scrub covers only what was on disk while the node was down.
	var through int64
	for _, r := range s.store.Replicas() {
		if view := r.Storage().View(); view != nil {
			through = max(through, view.Tree().Totals().MaxRev)
		}
	}
	for ; wait.Sleep(ctx, jitter(scrubPause)); through = math.MaxInt64 {
		pause := s.interval
		for _, r := range s.store.Replicas() {
			err := s.scrub(ctx, r.Storage(), through, limiter, &wire.ReplicaVerdict{})
			if ctx.Err() != nil {
				return
			}
			// A quarantined replica is skipped: its repair starts another scrub.
			if err != nil && !errors.Is(err, raftstore.ErrUnavailable) {
				s.log.Warn("the scrub has left damage unrepaired", "range", r.RangeID(), "error", err)
				pause = min(pause, scrubRetry)
			}
		}
		s.repairs.scrubbed()
		select {
		case <-time.After(jitter(pause)):
		case <-s.soon:
		case <-ctx.Done():
		}
	}
}

// scrubCursor is the last version that a scrub has read.
type scrubCursor struct {
	key     string
	version mst.Version
}

// scrub rereads a replica's records through a revision, and repairs the damaged ones. It
// adds its counts to tally, and returns the first damage that it could not repair. Each
// batch is read from the newest view, so that a slow scrub pins nothing.
func (s *scrubber) scrub(ctx context.Context, r *storage.Replica, through int64, limiter *rate.Limiter, tally *wire.ReplicaVerdict) (unrepaired error) {
	for at := (scrubCursor{}); ; {
		view := soundView(r)
		if view == nil || r.Phase() == storage.Deleted {
			return raftstore.ErrUnavailable
		}
		batch, size, err := versionsAfter(view.Tree(), at, through)
		if errors.Is(err, storage.ErrGone) && view != r.View() {
			continue
		} else if err != nil || len(batch) == 0 {
			return cmp.Or(unrepaired, err)
		}
		for _, at = range batch {
			repaired, err := s.reads.reread(ctx, view, at.key, at.version)
			if repaired {
				tally.Repaired++
			}
			// A lost value does not fail the scrub. It is reported as a lost key while it is the key's current one.
			tolerated := errors.Is(err, storage.ErrLost) && (isKV(at.key) || statemachine.Dispensable(at.key))
			if !tolerated && !errors.Is(err, storage.ErrGone) {
				unrepaired = cmp.Or(unrepaired, err)
			}
		}
		tally.Records += uint64(len(batch))
		tally.Bytes += uint64(size)
		if err := throttle(ctx, limiter, size); err != nil {
			return err
		}
	}
}

// versionsAfter returns the next batch of a scrub, and its bytes.
func versionsAfter(tree mst.Tree, at scrubCursor, through int64) (batch []scrubCursor, size int, _ error) {
	err := tree.Ascend(at.key, "", func(item mst.Item) (err error) {
		from := 0
		if item.Key() == at.key {
			if from, err = indexAfter(&item, at.version); err != nil {
				return err
			}
		}
		err = item.Versions(from, item.Len(), func(v mst.Version) error {
			if v.Rev > through || size >= scrubBytes {
				return mst.Stop
			}
			batch, size = append(batch, scrubCursor{item.Key(), v}), size+int(v.Size)
			return nil
		})
		if err == nil && size >= scrubBytes {
			return mst.Stop
		}
		return err
	})
	return batch, size, err
}

// indexAfter returns the index of the item's first version that follows v.
func indexAfter(item *mst.Item, v mst.Version) (int, error) {
	i, found, err := item.Search(v.Rev, v.Op)
	if found {
		i++
	}
	return i, err
}
