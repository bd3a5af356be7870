package backup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	batchesInFlight = 8
	// Txns that arrive together become one log entry, so each can be small as long as many are in flight.
	txnKeys, txnBytes = 128, 512 << 10
	txnsInFlight      = 24
)

// ErrUnknownLease refuses a key whose lease the cluster does not have.
var ErrUnknownLease = errors.New("the cluster has no such lease")

// ErrNoValues refuses a listing that has no values, since importing it would erase those of existing keys.
var ErrNoValues = errors.New("the input has no values, like the output of --keys-only")

// Importer puts the keys of a listing into a running cluster. It uses the Ingest call for a listing of more than one batch. It uses Txns
// for a smaller listing, for keys with leases, and for a server that lacks Ingest.
type Importer struct {
	Conn grpc.ClientConnInterface
	// DropLeases imports keys without their leases.
	DropLeases bool
	// EmptyValues lets a listing that has no values erase the values of existing keys.
	EmptyValues bool
	// Keys and Bytes count what has been acknowledged, and may be read at any time.
	Keys, Bytes atomic.Int64

	// txns limits how many Txns are in flight, over all batches.
	txns *semaphore.Weighted
	// noIngest is set once the server has answered that it lacks the Ingest call.
	noIngest atomic.Bool
	stall    atomic.Pointer[Stall]
}

// Outcome says how far an import got. It counts entries in the order of the input.
type Outcome struct {
	// The first Written entries have been put. Any of the next Uncertain may have been, or may yet be. No later one was sent.
	Written, Uncertain int64
	// Partial says that the listing was cut off by --limit.
	Partial bool
}

// sentBatch is a batch that may be in flight. done is closed when it has been put.
type sentBatch struct {
	*batch
	done <-chan struct{}
}

// Import reads the output of `etcdctl get --write-out json`. Of two entries with one key the later wins. The outcome is valid
// after an error too. A Read of in may then still be in progress, since one of a pipe cannot be interrupted.
func (im *Importer) Import(ctx context.Context, in io.Reader) (outcome Outcome, _ error) {
	group, ctx := errgroup.WithContext(ctx)
	im.txns = semaphore.NewWeighted(txnsInFlight)
	reader := &batchReader{dropLeases: im.DropLeases, batches: make(chan *batch)}
	go reader.run(ctx, in)
	var sent []sentBatch
	large, mayEmpty := false, im.EmptyValues
	b, err := reader.next(ctx)
	for ; b != nil; b, err = reader.next(ctx) {
		if err = awaitTurn(ctx, b, sent); err != nil {
			break
		}
		if len(sent) == batchesInFlight {
			outcome.Written += int64(len(sent[0].entries))
			sent = slices.Delete(sent, 0, 1)
		}
		large, mayEmpty = large || b.full, mayEmpty || b.hasValue()
		b, large, mayEmpty, done := b, large, mayEmpty, make(chan struct{})
		sent = append(sent, sentBatch{b, done})
		group.Go(func() error {
			err := im.putBatch(ctx, b, large, mayEmpty)
			if err == nil {
				close(done)
			}
			return err
		})
	}
	err = cmp.Or(group.Wait(), err)
	for _, b := range sent {
		if outcome.Uncertain == 0 && b.put() {
			outcome.Written += int64(len(b.entries))
		} else {
			outcome.Uncertain += int64(len(b.entries))
		}
	}
	outcome.Partial = err == nil && reader.partial
	return outcome, err
}

func (b sentBatch) put() bool {
	select {
	case <-b.done:
		return true
	default:
		return false
	}
}

// awaitTurn waits until there is room for b, and no batch in flight shares a key with it.
func awaitTurn(ctx context.Context, b *batch, sent []sentBatch) error {
	for i, earlier := range sent {
		if (i == 0 && len(sent) == batchesInFlight || b.sharesKey(earlier.batch)) && !wait.For(ctx, earlier.done) {
			break
		}
	}
	return ctx.Err()
}

// putBatch puts a sorted batch. A repeated key takes one request for each of its entries, so that the last entry wins.
func (im *Importer) putBatch(ctx context.Context, b *batch, large, mayEmpty bool) (err error) {
	for rest := b.entries; len(rest) > 0 && err == nil; {
		var entries []entry
		if entries, rest = firstOfEachKey(rest); large && mayEmpty && !im.noIngest.Load() {
			entries, err = im.ingest(ctx, entries)
		}
		if err == nil {
			err = im.putByTxns(ctx, entries, mayEmpty)
		}
	}
	return err
}

