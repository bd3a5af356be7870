package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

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
	// A request is sent again for importTimeout while the cluster is unavailable or overloaded.
	importTimeout = time.Minute
	importPause   = 200 * time.Millisecond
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
}

// sentBatch is a batch that may be in flight. done is closed when it has been put.
type sentBatch struct {
	*batch
	done <-chan struct{}
}

// Import reads the output of `etcdctl get --write-out json`. Of two entries with one key the later wins. partial says that the output was
// cut off by --limit. After an error some of the keys may have been put.
func (im *Importer) Import(ctx context.Context, in io.Reader) (partial bool, _ error) {
	group, ctx := errgroup.WithContext(ctx)
	im.txns = semaphore.NewWeighted(txnsInFlight)
	var sent []sentBatch
	next, large, mayEmpty := &batch{}, false, im.EmptyValues
	flush := func() {
		b, large, mayEmpty := next, large, mayEmpty
		b.sort()
		for i, earlier := range sent {
			if i == 0 && len(sent) == batchesInFlight || b.sharesKey(earlier.batch) {
				select {
				case <-earlier.done:
				case <-ctx.Done():
					return
				}
			}
		}
		done := make(chan struct{})
		next, sent = &batch{}, append(slices.Delete(sent, 0, len(sent)/batchesInFlight), sentBatch{b, done})
		group.Go(func() error {
			err := im.putBatch(ctx, b, large, mayEmpty)
			if err == nil {
				close(done)
			}
			return err
		})
	}
	partial, readErr := readListing(in, func(e entry) error {
		if im.DropLeases {
			e.lease = 0
		}
		if !next.fits(e) {
			large = true
			flush()
		}
		next.add(e)
		mayEmpty = mayEmpty || len(e.value) > 0
		return ctx.Err()
	})
	if readErr == nil {
		flush()
		readErr = ctx.Err()
	}
	return partial, cmp.Or(group.Wait(), readErr)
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
	err := retry(ctx, func() error {
		_, err := wire.NewBulkClient(im.Conn).Ingest(ctx, &wire.IngestRequest{Puts: puts})
		return err
	})
	if status.Code(err) == codes.Unimplemented {
		im.noIngest.Store(true)
		return entries, nil
	} else if err != nil {
		return nil, batchError(entries[0].key, err)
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
			if err := retry(ctx, func() error { return im.send(ctx, puts) }); err != nil {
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
	found, err := pb.NewKVClient(im.Conn).Txn(ctx, reads)
	if err != nil {
		return fmt.Errorf("%w, and the keys that it would empty cannot be read: %w", ErrNoValues, rpctypes.Error(err))
	}
	for _, read := range found.Responses {
		if kvs := read.GetResponseRange().Kvs; len(kvs) > 0 && len(kvs[0].Value) > 0 {
			return fmt.Errorf("%w, and would empty key %.200q", ErrNoValues, kvs[0].Key)
		}
	}
	return nil
}

// retry repeats a request for as long as its error is transient, up to importTimeout.
func retry(ctx context.Context, send func() error) error {
	err := send()
	for began := time.Now(); transient(err) && time.Since(began) < importTimeout; err = send() {
		if !wait.Sleep(ctx, importPause) {
			return ctx.Err()
		}
	}
	return err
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

func transient(err error) bool {
	return status.Code(err) == codes.Unavailable || errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests)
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
	return batchError(puts[0].Key, err)
}

func batchError(firstKey []byte, err error) error {
	return fmt.Errorf("the batch that starts at key %.200q: %w", firstKey, rpctypes.Error(err))
}
