package antientropy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// callTimeout gives up on a source whose disk hangs while its network answers.
	callTimeout    = pinTTL
	releaseTimeout = 250 * time.Millisecond
	// batchKeys is the most keys that are fetched together.
	batchKeys = 4096
)

var errBadReply = errors.New("the source's reply does not fit the request")

// remote is another store's pinned state of a range.
type remote struct {
	peer     wire.ReconcileClient
	offer    *wire.PullOffer
	treeRoot mst.Hash
	progress *progress
	// sentUnreadable says that some record was copied without a sound value.
	sentUnreadable bool
}

// open pins a state on another store. The caller must close it.
func (p peers) open(ctx context.Context, from wire.StoreID, req *wire.PullOpen, progress *progress) (*remote, error) {
	peer := p.client(from)
	offer, err := call(ctx, peer.Open, req, progress)
	if err != nil {
		return nil, err
	}
	r := &remote{peer: peer, offer: offer, progress: progress}
	if _, err = wire.DecodeHistory(offer.GetState().GetTerms()); err == nil {
		if copy(r.treeRoot[:], offer.TreeRoot) != len(r.treeRoot) || offer.GetState().GetDesc().GetRangeId() != req.RangeId {
			err = errBadReply
		}
	}
	if err != nil {
		r.close(ctx)
		return nil, err
	}
	return r, nil
}

func (r *remote) close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
	defer cancel()
	_, _ = r.peer.Release(ctx, &wire.PullRelease{Pin: r.offer.Pin}) // The pin expires anyway.
}

// call makes one call of a pull, and counts what it receives.
func call[Request, Reply proto.Message](ctx context.Context, method func(context.Context, Request, ...grpc.CallOption) (Reply, error),
	req Request, progress *progress,
) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := method(ctx, req)
	if err == nil {
		progress.bytes.Add(uint64(proto.Size(reply)))
	}
	return reply, err
}

// Nodes implements mst.Source.
func (r *remote) Nodes(ctx context.Context, refs []mst.Ref) ([]mst.Node, error) {
	reply, err := call(ctx, r.peer.Nodes, &wire.PullNodes{Pin: r.offer.Pin, Data: mst.EncodeRefs(refs)}, r.progress)
	if err != nil {
		return nil, err
	}
	return mst.DecodeNodes(reply.Data)
}

// diff passes to handle, in batches of bounded size, the keys on which local differs.
func (r *remote) diff(ctx context.Context, local mst.Tree, handle func([]mst.Difference) error) error {
	var batch []mst.Difference
	size := 0
	comparisons, err := local.Diff(ctx, r.treeRoot, r, func(d mst.Difference) error {
		batch, size = append(batch, d), size+len(d.Key)
		if len(batch) < batchKeys && size < batchBytes {
			return nil
		}
		full := batch
		batch, size = nil, 0
		return handle(full)
	})
	r.progress.comparisons.Add(uint64(comparisons))
	if err != nil {
		return err
	}
	return handle(batch)
}

// list calls found with each version of the wanted keys, oldest first, and with the key's position in wants.
func (r *remote) list(ctx context.Context, wants []*wire.PullWant, found func(want int, v mst.Version) error) error {
	return r.read(ctx, wants, true, func(want int, history *wire.PullHistory) (last *wire.VersionRef, err error) {
		for _, last = range history.Listed {
			if err := found(want, versionOf(last)); err != nil {
				return nil, err
			}
		}
		return last, nil
	})
}

// copyTo adds the wanted versions to a stage.
func (r *remote) copyTo(ctx context.Context, stage *storage.Stage, wants []*wire.PullWant) error {
	return r.read(ctx, wants, false, func(_ int, history *wire.PullHistory) (*wire.VersionRef, error) {
		if len(history.Records) == 0 {
			return nil, nil
		}
		for i, record := range history.Records {
			add := stage.Add
			if slices.Contains(history.Unreadable, uint32(i)) {
				add, r.sentUnreadable = stage.AddDamaged, true
			}
			if err := add(ctx, record); err != nil {
				return nil, err
			}
		}
		r.progress.records.Add(uint64(len(history.Records)))
		_, last, err := storage.Record(history.Records[len(history.Records)-1]).Header()
		return refOf(last), err
	})
}

// read pages through the answers to wants, which it modifies. take must return the last version of the history that it is given, so that a
// history that was cut short can be continued.
func (r *remote) read(ctx context.Context, wants []*wire.PullWant, list bool, take func(want int, history *wire.PullHistory) (*wire.VersionRef, error)) error {
	for next := 0; next < len(wants); {
		end := next
		for size := 0; end < len(wants) && size < batchBytes; end++ {
			size += len(wants[end].Key) + refBytes
		}
		reply, err := call(ctx, r.peer.Versions, &wire.PullWants{Pin: r.offer.Pin, Wants: wants[next:end], List: list}, r.progress)
		if err != nil {
			return fmt.Errorf("fetch versions: %w", err)
		}
		if len(reply.Histories) == 0 || len(reply.Histories) > end-next {
			return errBadReply
		}
		var last *wire.VersionRef
		for _, history := range reply.Histories {
			if last, err = take(next, history); err != nil {
				return err
			}
			next++
		}
		if reply.More {
			next--
			if wants[next], err = remainder(wants[next], reply.Histories[len(reply.Histories)-1], last); err != nil {
				return err
			}
		}
	}
	return nil
}

// remainder returns what is left of a want whose answer was cut short after last.
func remainder(want *wire.PullWant, answer *wire.PullHistory, last *wire.VersionRef) (*wire.PullWant, error) {
	got := uint64(len(answer.Records) + len(answer.Listed))
	if last == nil || want.After != nil && versionOf(last).Compare(versionOf(want.After)) <= 0 || want.Limit != 0 && got >= want.Limit {
		return nil, errBadReply
	}
	rest := &wire.PullWant{Key: want.Key, After: last}
	if want.Limit != 0 {
		rest.Limit = want.Limit - got
	}
	return rest, nil
}
