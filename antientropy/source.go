package antientropy

import (
	"context"
	"errors"
	"math"

	"golang.org/x/time/rate"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A request or a reply ends with the key or record that makes it reach batchBytes.
	batchBytes = 1 << 20
	// refBytes is the estimated size of a listed version or a want, without its key.
	refBytes = 24
)

var errDisputed = errors.New("the replica's root is in dispute")

// pullSource answers the calls of another store's Puller.
type pullSource struct {
	store   *raftstore.Store
	reads   *ReadRepairer
	limiter *rate.Limiter
	pins    pins
}

// Open pins a replica's state for a peer to pull.
func (s *pullSource) Open(ctx context.Context, req *wire.PullOpen) (*wire.PullOffer, error) {
	r := s.store.Replica(wire.RangeID(req.RangeId))
	if r == nil {
		return nil, raftstore.ErrUnavailable
	}
	view, disputed := soundView(r.Storage()), r.Storage().Dispute() != nil
	switch {
	case req.Index != 0:
		view, _ = viewAt(ctx, r, req.Index) // Any failure is reported as ErrUnavailable below.
	case req.AnyState:
		view = r.Storage().View()
	case disputed && !req.AllowDisputed:
		// The copy would be a second vote for this root, and could outvote the correct one.
		return nil, errDisputed
	}
	if view == nil {
		return nil, raftstore.ErrUnavailable
	}
	id, err := s.pins.add(view)
	if err != nil {
		return nil, err
	}
	root := view.Tree().Root()
	return &wire.PullOffer{
		Pin: id, Term: r.Storage().HardState().GetTerm(), State: view.State(),
		TreeRoot: root[:], RecordBytes: view.Tree().Totals().Bytes, Disputed: disputed,
	}, nil
}

// Release ends a pull.
func (s *pullSource) Release(_ context.Context, req *wire.PullRelease) (*wire.ReconcileDone, error) {
	s.pins.drop(req.Pin)
	return &wire.ReconcileDone{}, nil
}

// Nodes returns nodes of a pinned tree.
func (s *pullSource) Nodes(ctx context.Context, req *wire.PullNodes) (*wire.PullNodes, error) {
	view, err := s.pins.use(req.Pin)
	if err != nil {
		return nil, err
	}
	refs, err := mst.DecodeRefs(req.Data)
	if err != nil {
		return nil, err
	}
	nodes, err := view.Tree().Nodes(ctx, refs)
	if err != nil {
		return nil, err
	}
	data := mst.EncodeNodes(nodes)
	return &wire.PullNodes{Data: data}, throttle(ctx, s.limiter, len(data))
}

// Versions returns, or lists, runs of the versions in a pinned tree.
func (s *pullSource) Versions(ctx context.Context, req *wire.PullWants) (*wire.PullHistories, error) {
	view, err := s.pins.use(req.Pin)
	if err != nil {
		return nil, err
	}
	reply, size := &wire.PullHistories{}, 0
	for _, want := range req.Wants {
		key, history := string(want.Key), &wire.PullHistory{}
		err := eachWanted(view.Tree(), key, want, func(v mst.Version) error {
			if reply.More = size >= batchBytes; reply.More {
				return mst.Stop
			}
			if req.List {
				history.Listed, size = append(history.Listed, refOf(v)), size+refBytes
				return nil
			}
			record, err := s.soundRecord(ctx, view, key, v)
			if errors.Is(err, storage.ErrLost) || errors.Is(err, errUndecided) {
				// Send the damaged record or a placeholder: one lost value must not block the whole pull.
				history.Unreadable = append(history.Unreadable, uint32(len(history.Records)))
				record, err = view.DamagedRecord(key, v), nil
			}
			history.Records, size = append(history.Records, record), size+len(record)
			return err
		})
		if err != nil {
			return nil, err
		}
		if reply.Histories = append(reply.Histories, history); size >= batchBytes {
			break
		}
	}
	return reply, throttle(ctx, s.limiter, size)
}

// eachWanted visits the versions of key that want names.
func eachWanted(tree mst.Tree, key string, want *wire.PullWant, visit func(mst.Version) error) error {
	item, err := tree.Get(key)
	start, end := 0, item.Len()
	if err == nil && want.After != nil {
		start, err = indexAfter(&item, versionOf(want.After))
	}
	if err != nil {
		return err
	}
	if want.Limit != 0 && want.Limit < uint64(end-start) {
		end = start + int(want.Limit)
	}
	return item.Versions(start, end, visit)
}

// soundRecord reads a record, and repairs it first if need be, so that a pull does not spread damage.
func (s *pullSource) soundRecord(ctx context.Context, view *storage.View, key string, v mst.Version) (storage.Record, error) {
	record, err := view.Record(key, v)
	if !errors.Is(err, storage.ErrDamaged) {
		return record, err
	}
	if record, err = s.reads.Repair(ctx, view, key, v, storage.ForRead); err != nil {
		return nil, err
	}
	return record, view.Replica().Rewrite(record)
}

// throttle waits until the limiter allows that many bytes, which may be more than its burst.
func throttle(ctx context.Context, limiter *rate.Limiter, bytes int) error {
	for ; bytes > 0; bytes -= limiter.Burst() {
		if err := limiter.WaitN(ctx, min(bytes, limiter.Burst())); err != nil {
			return err
		}
	}
	return nil
}

func refOf(v mst.Version) *wire.VersionRef {
	return &wire.VersionRef{Revision: v.Rev, Op: v.Op, Digest: v.Digest}
}

// refBefore returns the PullWant.After of a run that starts with v.
func refBefore(v mst.Version) *wire.VersionRef {
	switch {
	case v.Op > 0:
		return &wire.VersionRef{Revision: v.Rev, Op: v.Op - 1}
	case v.Rev > 0:
		return &wire.VersionRef{Revision: v.Rev - 1, Op: math.MaxUint32}
	}
	return nil
}

// versionOf returns as much of a version as identifies it.
func versionOf(ref *wire.VersionRef) mst.Version {
	return mst.Version{Rev: ref.GetRevision(), Op: ref.GetOp(), Digest: ref.GetDigest()}
}
