package antientropy

import (
	"cmp"
	"context"
	"errors"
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
	// A scrub that nobody waits for reads at this fraction of the repair rate.
	backgroundShare = 8
	// scrubPause separates scrubs that damage has brought forward, and precedes the first.
	scrubPause = time.Second
	// scrubRetry is the wait after a scrub that left damage behind.
	scrubRetry = time.Minute
)

// keepScrubbing rereads every record after the start, and then at the set interval (A7).
func (s *Service) keepScrubbing(ctx context.Context) {
	pace := rate.NewLimiter(s.pace.Limit()/backgroundShare, scrubBytes)
	// The first scrub is for what lay on disk while the node was down. What has just been written can wait.
	var through int64
	for _, r := range s.store.Replicas() {
		if view := r.Storage().View(); view != nil {
			through = max(through, view.Tree().Totals().MaxRev)
		}
	}
	for ; wait.Sleep(ctx, jitter(scrubPause)); through = math.MaxInt64 {
		pause := s.opts.Config.ScrubInterval
		for _, r := range s.store.Replicas() {
			err := s.scrub(ctx, r.Storage(), through, pace, &wire.ReplicaVerdict{})
			if ctx.Err() != nil {
				return
			}
			// A replica that is not sound yet gets its turn after its repair.
			if err != nil && !errors.Is(err, raftstore.ErrUnavailable) {
				s.log.Warn("the scrub has left damage unmended", "range", r.RangeID(), "error", err)
				pause = min(pause, scrubRetry)
			}
		}
		s.ledger.scrubbed()
		select {
		case <-time.After(jitter(pause)):
		case <-s.scrubSoon:
		case <-ctx.Done():
		}
	}
}

// scrubCursor is the last version that a scrub has read.
type scrubCursor struct {
	key     string
	version mst.Version
}

// scrub rereads a replica's records through a revision, and mends the damaged ones. It adds its
// counts to tally, and returns the first damage that it could not mend. Each
// batch is read from the newest view, so that a slow scrub pins nothing.
func (s *Service) scrub(ctx context.Context, r *storage.Replica, through int64, pace *rate.Limiter, tally *wire.ReplicaVerdict) (unmended error) {
	for at := (scrubCursor{}); ; {
		view := soundView(r)
		if view == nil || r.Phase() == storage.Deleted {
			return raftstore.ErrUnavailable
		}
		batch, size := versionsAfter(view.Tree(), at, through)
		if len(batch) == 0 {
			return unmended
		}
		for _, at = range batch {
			mended, err := s.reread(ctx, view, at.key, at.version)
			if mended {
				tally.Mended++
			}
			// A lost value is reported as a lost key, for as long as it is the key's current one.
			excused := errors.Is(err, storage.ErrLost) && (isKV(at.key) || statemachine.Dispensable(at.key))
			if !excused && !errors.Is(err, storage.ErrGone) {
				unmended = cmp.Or(unmended, err)
			}
		}
		tally.Records += uint64(len(batch))
		tally.Bytes += uint64(size)
		if err := spend(ctx, pace, size); err != nil {
			return err
		}
	}
}

// versionsAfter returns the next batch of a scrub, and its bytes.
func versionsAfter(tree mst.Tree, at scrubCursor, through int64) (batch []scrubCursor, size int) {
	for item := range tree.Ascend(at.key, "") {
		i := 0
		if item.Key() == at.key {
			i = indexAfter(item, at.version)
		}
		for ; i < item.Len() && item.Index(i).Rev <= through; i++ {
			batch = append(batch, scrubCursor{item.Key(), item.Index(i)})
			if size += int(item.Index(i).Size); size >= scrubBytes {
				return batch, size
			}
		}
	}
	return batch, size
}

// indexAfter returns the index of the item's first version that follows v.
func indexAfter(item *mst.Item, v mst.Version) int {
	i, found := item.Search(v.Rev, v.Op)
	if found {
		i++
	}
	return i
}
