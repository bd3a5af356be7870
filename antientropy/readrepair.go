package antientropy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	fetchRetry = 100 * time.Millisecond
	// fetchTimeout is how long readers wait for a voter that may hold a record, from when its damage is found.
	fetchTimeout = 3 * time.Second
	// unreadableRetry is the mean time between background retries. Each retries at most retriedRecords records.
	unreadableRetry = time.Second
	retriedRecords  = 100
)

var (
	// errUndecided tells a client to try another node.
	errUndecided = status.Error(codes.Unavailable, "the record is damaged on this node, and the nodes that may hold a sound copy do not answer")
	// errVoterAway is errUndecided when a quorum is known to lack the record.
	errVoterAway = fmt.Errorf("most replicas cannot read it: %w", errUndecided)
	errPeerAhead = errors.New("another replica has applied entries that may have needed the record")
)

// ReadRepairer replaces single damaged records with another replica's copy, and supplies copies to others.
type ReadRepairer struct {
	store      *raftstore.Store
	peers      peers
	unreadable *unreadableSet
	repairs    *repairLog
	scrubSoon  wait.Bell
	log        *slog.Logger
	lostLines  rate.Sometimes
}

// Repair is a storage.ReadRepair: it returns a sound copy of a record that a reader of
// view found damaged (A4). It returns storage.ErrLost if no replica can read the record,
// and storage.ErrGone if the others have removed it. A failure changes nothing (K1).
func (rr *ReadRepairer) Repair(ctx context.Context, view *storage.View, key string, v mst.Version, purpose storage.Purpose) (storage.Record, error) {
	for {
		record, err := rr.fetchOnce(ctx, view, key, v, purpose)
		if !errors.Is(err, errUndecided) || purpose == storage.ForApply || rr.unreadable.overdue(v) {
			return record, err
		}
		if !wait.Sleep(ctx, fetchRetry) {
			return nil, ctx.Err()
		}
		if record, err := view.Record(key, v); err == nil { // A salvage has found it.
			rr.unreadable.forget(v)
			return record, nil
		}
	}
}

// reread checks a record, and makes one attempt to replace it if it is damaged.
func (rr *ReadRepairer) reread(ctx context.Context, view *storage.View, key string, v mst.Version) (repaired bool, _ error) {
	if _, err := view.Record(key, v); !errors.Is(err, storage.ErrDamaged) {
		if err == nil || errors.Is(err, storage.ErrGone) {
			rr.unreadable.forget(v)
		}
		return false, err
	}
	record, err := rr.fetchOnce(ctx, view, key, v, storage.ForRead)
	if err != nil {
		return false, fmt.Errorf("%s: %w", storage.Describe(key, v), err)
	}
	return true, view.Replica().Rewrite(record)
}

// retryUnreadable keeps trying the unreadable records, since the fault may be transient, here or on another replica.
func (rr *ReadRepairer) retryUnreadable(ctx context.Context) {
	for wait.Sleep(ctx, jitter(unreadableRetry)) {
		all := rr.unreadable.list()
		if len(all) == 0 {
			continue
		}
		replicas := initialized(rr.store)
		for _, u := range all[:min(len(all), retriedRecords)] {
			if view, _, err := u.holder(replicas); view != nil {
				_, _ = rr.reread(ctx, view, u.key, u.version) // After a failure the record stays in the set.
			} else if err == nil {
				rr.unreadable.forget(u.version)
			}
		}
	}
}

// fetchOnce makes one attempt to get a sound copy of a damaged record, and notes the outcome.
func (rr *ReadRepairer) fetchOnce(ctx context.Context, view *storage.View, key string, v mst.Version, purpose storage.Purpose) (storage.Record, error) {
	record, err := rr.findCopy(ctx, view, key, v, purpose)
	if err == nil {
		rr.unreadable.forget(v)
		rr.scrubSoon.Ring() // More records are likely to be damaged.
	}
	if err == nil || errors.Is(err, storage.ErrGone) || ctx.Err() != nil {
		return record, err
	}
	if errors.Is(err, errVoterAway) && purpose == storage.ForRead && rr.unreadable.overdue(v) {
		err = storage.ErrLost
	}
	lost := errors.Is(err, storage.ErrLost)
	if lost && !rr.unreadable.overdue(v) {
		search, cancel := context.WithTimeout(ctx, fetchTimeout)
		defer cancel()
		if record, err := view.AwaitSalvage(search, key, v); err == nil {
			rr.unreadable.forget(v)
			return record, nil
		}
	}
	before, known := rr.unreadable.note(unreadableRecord{replica: view.Replica(), key: key, version: v, since: time.Now(), lost: lost})
	if !known {
		rr.scrubSoon.Ring()
	}
	if lost && !before.lost {
		rr.lostLines.Do(func() {
			rr.log.Error("no replica can read a record; it is kept, and tried again", "record", storage.Describe(key, v))
		})
	}
	return nil, err
}

