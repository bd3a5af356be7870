package backup

import (
	"bytes"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// catchUpTimeout is how long a replica may take to apply what a backup needs.
	catchUpTimeout = time.Second
	// maxPinTime is when a pinned state is released, even if it is still being read (A1).
	maxPinTime = 24 * time.Hour
)

// What to do when no snapshot can be saved. A store that does not serve takes neither a put nor a compaction.
const (
	remedyIfServing = "put or delete the key, and then compact"
	remedyIfDown    = "start any node that is down, or try another; otherwise stop this node, copy its data directory as the backup, " +
		"start it again and run `flotilla recover`"
)

var (
	errNoReplica     = errors.New("the node has no replica of the range")
	errBehind        = errors.New("the replica is behind")
	errRangeChanged  = errors.New("the range has been split, merged or compacted meanwhile")
	errReaderStopped = errors.New("the reader has stopped")
)

// Pages is one range's part of a backup: an empty page once its state is pinned, then the summary, then the rows. A page is valid until the
// next is asked for. An error is the last thing yielded.
type Pages = iter.Seq2[*wire.ExportPage, error]

// Export reads this node's replica of a range. It pins the replica's state, so later writes and splits do not disturb the iteration.
func (s *Service) Export(ctx context.Context, r *wire.ExportRequest) Pages {
	return func(yield func(*wire.ExportPage, error) bool) {
		if state, err := awaitState(ctx, s.Store.Replica(r.Desc.ID()), r); err != nil {
			yield(nil, err)
		} else {
			s.exportState(ctx, state, r, remedyIfServing)(yield)
		}
	}
}

// exportState reads a state. remedy goes into the error for a value that no replica can read.
func (s *Service) exportState(ctx context.Context, state *statemachine.State, r *wire.ExportRequest, remedy string) Pages {
	return func(yield func(*wire.ExportPage, error) bool) {
		err := s.sendPages(ctx, state, r, func(page *wire.ExportPage) error {
			if !yield(page, nil) {
				return errReaderStopped
			}
			return ctx.Err()
		})
		if errors.Is(err, storage.ErrLost) {
			err = status.Errorf(codes.DataLoss, "flotilla: no snapshot: %v; %s", err, remedy)
		}
		if err != nil && !errors.Is(err, errReaderStopped) {
			yield(nil, err)
		}
	}
}

func (s *Service) sendPages(ctx context.Context, state *statemachine.State, r *wire.ExportRequest, send func(*wire.ExportPage) error) error {
	defer state.View().Pin(maxPinTime)()
	history, whole := state.History(r.Compacted, r.Revision)
	if desc := state.Desc(); !whole || !bytes.Equal(desc.Start, r.Desc.Start) || !bytes.Equal(desc.End, r.Desc.End) {
		return errRangeChanged
	}
	if err := send(&wire.ExportPage{}); err != nil {
		return err
	}
	summary, err := summarize(ctx, state, history)
	if err != nil {
		return err
	}
	if err := send(&wire.ExportPage{Summary: summary}); err != nil {
		return err
	}
	var rows []byte
	err = history.Replay(ctx, s.shareOf(state), func(c *wire.Change) (err error) {
		if rows, err = appendRow(rows, c); err != nil || int64(len(rows)) < r.PageBytes {
			return err
		}
		full := &wire.ExportPage{Rows: rows}
		rows = rows[:0]
		return send(full)
	})
	if err != nil || len(rows) == 0 {
		return err
	}
	return send(&wire.ExportPage{Rows: rows})
}

// shareOf returns a range's fraction of this node's versions. A backup reads all ranges at once, and shares its memory out by that (I2).
func (s *Service) shareOf(state *statemachine.State) float64 {
	own := state.View().Tree().Totals().Versions + 1
	all := own
	for _, replica := range s.Store.Replicas() {
		if view := replica.Storage().View(); view != nil && replica.RangeID() != state.Desc().ID() {
			all += view.Tree().Totals().Versions
		}
	}
	return float64(own) / float64(all)
}

func awaitState(ctx context.Context, replica *raftstore.Replica, r *wire.ExportRequest) (*statemachine.State, error) {
	if replica == nil {
		return nil, errNoReplica
	}
	for timeout := time.After(catchUpTimeout); ; {
		changed := replica.Changed()
		state, err := replica.State()
		if err != nil {
			return nil, err
		}
		if state.Revision() >= r.Applied && state.Desc().Generation >= r.Desc.Generation && state.View().State().AppliedIndex >= r.RecordsIndex {
			return state, nil
		}
		select {
		case <-changed:
		case <-timeout:
			return nil, errBehind
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func summarize(ctx context.Context, state *statemachine.State, history statemachine.History) (*wire.ExportSummary, error) {
	s, attached := &wire.ExportSummary{}, map[int64]bool{}
	err := history.Outlines(ctx, func(o statemachine.Outline) {
		s.Rows, s.Bytes = s.Rows+1, s.Bytes+rowBound(o)
		if o.Newest && o.Lease != 0 {
			attached[o.Lease] = true
		}
	})
	s.Attached = slices.Collect(maps.Keys(attached))
	if state.Desc().ID() == wire.FirstRange {
		image := state.Image()
		s.AuthEnabled, s.AuthRevision, s.Users, s.Roles = image.AuthEnabled, image.AuthRevision, image.Users, image.Roles
		for _, l := range image.Leases {
			s.Leases = append(s.Leases, &wire.SnapshotLease{Id: l.ID, Ttl: l.TTL, Remaining: l.Remaining})
		}
	}
	return s, err
}
