package backup

import (
	"bytes"
	"container/heap"
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// openTimeout is how long a backup tries to pin all the ranges at one revision.
	openTimeout = 10 * time.Second
	openPause   = 50 * time.Millisecond
	// answerTimeout is how long one replica may take to confirm that it has pinned its state.
	answerTimeout = 2 * catchUpTimeout
	// pageBudget is the memory for one page of every range. Each page's size stays between the other two.
	pageBudget, minPageBytes, maxPageBytes = 16 << 20, 16 << 10, 1 << 20
)

// rangeStream reads one range's rows from a replica that has pinned its state.
type rangeStream struct {
	request *wire.ExportRequest
	store   wire.StoreID
	pull    func() (*wire.ExportPage, error, bool)
	release func()
	// key and value are the row to merge next. rest is the remainder of their page.
	key, value, rest []byte
	// left counts the rows still to come, those in rest included.
	left int64
}

// rangeStreams is also a heap, ordered by each stream's next row.
type rangeStreams []*rangeStream

func (streams rangeStreams) release() {
	for _, rs := range streams {
		rs.release()
	}
}

// open returns a stream of every range, range 1 first. Without a quorum it falls back on the local replicas.
func (s *Service) open(ctx context.Context) (rangeStreams, error) {
	streams, err := s.openLatest(ctx)
	if status.Code(err) == codes.Unavailable && ctx.Err() == nil {
		return s.openLocal(ctx)
	}
	return streams, err
}

// openLatest opens every range at one revision, which includes all acknowledged writes.
func (s *Service) openLatest(ctx context.Context) (rangeStreams, error) {
	for began := time.Now(); ; {
		cut, err := s.Cut(ctx)
		if err != nil {
			return nil, err
		}
		streams, err := s.openRanges(ctx, cut)
		if err == nil || time.Since(began) > openTimeout {
			return streams, err
		}
		if !wait.Sleep(ctx, openPause) {
			return nil, ctx.Err()
		}
	}
}

func (s *Service) openRanges(ctx context.Context, cut []*wire.ExportRequest) (streams rangeStreams, _ error) {
	failed := map[wire.StoreID]bool{}
	for _, r := range cut {
		r.PageBytes = pageBytes(len(cut))
		var rs *rangeStream
		var err error
		for _, store := range replicaOrder(r.Desc, s.Store.ID(), failed) {
			if rs, err = openStream(ctx, store, r, func(ctx context.Context) Pages { return s.exportOn(ctx, store, r) }); err == nil {
				break
			}
			failed[store] = true
		}
		if rs == nil {
			streams.release()
			return nil, err
		}
		streams = append(streams, rs)
	}
	return streams, nil
}

func pageBytes(ranges int) int64 {
	return min(max(pageBudget/int64(ranges), minPageBytes), maxPageBytes)
}

// replicaOrder returns a range's stores in the order to try them: this one first, and those that have failed last.
func replicaOrder(desc *wire.Descriptor, self wire.StoreID, failed map[wire.StoreID]bool) []wire.StoreID {
	var first, middle, last []wire.StoreID
	for _, replica := range desc.Replicas {
		switch store := replica.Store(); {
		case failed[store]:
			last = append(last, store)
		case store == self:
			first = append(first, store)
		default:
			middle = append(middle, store)
		}
	}
	return slices.Concat(first, middle, last)
}

// exportOn is Export on any node.
func (s *Service) exportOn(ctx context.Context, store wire.StoreID, r *wire.ExportRequest) Pages {
	if store == s.Store.ID() {
		return s.Export(ctx, r)
	}
	return s.Remote(ctx, store, r)
}

// openStream starts an export, and waits for its first page.
func openStream(ctx context.Context, store wire.StoreID, r *wire.ExportRequest, export func(context.Context) Pages) (*rangeStream, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(answerTimeout, cancel).Stop()
	pull, stop := iter.Pull2(export(ctx))
	rs := &rangeStream{request: r, store: store, pull: pull, release: func() { stop(); cancel() }}
	if _, err := rs.next(); err != nil {
		rs.release()
		return nil, err
	}
	return rs, nil
}

func (rs *rangeStream) next() (*wire.ExportPage, error) {
	page, err, ok := rs.pull()
	if !ok {
		err = errors.New("the export ended early")
	}
	if err != nil && status.Code(err) != codes.DataLoss {
		err = status.Errorf(codes.Unavailable, "flotilla: no snapshot: range %d on store %v: %s", rs.request.Desc.ID(), rs.store, status.Convert(err).Message())
	}
	return page, err
}

// summarize adds up the ranges' summaries.
func (streams rangeStreams) summarize() (total *wire.ExportSummary, _ error) {
	for _, rs := range streams {
		page, err := rs.next()
		if err != nil {
			return nil, err
		}
		s := page.GetSummary()
		if rs.left = s.GetRows(); total == nil {
			total = s
			continue
		}
		total.Rows, total.Bytes, total.Attached = total.Rows+s.GetRows(), total.Bytes+s.GetBytes(), append(total.Attached, s.GetAttached()...)
	}
	return total, nil
}

// advance moves to the next row, and reports false if there is none.
func (rs *rangeStream) advance() (more bool, err error) {
	if rs.left == 0 {
		return false, nil
	}
	if rs.left--; len(rs.rest) == 0 {
		page, err := rs.next()
		if err != nil {
			return false, err
		}
		rs.rest = page.Rows
	}
	rs.key, rs.value, rs.rest, err = cutRow(rs.rest)
	return true, err
}

// merge passes all rows to visit, in order. summarize must be called first.
func (streams rangeStreams) merge(visit func(key, value []byte) error) error {
	var waiting rangeStreams
	for _, rs := range streams {
		if more, err := rs.advance(); err != nil {
			return err
		} else if more {
			heap.Push(&waiting, rs)
		}
	}
	for len(waiting) > 0 {
		rs := waiting[0]
		if err := visit(rs.key, rs.value); err != nil {
			return err
		}
		switch more, err := rs.advance(); {
		case err != nil:
			return err
		case more:
			heap.Fix(&waiting, 0)
		default:
			heap.Pop(&waiting)
		}
	}
	return nil
}

func (streams rangeStreams) Len() int { return len(streams) }
func (streams rangeStreams) Less(i, j int) bool {
	return bytes.Compare(streams[i].key, streams[j].key) < 0
}
func (streams rangeStreams) Swap(i, j int) { streams[i], streams[j] = streams[j], streams[i] }
func (streams *rangeStreams) Push(rs any)  { *streams = append(*streams, rs.(*rangeStream)) }

func (streams *rangeStreams) Pop() any {
	last := (*streams)[len(*streams)-1]
	*streams = (*streams)[:len(*streams)-1]
	return last
}
