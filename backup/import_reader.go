package backup

import (
	"context"
	"io"
)

// batchReader cuts a listing into sorted batches. It runs on its own goroutine, so that an import can end while its input is idle.
type batchReader struct {
	dropLeases bool
	batches    chan *batch
	// partial and err are set before batches is closed.
	partial bool
	err     error
}

func (r *batchReader) run(ctx context.Context, in io.Reader) {
	defer close(r.batches)
	b := &batch{}
	flush := func() {
		b.sort()
		select {
		case r.batches <- b:
		case <-ctx.Done():
		}
		b = &batch{}
	}
	r.partial, r.err = readListing(in, func(e entry) error {
		if r.dropLeases {
			e.lease = 0
		}
		if b.full = !b.fits(e); b.full {
			flush()
		}
		b.add(e)
		return ctx.Err()
	})
	if r.err == nil {
		flush()
		r.err = ctx.Err()
	}
}

// next returns nil after the last batch, or with an error.
func (r *batchReader) next(ctx context.Context) (*batch, error) {
	select {
	case b, ok := <-r.batches:
		if !ok {
			return nil, r.err
		}
		return b, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
