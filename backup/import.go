package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// A batch is one Txn. Nodes join those that arrive together into one log entry.
	batchKeys, batchBytes = 128, 512 << 10
	batchesInFlight       = 24
	// A batch is sent again for importTimeout while the cluster is unavailable or overloaded.
	importTimeout = time.Minute
	importPause   = 200 * time.Millisecond
)

// ErrUnknownLease refuses a key whose lease the cluster does not have.
var ErrUnknownLease = errors.New("the cluster has no such lease")

// ErrNoValues refuses a listing that would only empty the keys.
var ErrNoValues = errors.New("the input has no values, like the output of --keys-only")

// Importer puts the keys of a listing into a running cluster, as any client could.
type Importer struct {
	Conn grpc.ClientConnInterface
	// DropLeases imports keys without their leases.
	DropLeases bool
	// EmptyValues lets a listing that has no values overwrite keys that have.
	EmptyValues bool
	// Keys and Bytes count what has been acknowledged, and may be read at any time.
	Keys, Bytes atomic.Int64

	mu sync.Mutex
	// pending has the keys of the batches that are not acknowledged yet.
	pending map[string]bool
	sending sync.WaitGroup
}

// Import reads the output of `etcdctl get --write-out json`. Of two entries with
// one key the later wins. partial says that the output was cut off by --limit.
// After an error some of the keys may have been put.
func (im *Importer) Import(ctx context.Context, in io.Reader) (partial bool, _ error) {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(batchesInFlight)
	im.pending = map[string]bool{}
	var batch []*pb.PutRequest
	var size int
	mayEmpty := im.EmptyValues
	flush := func() {
		if puts, mayEmpty := batch, mayEmpty; len(puts) > 0 {
			im.sending.Add(1)
			group.Go(func() error {
				defer im.sending.Done()
				if !mayEmpty {
					if err := im.checkEmpty(ctx, puts); err != nil {
						return err
					}
				}
				return im.put(ctx, puts)
			})
		}
		batch, size = nil, 0
	}
	partial, readErr := readListing(in, func(put *pb.PutRequest) error {
		if im.DropLeases {
			put.Lease = 0
		}
		if len(batch) == batchKeys || size+len(put.Key)+len(put.Value) > batchBytes {
			flush()
		}
		if !im.claim(put.Key) {
			flush()
			im.sending.Wait()
			im.claim(put.Key)
		}
		batch, size = append(batch, put), size+len(put.Key)+len(put.Value)
		mayEmpty = mayEmpty || len(put.Value) > 0
		return ctx.Err()
	})
	if readErr == nil {
		flush()
	}
	if err := group.Wait(); err != nil {
		return partial, err
	}
	return partial, readErr
}

// claim marks a key as pending. It reports false if an earlier put of the key still is.
func (im *Importer) claim(key []byte) bool {
	im.mu.Lock()
	defer im.mu.Unlock()
	free := !im.pending[string(key)]
	im.pending[string(key)] = true
	return free
}

// checkEmpty returns ErrNoValues if any of the keys has a value now, or the caller may not see whether it has.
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

func (im *Importer) put(ctx context.Context, puts []*pb.PutRequest) error {
	err := im.send(ctx, puts)
	for began := time.Now(); transient(err) && time.Since(began) < importTimeout; err = im.send(ctx, puts) {
		if !wait.Sleep(ctx, importPause) {
			return ctx.Err()
		}
	}
	if err != nil {
		return im.explain(ctx, puts, err)
	}
	im.mu.Lock()
	defer im.mu.Unlock()
	for _, put := range puts {
		delete(im.pending, string(put.Key))
		im.Bytes.Add(int64(len(put.Key) + len(put.Value)))
	}
	im.Keys.Add(int64(len(puts)))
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
	return fmt.Errorf("the batch that starts at key %.200q: %w", puts[0].Key, rpctypes.Error(err))
}