// ingest puts the entries that have no lease, and returns the others. If the server lacks Ingest, it returns them all.
func (im *Importer) ingest(ctx context.Context, entries []entry) (left []entry, _ error) {
	puts, leased := pack(entries)
	if len(puts) == 0 {
		return leased, nil
	}
	err := im.retry(ctx, func(ctx context.Context) error {
		_, err := wire.NewBulkClient(im.Conn).Ingest(ctx, &wire.IngestRequest{Puts: puts})
		return err
	})
	if status.Code(err) == codes.Unimplemented {
		im.noIngest.Store(true)
		return entries, nil
	} else if err != nil {
		return nil, batchError(entries[0].key, entries[len(entries)-1].key, err)
	}
	im.Keys.Add(int64(len(entries) - len(leased)))
	im.Bytes.Add(int64(sizeOf(entries) - sizeOf(leased)))
	return leased, nil
}

func (im *Importer) putByTxns(ctx context.Context, entries []entry, mayEmpty bool) error {
	group, ctx := errgroup.WithContext(ctx)
	for len(entries) > 0 {
		var puts []*pb.PutRequest
		size := 0
		for ; len(entries) > 0 && len(puts) < txnKeys && (size == 0 || size+entries[0].size() <= txnBytes); entries = entries[1:] {
			e := entries[0]
			puts, size = append(puts, &pb.PutRequest{Key: e.key, Value: e.value, Lease: e.lease}), size+e.size()
		}
		if err := im.txns.Acquire(ctx, 1); err != nil {
			return cmp.Or(group.Wait(), err)
		}
		group.Go(func() error {
			defer im.txns.Release(1)
			if !mayEmpty {
				if err := im.checkEmpty(ctx, puts); err != nil {
					return err
				}
			}
			if err := im.retry(ctx, func(ctx context.Context) error { return im.send(ctx, puts) }); err != nil {
				return im.explain(ctx, puts, err)
			}
			im.Keys.Add(int64(len(puts)))
			im.Bytes.Add(int64(size))
			return nil
		})
	}
	return group.Wait()
}

// checkEmpty returns ErrNoValues if any of the keys has a value now, or if the keys cannot be read to find out.
func (im *Importer) checkEmpty(ctx context.Context, puts []*pb.PutRequest) error {
	reads := &pb.TxnRequest{}
	for _, put := range puts {
		reads.Success = append(reads.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: put.Key}}})
	}
	var found *pb.TxnResponse
	var readErr error
	err := im.retry(ctx, func(ctx context.Context) error {
		if found, readErr = pb.NewKVClient(im.Conn).Txn(ctx, reads); transient(readErr) || ctx.Err() != nil {
			return readErr
		}
		return nil
	})
	if err != nil {
		return im.explain(ctx, puts, err)
	} else if readErr != nil {
		return fmt.Errorf("%w, and the keys that it would empty cannot be read: %w", ErrNoValues, rpctypes.Error(readErr))
	}
	for _, read := range found.Responses {
		if kvs := read.GetResponseRange().Kvs; len(kvs) > 0 && len(kvs[0].Value) > 0 {
			return fmt.Errorf("%w, and would empty key %.200q", ErrNoValues, kvs[0].Key)
		}
	}
	return nil
}

func (im *Importer) send(ctx context.Context, puts []*pb.PutRequest) (err error) {
	kv := pb.NewKVClient(im.Conn)
	// Wrapped in a Txn, a value of the very largest size would be too large.
	if len(puts) == 1 {
		_, err = kv.Put(ctx, puts[0])
		return err
	}
	txn := &pb.TxnRequest{Success: make([]*pb.RequestOp, len(puts))}
	for i, put := range puts {
		txn.Success[i] = &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}}
	}
	_, err = kv.Txn(ctx, txn)
	return err
}

// explain adds to a batch's error the key that caused it, if that can be found.
func (im *Importer) explain(ctx context.Context, puts []*pb.PutRequest, err error) error {
	for _, put := range puts {
		if put.Lease == 0 || !errors.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
			continue
		}
		if lease, _ := pb.NewLeaseClient(im.Conn).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: put.Lease}); lease.GetTTL() < 0 {
			return fmt.Errorf("key %.200q has lease %016x: %w", put.Key, put.Lease, ErrUnknownLease)
		}
	}
	return batchError(puts[0].Key, puts[len(puts)-1].Key, err)
}

// batchError names the span of a request's keys, since a server does not say which of them it refuses.
func batchError(first, last []byte, err error) error {
	if bytes.Equal(first, last) {
		return fmt.Errorf("key %.200q: %w", first, rpctypes.Error(err))
	}
	return fmt.Errorf("the batch of keys from %.200q to %.200q: %w", first, last, rpctypes.Error(err))
}
