package antientropy

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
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
	// scrubBytes is how much a scrub reads from one view. Each version that it looks at in the index counts as indexBytes.
	scrubBytes, indexBytes = 256 << 10, 8
	// The background scrub reads at the repair rate divided by backgroundShare.
	backgroundShare = 8
	// scrubPause precedes every scrub, so that repeated damage cannot make them run back to back.
	scrubPause = time.Second
	// scrubRetry is the wait after a scrub that left damage behind.
	scrubRetry = time.Minute
)

// scrubber finds damage in the pages and records that no client reads (A7). It scans
// the whole store in file order, and then rereads each replica's suspect records.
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
	engine, background := s.store.Storage(), rate.NewLimiter(s.limiter.Limit()/backgroundShare, scrubBytes)
	pace := func(ctx context.Context, bytes int) error {
		if engine.ScrubDue() { // The verdict on health waits for it.
			return s.atFullRate(ctx, bytes)
		}
		return throttle(ctx, background, bytes)
	}
	for wait.Sleep(ctx, jitter(scrubPause)) {
		pause, completed := s.interval, engine.BeginScrub()
		suspects, scanErr := s.scan(ctx, pace)
		if scanErr != nil && ctx.Err() == nil {
			s.log.Warn("the scrub cannot check every page, and rereads every record", "error", scanErr)
			pause = min(pause, scrubRetry)
		}
		for _, r := range s.store.Replicas() {
			err := s.reread(ctx, r.Storage(), suspects, pace, &wire.ReplicaVerdict{})
			if ctx.Err() != nil {
				return
			}
			// A quarantined replica is skipped: its repair starts another scrub.
			if err != nil && !errors.Is(err, raftstore.ErrUnavailable) {
				s.log.Warn("the scrub has left damage unrepaired", "range", r.RangeID(), "error", err)
				pause = min(pause, scrubRetry)
			}
		}
		if scanErr == nil {
			completed(len(s.reads.unreadable.list()) > 0)
		}
		s.repairs.scrubbed()
		select {
		case <-time.After(jitter(pause)):
		case <-s.soon:
		case <-engine.DamageMet():
		case <-ctx.Done():
		}
	}
}

// pacer waits until so many more bytes may be read.
type pacer func(ctx context.Context, bytes int) error

func (s *scrubber) atFullRate(ctx context.Context, bytes int) error {
	return throttle(ctx, s.limiter, bytes)
}

// scan checks the store's pages and records. After an error every record is suspect.
func (s *scrubber) scan(ctx context.Context, pace pacer) (*storage.Suspects, error) {
	return s.store.Storage().Scrub(ctx, func(bytes int) error { return cmp.Or(ctx.Err(), pace(ctx, bytes)) })
}

// scrubCursor is a version that a scrub has reached.
type scrubCursor struct {
	key     string
	version mst.Version
}

// scrubBatch is the suspect versions up to last, and the bytes that finding and reading them takes.
type scrubBatch struct {
	suspect []scrubCursor
	last    scrubCursor
	bytes   int
}

// reread reads a replica's suspect records, and repairs the damaged ones. It sets the counts of tally, and returns the first damage that it
// could not repair. Each batch is read from the newest view, so that a slow scrub pins nothing.
func (s *scrubber) reread(ctx context.Context, r *storage.Replica, suspects *storage.Suspects, pace pacer, tally *wire.ReplicaVerdict) (unrepaired error) {
	for at, lastRev := (scrubCursor{}), suspects.Last(); ; {
		view := soundView(r)
		if view == nil || r.Phase() == storage.Deleted {
			return raftstore.ErrUnavailable
		}
		tally.Records, tally.Bytes = uint64(view.Tree().Totals().Versions), uint64(view.Tree().Totals().Bytes)
		batch, err := suspectsAfter(view.Tree(), at, lastRev, suspects)
		if errors.Is(err, storage.ErrGone) && view != r.View() {
			continue
		} else if err != nil || batch.bytes == 0 {
			return cmp.Or(unrepaired, err)
		}
		for _, at := range batch.suspect {
			repaired, err := s.reads.reread(ctx, view, at.key, at.version)
			if repaired {
				tally.Repaired++
			}
			// A lost value does not fail the scrub, since lostKeys or lostHistory reports it.
			tolerated := errors.Is(err, storage.ErrLost) && (isKV(at.key) || statemachine.Dispensable(at.key))
			if !tolerated && !errors.Is(err, storage.ErrGone) {
				unrepaired = cmp.Or(unrepaired, err)
			}
		}
		at = batch.last
		if err := pace(ctx, batch.bytes); err != nil {
			return err
		}
	}
}

// suspectsAfter returns the next batch of a scrub. No revision above lastRev is suspect.
func suspectsAfter(tree mst.Tree, at scrubCursor, lastRev int64, suspects *storage.Suspects) (b scrubBatch, _ error) {
	err := tree.Select(at.key, "", func(t *mst.Totals) bool { return t.MinRev <= lastRev }, func(item mst.Item) (err error) {
		from := 0
		if item.Key() == at.key {
			if from, err = indexAfter(&item, at.version); err != nil {
				return err
			}
		}
		err = item.Versions(from, item.Len(), func(v mst.Version) error {
			if v.Rev > lastRev || b.bytes >= scrubBytes {
				return mst.Stop
			}
			if b.last, b.bytes = (scrubCursor{item.Key(), v}), b.bytes+indexBytes; suspects.Has(v.Rev) {
				b.suspect, b.bytes = append(b.suspect, b.last), b.bytes+int(v.Size)
			}
			return nil
		})
		if err == nil && b.bytes >= scrubBytes {
			return mst.Stop
		}
		return err
	})
	return b, err
}

// indexAfter returns the index of the item's first version that follows v.
func indexAfter(item *mst.Item, v mst.Version) (int, error) {
	i, found, err := item.Search(v.Rev, v.Op)
	if found {
		i++
	}
	return i, err
}
