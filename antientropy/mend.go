package antientropy

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	mendRetry = 100 * time.Millisecond
	// mendTimeout is how long readers wait for a voter that may hold a record, from when its damage is found.
	mendTimeout = 3 * time.Second
)

var (
	// errUndecided tells a client to try another node.
	errUndecided = status.Error(codes.Unavailable, "the record is damaged on this node, and the nodes that may hold a sound copy do not answer")
	errVoterAway = fmt.Errorf("most replicas cannot read it: %w", errUndecided)
	errOvertaken = errors.New("another replica has applied entries that may have needed the record")
)

// Mend returns another replica's copy of a record that a reader of view found
// damaged (A4). It returns storage.ErrLost if none can read it, and
// storage.ErrGone if the others have removed it. A failure changes nothing (K1).
func (s *Service) Mend(ctx context.Context, view *storage.View, key string, v mst.Version, purpose storage.Purpose) (storage.Record, error) {
	for applying := purpose == storage.ForApply; ; {
		record, err := s.fetch(ctx, view, key, v, applying)
		if !errors.Is(err, errUndecided) || applying || s.unreadable.overdue(v) {
			return record, err
		}
		if !wait.Sleep(ctx, mendRetry) {
			return nil, ctx.Err()
		}
	}
}

// reread checks a record, and makes one attempt to replace it if it is damaged.
func (s *Service) reread(ctx context.Context, view *storage.View, key string, v mst.Version) (mended bool, _ error) {
	if _, err := view.Record(key, v); !errors.Is(err, storage.ErrDamaged) {
		s.unreadable.forget(v)
		return false, err
	}
	record, err := s.fetch(ctx, view, key, v, false)
	if err != nil {
		return false, fmt.Errorf("%s: %w", storage.Describe(key, v), err)
	}
	return true, view.Replica().Rewrite(record)
}

// fetch makes one attempt to get a sound copy of a damaged record, and notes the outcome.
func (s *Service) fetch(ctx context.Context, view *storage.View, key string, v mst.Version, applying bool) (storage.Record, error) {
	record, err := s.askFor(ctx, view, key, v, applying)
	if err == nil {
		s.unreadable.forget(v)
		s.scrubSoon.Ring() // Damage seldom comes alone.
	}
	if err == nil || errors.Is(err, storage.ErrGone) || ctx.Err() != nil {
		return record, err
	}
	if errors.Is(err, errVoterAway) && !applying && s.unreadable.overdue(v) {
		err = storage.ErrLost
	}
	lost := errors.Is(err, storage.ErrLost)
	before, known := s.unreadable.note(unreadable{replica: view.Replica(), key: key, version: v, since: time.Now(), lost: lost})
	if !known {
		s.scrubSoon.Ring()
	}
	if lost && !before.lost {
		s.lostLines.Do(func() {
			s.log.Error("no replica can read a record; it is kept, and tried again", "record", storage.Describe(key, v))
		})
	}
	return nil, err
}

