package backup

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"iter"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/transport/wire"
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
	// changes have arrived and are not merged yet; missing have not arrived.
	changes []*wire.Change
	missing int64
}

// parts is a heap by next change while it is being merged.
type parts []*part

func (ps parts) release() {
	for _, p := range ps {
		p.release()
	}
}

// hold returns every range, range 1 first, at one revision.
func (s *Service) hold(ctx context.Context) (parts, error) {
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
		r.PageBytes = min(max(pageBudget/int64(len(cut)), minPageBytes), maxPageBytes)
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
	ctx, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(answerPatience, cancel).Stop()
	pages := s.Export(ctx, r)
	if store != s.Store.ID() {
		pages = s.Remote(ctx, store, r)
	}
	pull, stop := iter.Pull2(pages)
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
		if p.missing = s.GetChanges(); total == nil {
			total = s
			continue
		}
		total.Changes, total.Bytes, total.Attached = total.Changes+s.GetChanges(), total.Bytes+s.GetBytes(), append(total.Attached, s.GetAttached()...)
	}
	return total, nil
}

// refill leaves changes empty only if no more are to come.
func (p *part) refill() error {
	for len(p.changes) == 0 && p.missing > 0 {
		page, err := p.next()
		if err != nil {
			return err
		}
		p.changes, p.missing = page.Changes, p.missing-int64(len(page.Changes))
	}
	return nil
}

// merge passes all changes to visit, by revision and op. It follows summarize.
func (ps parts) merge(visit func(*wire.Change) error) error {
	var waiting parts
	for _, p := range ps {
		if err := p.refill(); err != nil {
			return err
		}
		if len(p.changes) > 0 {
			heap.Push(&waiting, p)
		}
	}
	for len(waiting) > 0 {
		p := waiting[0]
		if err := visit(p.changes[0]); err != nil {
			return err
		}
		p.changes = p.changes[1:]
		if err := p.refill(); err != nil {
			return err
		}
		if len(p.changes) == 0 {
			heap.Pop(&waiting)
		} else {
			heap.Fix(&waiting, 0)
		}
	}
	return nil
}

func (ps parts) Len() int      { return len(ps) }
func (ps parts) Swap(i, j int) { ps[i], ps[j] = ps[j], ps[i] }
func (ps *parts) Push(p any)   { *ps = append(*ps, p.(*part)) }

func (ps parts) Less(i, j int) bool {
	a, b := ps[i].changes[0], ps[j].changes[0]
	return cmp.Or(cmp.Compare(a.Kv.ModRevision, b.Kv.ModRevision), cmp.Compare(a.Op, b.Op)) < 0
}

func (ps *parts) Pop() any {
	last := (*ps)[len(*ps)-1]
	*ps = (*ps)[:len(*ps)-1]
	return last
}
