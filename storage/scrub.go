package storage

import (
	"bytes"
	"context"
	"errors"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

// scanPartBytes is how much of the file a scan reads before it lets a commit through.
const scanPartBytes = 1 << 20

// scanRows checks and visits the rows whose prefix is in [from, to), while the store runs. If it meets a damaged page, or a row that fails
// check, it has the file salvaged, and goes on. visit must neither block nor keep its arguments. between, if set, is called after each part
// with the part's size, and may block.
func (e *Engine) scanRows(ctx context.Context, from, to byte, check visitor, between func(bytes int) error, visit func(key, value []byte)) error {
	for next, failures := diskKey(from), 0; next != nil; {
		size, err := e.file.scanPart(&next, to, check, visit)
		if errors.Is(err, errBadPage) && failures < readAttempts {
			err, failures = e.flusher.salvageNow(err), failures+1
		} else if failures = 0; err == nil && between != nil {
			err = between(size)
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// scanPart visits some rows, starting at *next. It leaves there the key to go on from, even after an error, or nil at the end.
func (f *file) scanPart(next *[]byte, to byte, check visitor, visit func(key, value []byte)) (size int, err error) {
	f.commitMu.RLock()
	defer f.commitMu.RUnlock()
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.mapping == nil {
		return 0, ErrClosed
	}
	from, finished := bytes.Clone(*next), true
	row := func(key, value []byte) error {
		if finished = key[0] >= to; finished || size >= scanPartBytes {
			return errStop
		}
		if err := check(key, value); err != nil {
			return err
		}
		visit(key, value)
		*next, size, finished = append(append((*next)[:0], key...), 0), size+int(rowSize(key, value)), true
		return nil
	}
	if f.salvaged == nil {
		err = f.scan(from, nil, row)
	} else {
		err = guard(func() error {
			for w := range f.salvaged.rows.from(from) {
				if err := row(w.key, w.value); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err != nil && !errors.Is(err, errStop) {
		return size, err
	}
	if finished {
		*next = nil
	}
	return size, nil
}

// Scrub checks every page of the store's file and of the indexes, which a start does not (I1), and
// repairs what it can. It reads the records in file order, and returns the revisions at which some may
// be damaged or missing. It calls pace, which may wait, with the number of bytes that it has read since the last call.
func (e *Engine) Scrub(ctx context.Context, pace func(bytes int) error) (*Suspects, error) {
	sums := newRevisionSums(e.Replicas())
	err := e.scanRows(ctx, 0, versionPrefix+1, newCorrector().checkScrubbedRow, pace, func(key, value []byte) {
		if key[0] != versionPrefix {
			return
		}
		// A value that the disk cannot read needs a repair of its record, and no salvage.
		_ = guard(func() error {
			if r := Record(value); r.intact() {
				sums.addSound(r.version())
			}
			return nil
		})
	})
	if err == nil {
		err = e.checkIndexes(ctx, pace)
	}
	if err == nil {
		err = e.addIndexed(sums, pace)
	}
	if err != nil {
		return nil, err
	}
	return sums.suspects(), nil
}

// checkScrubbedRow is checkStoredRow, but accepts a damaged record that a salvage could only drop: it may be the only copy, and the fault
// may be transient (K1). Scrub still finds that record missing, by comparing with the index.
func (c *corrector) checkScrubbedRow(key, value []byte) error {
	err := checkStoredRow(key, value)
	if err != nil && len(key) == locationSize && holdsRecord(key) {
		if _, correctable := c.correctRow(key, value); !correctable {
			return nil
		}
	}
	return err
}

// paceEach returns a function to call for each thing read, which calls pace once for many.
func paceEach(pace func(bytes int) error, typicalBytes int) func() error {
	const bytesAtOnce = 256 << 10
	read := 0
	return func() error {
		if read += typicalBytes; read < bytesAtOnce {
			return nil
		}
		read = 0
		return pace(bytesAtOnce)
	}
}

func (e *Engine) checkIndexes(ctx context.Context, pace func(bytes int) error) error {
	const typicalPage = 256
	views, p := e.pinLatest()
	defer e.unpin(p)
	pacePage := paceEach(pace, typicalPage)
	for _, v := range views {
		for _, tree := range v.trees() {
			err := tree.Check(pacePage, func(mst.Damage) error { return mst.ErrDamaged })
			if errors.Is(err, mst.ErrDamaged) {
				return e.repairIndexes(ctx)
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}

// addIndexed gives sums every KV version that the replicas hold at one moment, so that a split hides none.
func (e *Engine) addIndexed(sums *revisionSums, pace func(bytes int) error) error {
	views, p := e.pinLatest()
	defer e.unpin(p)
	const versionCost = 8 // Small, since checkIndexes has just read these pages and charged for them.
	paceVersion := paceEach(pace, versionCost)
	for _, view := range views {
		err := view.keys.Ascend(KVPrefix, kvEnd, func(it mst.Item) error {
			return it.All(func(v mst.Version) error { sums.addIndexed(v); return paceVersion() })
		})
		if err != nil {
			return err
		}
	}
	return nil
}