// askFor asks each other replica once for a record.
func (s *Service) askFor(ctx context.Context, view *storage.View, key string, v mst.Version, applying bool) (storage.Record, error) {
	local := view.Replica()
	if local.Phase() == storage.Deleted {
		return nil, storage.ErrGone
	}
	if record := s.remembered(view, key, v); record != nil {
		s.ledger.mended(local.RangeID(), s.store.ID(), storage.Describe(key, v), len(record))
		return record, nil
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	desc := local.View().State().Desc
	req := &wire.FetchRequest{RangeId: desc.RangeId, Key: []byte(key), Version: refOf(v)}
	var lacking []answer[*wire.FetchResponse]
	for a := range askAll(ctx, s.others(desc), func(ctx context.Context, store wire.StoreID) (*wire.FetchResponse, error) {
		return s.peer(store).Fetch(ctx, req)
	}) {
		if a.err == nil && len(a.reply.Record) > 0 {
			record := storage.Record(a.reply.Record)
			if _, got, err := record.Parse(); err == nil && got.Digest == v.Digest {
				s.ledger.mended(local.RangeID(), a.member.Store(), storage.Describe(key, v), len(record))
				return record, nil
			}
			a.err = errBadReply
		}
		lacking = append(lacking, a)
	}
	return nil, fate(desc, lacking, view.State().AppliedIndex, applying)
}

// remembered rebuilds a record from the state machine's memory, or returns nil.
func (s *Service) remembered(view *storage.View, key string, v mst.Version) storage.Record {
	r := s.store.Replica(view.Replica().RangeID())
	if r == nil {
		return nil
	}
	state, err := r.State()
	if err != nil {
		return nil
	}
	return view.Rebuild(key, v, state.Remembered(key))
}

// fate says what follows when no other replica has sent a record that the
// state at index holds.
func fate(desc *wire.Descriptor, answers []answer[*wire.FetchResponse], index uint64, applying bool) error {
	var undecided, gone bool
	untried := map[*wire.Replica]bool{}
	for _, a := range answers {
		votes := a.member.Role != wire.Replica_LEARNER
		untried[a.member] = a.err != nil || !a.reply.Indexed
		switch {
		case a.err != nil:
			undecided = undecided || votes
		case applying && a.reply.AppliedIndex > index:
			return errOvertaken
		case a.reply.Indexed || a.reply.Stalled:
		case a.reply.AppliedIndex < index: // It may yet make the record from its log.
			undecided = undecided || votes
		default:
			gone = true
		}
	}
	switch {
	case gone && applying: // The peer is at this very index, so the two have diverged.
		return errOvertaken
	case gone:
		return storage.ErrGone
	case !undecided:
		return storage.ErrLost
	case desc.Quorum(func(r *wire.Replica) bool { return !untried[r] }):
		return errVoterAway
	}
	return errUndecided
}

// Fetch returns a record by its digest. A wrong replica answers too: the record proves itself.
func (s *Service) Fetch(_ context.Context, req *wire.FetchRequest) (*wire.FetchResponse, error) {
	key, want := string(req.Key), versionOf(req.Version)
	reply := &wire.FetchResponse{}
	// A split or a merge may have moved a KV key to another range.
	for _, r := range s.store.Replicas() {
		view := r.Storage().View()
		if r.RangeID() == wire.RangeID(req.RangeId) {
			reply.Stalled = view == nil || r.Storage().QuarantineCause() != "" || s.ledger.pulling(r.RangeID())
			if view != nil {
				reply.AppliedIndex = view.State().AppliedIndex
			}
		} else if !isKV(key) {
			continue
		}
		if view == nil {
			continue
		}
		item := view.Tree().Get(key)
		i, found := item.Search(want.Rev, want.Op)
		if !found || item.Index(i).Digest != want.Digest && item.Index(i).Kind != mst.Lost {
			continue
		}
		reply.Indexed = true
		if item.Index(i).Kind == mst.Lost {
			continue
		}
		record, err := view.Record(key, item.Index(i))
		if !errors.Is(err, storage.ErrDamaged) {
			return &wire.FetchResponse{Record: record}, err
		}
		if record = s.remembered(view, key, item.Index(i)); record != nil {
			return &wire.FetchResponse{Record: record}, nil
		}
		// The retries take it from here, so that this store reports it too.
		s.unreadable.note(unreadable{replica: r.Storage(), key: key, version: item.Index(i), since: time.Now()})
	}
	return reply, nil
}

func (s *Service) markWrong(stored *storage.Replica, reason string) error {
	s.log.Warn("the replica needs repair", "range", stored.RangeID(), "reason", reason)
	err := stored.Quarantine(reason)
	if r := s.store.Replica(stored.RangeID()); r != nil {
		r.Wake()
	}
	return err
}

func isKV(key string) bool        { return strings.HasPrefix(key, storage.KVPrefix) }
func clientKey(key string) []byte { return []byte(key[len(storage.KVPrefix):]) }