// findCopy looks for a record in memory, and then asks each other replica once.
func (rr *ReadRepairer) findCopy(ctx context.Context, view *storage.View, key string, v mst.Version, purpose storage.Purpose) (storage.Record, error) {
	local := view.Replica()
	if local.Phase() == storage.Deleted {
		return nil, storage.ErrGone
	}
	if record := rr.rebuildFromMemory(view, key, v); record != nil {
		rr.repairs.readRepaired(local.RangeID(), rr.store.ID(), storage.Describe(key, v), len(record))
		return record, nil
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	desc := local.View().State().Desc
	req := &wire.FetchRequest{RangeId: desc.RangeId, Key: []byte(key), Version: refOf(v)}
	var lacking []answer[*wire.FetchResponse]
	for a := range askAll(ctx, rr.peers.others(desc), func(ctx context.Context, store wire.StoreID) (*wire.FetchResponse, error) {
		return rr.peers.client(store).Fetch(ctx, req)
	}) {
		if a.err == nil && len(a.reply.Record) > 0 {
			record := storage.Record(a.reply.Record)
			if _, got, err := record.Parse(); err == nil && got.Digest == v.Digest {
				rr.repairs.readRepaired(local.RangeID(), a.member.Store(), storage.Describe(key, v), len(record))
				return record, nil
			}
			a.err = errBadReply
		}
		lacking = append(lacking, a)
	}
	return nil, whyMissing(desc, lacking, view.State().AppliedIndex, purpose)
}

// rebuildFromMemory rebuilds a record from the state machine's memory, or returns nil.
func (rr *ReadRepairer) rebuildFromMemory(view *storage.View, key string, v mst.Version) storage.Record {
	r := rr.store.Replica(view.Replica().RangeID())
	if r == nil {
		return nil
	}
	state, err := r.State()
	if err != nil {
		return nil
	}
	return view.Rebuild(key, v, state.Remembered(key))
}

// whyMissing returns the error for a record that no other replica has sent. index is the applied index of the view that needs it.
func whyMissing(desc *wire.Descriptor, answers []answer[*wire.FetchResponse], index uint64, purpose storage.Purpose) error {
	applying := purpose == storage.ForApply
	var undecided, gone bool
	mayHave := map[*wire.Replica]bool{}
	for _, a := range answers {
		votes := a.member.Role != wire.Replica_LEARNER
		mayHave[a.member] = a.err != nil || !a.reply.Indexed
		switch {
		case a.err != nil:
			undecided = undecided || votes
		case applying && a.reply.AppliedIndex > index:
			return errPeerAhead
		case a.reply.Indexed || a.reply.Stalled:
		case a.reply.AppliedIndex < index: // The peer may still write the record when it applies its log.
			undecided = undecided || votes
		default:
			gone = true
		}
	}
	switch {
	case gone && applying: // The peer is at this very index, so the two have diverged.
		return errPeerAhead
	case gone:
		return storage.ErrGone
	case !undecided:
		return storage.ErrLost
	case desc.Quorum(func(r *wire.Replica) bool { return !mayHave[r] }):
		return errVoterAway
	}
	return errUndecided
}

// Fetch returns a record by its digest. A quarantined replica answers too, since the caller checks the digest.
func (rr *ReadRepairer) Fetch(_ context.Context, req *wire.FetchRequest) (*wire.FetchResponse, error) {
	key, want := string(req.Key), versionOf(req.Version)
	reply := &wire.FetchResponse{}
	// A split or a merge may have moved a KV key to another range.
	for _, r := range rr.store.Replicas() {
		view := r.Storage().View()
		if r.RangeID() == wire.RangeID(req.RangeId) {
			reply.Stalled = view == nil || r.Storage().QuarantineCause() != "" || rr.repairs.pulling(r.RangeID())
			if view != nil {
				reply.AppliedIndex = view.State().AppliedIndex
			}
		} else if !isKV(key) {
			continue
		}
		if view == nil {
			continue
		}
		held, found, err := find(view.Tree(), key, want)
		if err != nil {
			return nil, err // A reply would wrongly tell the caller that this store lacks the record.
		}
		if !found || held.Digest != want.Digest && held.Kind != mst.Lost {
			continue
		}
		reply.Indexed = true
		if held.Kind == mst.Lost {
			continue
		}
		record, err := view.Record(key, held)
		if !errors.Is(err, storage.ErrDamaged) {
			return &wire.FetchResponse{Record: record}, err
		}
		if record = rr.rebuildFromMemory(view, key, held); record != nil {
			return &wire.FetchResponse{Record: record}, nil
		}
		// This copy is damaged too. Note it, so that it is retried and reported.
		rr.unreadable.note(unreadableRecord{replica: r.Storage(), key: key, version: held, since: time.Now()})
	}
	return reply, nil
}

// find returns the version of key that has the revision and operation of v.
func find(tree mst.Tree, key string, v mst.Version) (_ mst.Version, found bool, _ error) {
	item, err := tree.Get(key)
	if err != nil {
		return mst.Version{}, false, err
	}
	return item.Find(v.Rev, v.Op)
}

func isKV(key string) bool        { return strings.HasPrefix(key, storage.KVPrefix) }
func clientKey(key string) []byte { return []byte(key[len(storage.KVPrefix):]) }
