package backup

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	MaxSaves = 4
	// A snapshot is sent in pieces of blobBytes, and up to blobsAhead of them wait to be sent.
	blobBytes, blobsAhead = 256 << 10, 8
	// StallLimit is how long a client may read nothing before its snapshot fails. The pins would otherwise keep compacted records on disk.
	StallLimit = 5 * time.Minute
)

var (
	errBusy    = status.Errorf(codes.ResourceExhausted, "flotilla: this node is making %d snapshots already; try later, or on another node", MaxSaves)
	errStalled = status.Errorf(codes.DeadlineExceeded, "flotilla: the snapshot was not read for %v", StallLimit)
)

// Options are what a Service works with.
type Options struct {
	Store *raftstore.Store
	// Cut returns an export request for every range at the current revision, range 1 first.
	Cut func(context.Context) ([]*wire.ExportRequest, error)
	// NodeAhead names a node with a newer copy of everything, or returns "". It is asked when Cut fails.
	NodeAhead func(context.Context) string
	// Remote is Export on another node.
	Remote func(context.Context, wire.StoreID, *wire.ExportRequest) Pages
	Log    *slog.Logger
}

// Service makes snapshots, and helps other nodes make theirs.
type Service struct {
	Options
	// saves is a semaphore that limits the snapshots in progress.
	saves chan struct{}
}

// New returns a service, which needs no closing.
func New(options Options) *Service { return &Service{options, make(chan struct{}, MaxSaves)} }

// Save is etcd's Snapshot call: it sends the file in pieces, and then its digest. send must not keep a piece.
func (s *Service) Save(ctx context.Context, send func(*pb.SnapshotResponse) error) error {
	select {
	case s.saves <- struct{}{}:
	default:
		return errBusy
	}
	ctx, cancel := context.WithTimeout(ctx, maxPinTime)
	defer cancel()
	// send can block forever. So another goroutine reads the ranges, and releases their pins if the client stalls.
	out := &blobWriter{ctx: ctx, blobs: make(chan *pb.SnapshotResponse, blobsAhead), buffers: make([][]byte, blobsAhead+2)}
	var failure error
	go func() {
		defer close(out.blobs)
		defer func() { <-s.saves }()
		if failure = s.write(ctx, out); failure != nil {
			s.Log.Warn("a snapshot was not completed", "error", failure)
		}
	}()
	digest := sha256.New()
	var sendErr error
	for blob := range out.blobs {
		if sendErr != nil {
			continue
		}
		digest.Write(blob.Blob)
		if sendErr = send(blob); sendErr != nil {
			cancel()
		}
	}
	switch {
	case sendErr != nil:
		return sendErr
	case failure != nil:
		return failure
	}
	return send(&pb.SnapshotResponse{Header: out.header, Blob: digest.Sum(nil)})
}

func (s *Service) write(ctx context.Context, out *blobWriter) error {
	began := time.Now()
	streams, err := s.open(ctx)
	if err != nil {
		return err
	}
	defer streams.release()
	total, err := streams.summarize()
	if err != nil {
		return err
	}
	revision, compacted := streams[0].request.Revision, streams[0].request.Compacted
	buckets, err := recordBuckets(total, compacted)
	if err != nil {
		return fmt.Errorf("encode leases and users: %w", err)
	}
	buckets = append(buckets, boltfile.Bucket{
		// putRows may add a row with no value.
		Name: keyBucket, Rows: total.Rows + 1, Bytes: total.Bytes + positionSize, KeySize: maxRowKeySize,
		Fill: func(put func(key, value []byte) error) error { return streams.putRows(revision, put) },
	})
	size := boltfile.Size(buckets)
	out.header, out.remaining = &pb.ResponseHeader{Revision: revision}, size
	if err := boltfile.Write(out, buckets); err != nil {
		return err
	}
	s.Log.Info("sent a snapshot", "revision", revision, "bytes", size, "took", time.Since(began).Round(time.Millisecond))
	return nil
}

func (streams rangeStreams) putRows(revision int64, put func(key, value []byte) error) error {
	// etcd takes its revision from the last row, or 1 if there is none. If no row has the snapshot's revision, an empty one is added, so
	// that a restored store does not start at a lower one.
	position, reached := appendPosition(nil, revision, 0), revision <= 1
	err := streams.merge(func(key, value []byte) error {
		reached = reached || bytes.Compare(key, position) >= 0
		return put(key, value)
	})
	if err != nil || reached {
		return err
	}
	return put(position, nil)
}

// blobWriter cuts a file of known size into replies.
type blobWriter struct {
	ctx       context.Context
	blobs     chan *pb.SnapshotResponse
	header    *pb.ResponseHeader
	remaining int64
	// buffers are used in turn: one is being filled, one is being sent, and the rest fit in blobs.
	buffers [][]byte
	turn    int
}

func (w *blobWriter) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		blob := &w.buffers[w.turn]
		if *blob == nil {
			*blob = make([]byte, 0, blobBytes)
		}
		n := min(len(rest), blobBytes-len(*blob))
		*blob, rest, w.remaining = append(*blob, rest[:n]...), rest[n:], w.remaining-int64(n)
		if len(*blob) < blobBytes && w.remaining > 0 {
			continue
		}
		select {
		case w.blobs <- &pb.SnapshotResponse{Header: w.header, RemainingBytes: uint64(w.remaining), Blob: *blob}:
			*blob, w.turn = (*blob)[:0], (w.turn+1)%len(w.buffers)
		case <-time.After(StallLimit):
			return 0, errStalled
		case <-w.ctx.Done():
			return 0, w.ctx.Err()
		}
	}
	return len(data), nil
}
