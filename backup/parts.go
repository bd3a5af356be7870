package backup

import (
	"bytes"
	"container/heap"
	"context"
	"errors"
	"iter"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// holdPatience is how long a backup tries to hold all the ranges at one revision.
	holdPatience = 10 * time.Second
	holdPause    = 50 * time.Millisecond
	// answerPatience is how long one replica may take to say that it holds its part.
	answerPatience = 2 * catchUpPatience
	// The ranges' pages share pageBudget, within these bounds.
	pageBudget, minPageBytes, maxPageBytes = 16 << 20, 16 << 10, 1 << 20
)

// part is one range of a backup, held by some replica.
type part struct {
	request *wire.ExportRequest
	store   wire.StoreID
	pull    func() (*wire.ExportPage, error, bool)
	release func()
	// key and value are the row to merge next. rest has arrived, and follows it.
	key, value, rest []byte
	// left counts the rows after that one, arrived or not.
	left int64
}

// parts is a heap by next row while it is being merged.
type parts []*part

func (ps parts) release() {
	for _, p := range ps {
		p.release()
	}
}

// hold returns every range, range 1 first. If the cluster cannot provide them, this node does.
func (s *Service) hold(ctx context.Context) (parts, error) {
	held, err := s.holdLatest(ctx)
	if status.Code(err) == codes.Unavailable && ctx.Err() == nil {
		return s.holdOwn(ctx)
	}
	return held, err
}

// holdLatest returns every range at one revision, which follows all acknowledged writes.
func (s *Service) holdLatest(ctx context.Context) (parts, error) {
	for began := time.Now(); ; {
		cut, err := s.Cut(ctx)
		if err != nil {
			return nil, err
		}
		held, err := s.holdCut(ctx, cut)
		if err == nil || time.Since(began) > holdPatience {
			return held, err
		}
		if !wait.Sleep(ctx, holdPause) {
			return nil, ctx.Err()
		}
	}
}

func (s *Service) holdCut(ctx context.Context, cut []*wire.ExportRequest) (held parts, _ error) {
	failed := map[wire.StoreID]bool{}
	for _, r := range cut {
		r.PageBytes = pageBytes(len(cut))
		var p *part
		var err error
		for _, store := range preference(r.Desc, s.Store.ID(), failed) {
			if p, err = s.holdOn(ctx, store, r); err == nil {
				break
			}
			failed[store] = true
		}
		if p == nil {
			held.release()
			return nil, err
		}
		held = append(held, p)
	}
	return held, nil
}

func pageBytes(ranges int) int64 {
	return min(max(pageBudget/int64(ranges), minPageBytes), maxPageBytes)
}

// preference orders a range's stores: this one first, and those that have failed last.
func preference(desc *wire.Descriptor, self wire.StoreID, failed map[wire.StoreID]bool) []wire.StoreID {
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
	return append(append(first, middle...), last...)
}

func (s *Service) holdOn(ctx context.Context, store wire.StoreID, r *wire.ExportRequest) (*part, error) {
	return holdPart(ctx, store, r, func(ctx context.Context) Pages {
		if store == s.Store.ID() {
			return s.Export(ctx, r)
		}
		return s.Remote(ctx, store, r)
	})
}

func holdPart(ctx context.Context, store wire.StoreID, r *wire.ExportRequest, export func(context.Context) Pages) (*part, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(answerPatience, cancel).Stop()
	pull, stop := iter.Pull2(export(ctx))
	p := &part{request: r, store: store, pull: pull, release: func() { stop(); cancel() }}
	if _, err := p.next(); err != nil {
		p.release()
		return nil, err
	}
	return p, nil
}

func (p *part) next() (*wire.ExportPage, error) {
	page, err, ok := p.pull()
	if !ok {
		err = errors.New("the export ended early")
	}
	if err != nil && status.Code(err) != codes.DataLoss {
		err = status.Errorf(codes.Unavailable, "flotilla: no snapshot: range %d on store %v: %s", p.request.Desc.ID(), p.store, status.Convert(err).Message())
	}
	return page, err
}

// summarize adds up the ranges' summaries.
func (ps parts) summarize() (total *wire.ExportSummary, _ error) {
	for _, p := range ps {
		page, err := p.next()
		if err != nil {
			return nil, err
		}
		s := page.GetSummary()
		if p.left = s.GetRows(); total == nil {
			total = s
			continue
		}
		total.Rows, total.Bytes, total.Attached = total.Rows+s.GetRows(), total.Bytes+s.GetBytes(), append(total.Attached, s.GetAttached()...)
	}
	return total, nil
}

// advance moves to the next row, and reports false if there is none.
func (p *part) advance() (more bool, err error) {
	if p.left == 0 {
		return false, nil
	}
	if p.left--; len(p.rest) == 0 {
		page, err := p.next()
		if err != nil {
			return false, err
		}
		p.rest = page.Rows
	}
	p.key, p.value, p.rest, err = cutRow(p.rest)
	return true, err
}

// merge passes all rows to visit, in order. It follows summarize.
func (ps parts) merge(visit func(key, value []byte) error) error {
	var waiting parts
	for _, p := range ps {
		if more, err := p.advance(); err != nil {
			return err
		} else if more {
			heap.Push(&waiting, p)
		}
	}
	for len(waiting) > 0 {
		p := waiting[0]
		if err := visit(p.key, p.value); err != nil {
			return err
		}
		switch more, err := p.advance(); {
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

func (ps parts) Len() int           { return len(ps) }
func (ps parts) Less(i, j int) bool { return bytes.Compare(ps[i].key, ps[j].key) < 0 }
func (ps parts) Swap(i, j int)      { ps[i], ps[j] = ps[j], ps[i] }
func (ps *parts) Push(p any)        { *ps = append(*ps, p.(*part)) }

func (ps *parts) Pop() any {
	last := (*ps)[len(*ps)-1]
	*ps = (*ps)[:len(*ps)-1]
	return last
}
