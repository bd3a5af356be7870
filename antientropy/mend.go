package antientropy

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/antientropy/mst"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/raftstore/storage"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

const mendRetry = 100 * time.Millisecond

var (
	errUndecided = errors.New("no replica that answers holds the record")
	errOvertaken = errors.New("another replica has applied entries that may have needed the record")
)

// Mend returns another replica's copy of a record that a reader of view found
// damaged (A4). It waits for as long as a voter that may hold one is away. It
// returns storage.ErrLost if none does, and storage.ErrGone if the others have
// removed the record.
func (s *Service) Mend(ctx context.Context, view *storage.View, key string, v mst.Version) (storage.Record, error) {
	s.scrubSoon.Ring() // Damage seldom comes alone.
	for {
		record, err := s.fetch(ctx, view, key, v, raftstore.Applying(ctx))
		if errors.Is(err, errOvertaken) {
			// Applying without the value could give another outcome than the peer's.
			return nil, errors.Join(err, s.markWrong(view.Replica(), "it cannot apply without "+describe(key, v)))
		}
		if !errors.Is(err, errUndecided) {
			return record, err
		}
		if !wait.Sleep(ctx, mendRetry) {
			return nil, ctx.Err()
		}
	}
}

// mendInPlace makes one attempt to replace a damaged record.
func (s *Service) mendInPlace(ctx context.Context, view *storage.View, key string, v mst.Version) (storage.Record, error) {
	record, err := s.fetch(ctx, view, key, v, false)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", describe(key, v), err)
	}
	return record, view.Replica().Rewrite(record)
}

// fetch asks each other replica once for a record.
func (s *Service) fetch(ctx context.Context, view *storage.View, key string, v mst.Version, applying bool) (storage.Record, error) {
	local := view.Replica()
	if local.Phase() == storage.Deleted {
		return nil, storage.ErrGone
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	req := &wire.FetchRequest{RangeId: uint64(local.RangeID()), Key: []byte(key), Version: refOf(v)}
	var lacking []answer[*wire.FetchResponse]
	for a := range askAll(ctx, s.others(local.View().State().Desc), func(ctx context.Context, store wire.StoreID) (*wire.FetchResponse, error) {
		return s.peer(store).Fetch(ctx, req)
	}) {
		if a.err == nil && len(a.reply.Record) > 0 {
			record := storage.Record(a.reply.Record)
			if _, got, err := record.Parse(); err == nil && got.Digest == v.Digest {
				s.ledger.mended(local.RangeID(), a.member.Store(), describe(key, v), len(record))
				return record, nil
			}
			a.err = errBadReply
		}
		lacking = append(lacking, a)
	}
	err := fate(lacking, view.State().AppliedIndex, applying)
	if errors.Is(err, storage.ErrLost) && isKV(key) {
		select {
		case s.lost <- &wire.MarkLost{Key: clientKey(key), Revision: v.Rev, Op: v.Op}:
		default:
		}
	}
	return nil, err
}

// fate says what follows when no other replica has sent a record that the
// state at index holds.
func fate(answers []answer[*wire.FetchResponse], index uint64, applying bool) error {
	var undecided, gone bool
	for _, a := range answers {
		votes := a.member.Role != wire.Replica_LEARNER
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
	case undecided:
		return errUndecided
	}
	return storage.ErrLost
}

// Fetch returns a record by its digest. A wrong replica answers too: the record proves itself.
func (s *Service) Fetch(_ context.Context, req *wire.FetchRequest) (*wire.FetchResponse, error) {
	key, want := string(req.Key), versionOf(req.Version)
	reply := &wire.FetchResponse{}
	// A split or a merge may have moved a KV key to another range.
	for _, r := range s.store.Replicas() {
		view := r.Storage().View()
		if r.RangeID() == wire.RangeID(req.RangeId) {
			reply.Stalled = view == nil || r.Storage().Wrong() != "" || s.ledger.pulling(r.RangeID())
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
		if errors.Is(err, storage.ErrDamaged) {
			continue
		}
		return &wire.FetchResponse{Record: record}, err
	}
	return reply, nil
}

// markLost logs the loss of values, so that every replica gives them up at one index (A4).
func (s *Service) markLost(ctx context.Context) {
	for {
		select {
		case lost := <-s.lost:
			s.log.Error("no replica holds a value; put or delete the key to replace it",
				"key", fmt.Sprintf("%.200s", lost.Key), "revision", lost.Revision)
			attempt, cancel := context.WithTimeout(ctx, askTimeout)
			if err := s.opts.MarkLost(attempt, lost); err != nil && ctx.Err() == nil {
				s.log.Warn("cannot record the loss yet", "error", err)
				s.scrubSoon.Ring()
			}
			cancel()
		case <-ctx.Done():
			return
		}
	}
}

func (s *Service) markWrong(stored *storage.Replica, reason string) error {
	s.log.Warn("the replica needs repair", "range", stored.RangeID(), "reason", reason)
	err := stored.MarkWrong(reason)
	if r := s.store.Replica(stored.RangeID()); r != nil {
		r.Wake()
	}
	return err
}

func isKV(key string) bool        { return strings.HasPrefix(key, storage.KVPrefix) }
func clientKey(key string) []byte { return []byte(key[len(storage.KVPrefix):]) }

// describe names a record for a log. Keys outside KV may be secrets.
func describe(key string, v mst.Version) string {
	if isKV(key) {
		return fmt.Sprintf("key %.200q at revision %d", clientKey(key), v.Rev)
	}
	bucket, _, _ := strings.Cut(key, "\x00")
	return "a record of the bucket " + bucket
}
