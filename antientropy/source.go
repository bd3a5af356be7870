package antientropy

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// batchBytes bounds a request or a reply, which ends with the key or record that reaches it.
	batchBytes = 1 << 20
	// refBytes is what a listed version or a want counts for, beside its key.
	refBytes = 24

	// pinTTL is how long a pin outlives its last use (A1).
	pinTTL  = 30 * time.Second
	maxPins = 64
)

var (
	errDisputed = errors.New("the replica's root is in dispute")
	errNoPin    = errors.New("the pull has ended or expired")
)

// pins holds the views that peers are pulling.
type pins struct {
	mu   sync.Mutex
	held map[uint64]*pin
}

type pin struct {
	view    *storage.View
	release func()
	expires time.Time
}

func newPin(view *storage.View) *pin {
	return &pin{view: view, release: view.Pin(pinTTL), expires: time.Now().Add(pinTTL)}
}

func (p *pins) add(view *storage.View) (uint64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.held) == maxPins {
		return 0, fmt.Errorf("%d pulls are under way already", maxPins)
	}
	if p.held == nil {
		p.held = map[uint64]*pin{}
	}
	id := rand.Uint64() // A counter would repeat after a restart.
	p.held[id] = newPin(view)
	return id, nil
}

// use renews a pin and returns its view.
func (p *pins) use(id uint64) (*storage.View, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.held[id]
	if old == nil || time.Now().After(old.expires) {
		return nil, errNoPin
	}
	p.held[id] = newPin(old.view)
	old.release()
	return old.view, nil
}

func (p *pins) drop(id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if held := p.held[id]; held != nil {
		held.release()
		delete(p.held, id)
	}
}

func (p *pins) expire() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, held := range p.held {
		if time.Now().After(held.expires) {
			held.release()
			delete(p.held, id)
		}
	}
}

// Open pins a replica's state for a peer to pull.
func (s *Service) Open(ctx context.Context, req *wire.PullOpen) (*wire.PullOffer, error) {
	r := s.store.Replica(wire.RangeID(req.RangeId))
	if r == nil {
		return nil, raftstore.ErrUnavailable
	}
	view, disputed := soundView(r.Storage()), s.disputed(r.RangeID())
	switch {
	case req.Index != 0:
		view, _ = viewAt(ctx, r, req.Index) // Without one the replica is unavailable.
	case req.Salvage:
		view = r.Storage().View()
	case disputed && !req.Corroborated:
		// A copy would count as a second opinion, and outvote what may be the right one.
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
func (s *Service) Release(_ context.Context, req *wire.PullRelease) (*wire.ReconcileDone, error) {
	s.pins.drop(req.Pin)
	return &wire.ReconcileDone{}, nil
}

// Nodes returns nodes of a pinned tree.
func (s *Service) Nodes(ctx context.Context, req *wire.PullNodes) (*wire.PullNodes, error) {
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
	return &wire.PullNodes{Data: data}, spend(ctx, s.pace, len(data))
}

// Versions returns, or lists, runs of the versions in a pinned tree.
func (s *Service) Versions(ctx context.Context, req *wire.PullWants) (*wire.PullHistories, error) {
	view, err := s.pins.use(req.Pin)
	if err != nil {
		return nil, err
	}
	reply, size := &wire.PullHistories{}, 0
	for _, want := range req.Wants {
		item, history := view.Tree().Get(string(want.Key)), &wire.PullHistory{}
		i, end := wanted(item, want)
		for ; i < end && size < batchBytes; i++ {
			if req.List {
				history.Listed = append(history.Listed, refOf(item.Index(i)))
				size += refBytes
				continue
			}
			record, err := s.soundRecord(ctx, view, item.Key(), item.Index(i))
			if errors.Is(err, storage.ErrLost) || errors.Is(err, errUndecided) {
				// One value must not keep a range from getting its replicas back.
				history.Unreadable = append(history.Unreadable, uint32(len(history.Records)))
				record = view.Remains(item.Key(), item.Index(i))
			} else if err != nil {
				return nil, err
			}
			history.Records = append(history.Records, record)
			size += len(record)
		}
		reply.Histories, reply.More = append(reply.Histories, history), i < end
		if size >= batchBytes {
			break
		}
	}
	return reply, spend(ctx, s.pace, size)
}

// wanted returns the indexes [start, end) of the versions that want names.
func wanted(item *mst.Item, want *wire.PullWant) (start, end int) {
	if want.After != nil {
		start = indexAfter(item, versionOf(want.After))
	}
	if end = item.Len(); want.Limit != 0 && want.Limit < uint64(end-start) {
		end = start + int(want.Limit)
	}
	return start, end
}

// soundRecord reads a record, and mends it first if need be: damage must not spread.
func (s *Service) soundRecord(ctx context.Context, view *storage.View, key string, v mst.Version) (storage.Record, error) {
	record, err := view.Record(key, v)
	if !errors.Is(err, storage.ErrDamaged) {
		return record, err
	}
	if record, err = s.Mend(ctx, view, key, v, storage.ForRead); err != nil {
		return nil, err
	}
	return record, view.Replica().Rewrite(record)
}

func refOf(v mst.Version) *wire.VersionRef {
	return &wire.VersionRef{Revision: v.Rev, Op: v.Op, Digest: v.Digest}
}

// versionOf returns as much of a version as identifies it.
func versionOf(ref *wire.VersionRef) mst.Version {
	return mst.Version{Rev: ref.GetRevision(), Op: ref.GetOp(), Digest: ref.GetDigest()}
}
