package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

const (
	// salvageMargin is the room that a salvage leaves: for the copy to grow in steps, and for the journal.
	salvageMargin = 2 * maxGrowth
	// recheckInterval is how often a salvage that waits for room checks whether the damage was transient.
	recheckInterval = time.Minute
	// After a search that finds nothing, the pause is searchPauseFactor times as long as the search took.
	searchPauseFactor = 100
	// The pause after a copy that failed doubles from the first of these to the second.
	minCopyPause, maxCopyPause = time.Second, 10 * time.Minute
)

var errSalvaging = fmt.Errorf("%w: the file is being salvaged", errBadPage)

// salvager replaces a damaged file with a copy of its readable rows (K1). Until there is room for
// the copy it writes nothing, and reads are served from the salvageResult (K2). Except for report and
// AwaitSalvage, only the goroutine that commits may call its methods.
type salvager struct {
	engine *Engine

	running atomic.Bool
	needs   atomic.Int64             // how much more free disk it waits for
	suspect atomic.Pointer[location] // the live record that a read last failed to find
	checked wait.Signal              // raised when a suspect has been dealt with

	nextSearch time.Time // checkSuspect does not search before this
	examined   time.Time // when the file was last scanned
	retry      time.Time // no copy starts before this
	pause      time.Duration
}

// salvage replaces the file while the engine runs, unless the damage was transient. The index
// still lists any lost records, so a read or a scrub repairs them. If it must wait for room, its
// error satisfies isFull.
func (f *flusher) salvage(cause error) error {
	e, sv := f.engine, &f.engine.salvager
	if f.copy != nil {
		f.copy.err, f.copy = errSalvaging, nil
	}
	if e.file.salvaged == nil || time.Since(sv.examined) >= recheckInterval {
		sv.running.Store(true)
		defer sv.running.Store(false)
		if guard(e.file.checkUnchanged) == nil && e.file.audit(checkStoredRow) == nil {
			e.log.Warn("the file can be read again, and is left as it is", "file", e.file.path, "cause", cause)
			e.file.setDamage(nil, nil)
			sv.needs.Store(0)
			return nil
		}
		if err := sv.examine(cause); err != nil {
			return err
		}
	}
	if err := sv.replace(); err != nil {
		return err
	}
	f.rewriteAll()
	return nil
}

// salvageNow salvages the file after a reader has met damage. A lack of room is no error: reads then use the rows that were found.
func (f *flusher) salvageNow(cause error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if file := f.engine.file; file.damage == nil {
		file.damage = cause
	}
	if err := f.flush(f.engine.limits.grace); !isFull(err) {
		return err
	}
	return nil
}

// report notes a live record that a read could not find. Commits might never touch the damaged
// page, so reads must be able to start a salvage too.
func (sv *salvager) report(at location) {
	sv.suspect.Store(&at)
	sv.engine.flusher.wake.Ring()
}

// AwaitSalvage is Record, but first has the file searched if the record is missing. A start checks no pages (I1), so a read may be the
// first to meet a damaged one, whose records a salvage can still find (K1).
func (v *View) AwaitSalvage(ctx context.Context, key string, version mst.Version) (Record, error) {
	e := v.replica.engine
	// Wait twice, since a check that is already under way may be for another record.
	for range 2 {
		checked := e.salvager.checked.Next()
		if r, err := v.Record(key, version); !errors.Is(err, ErrDamaged) {
			return r, err
		}
		e.flusher.urgent.Ring()
		select {
		case <-checked:
		case <-e.alive.Done():
		case <-ctx.Done():
		}
	}
	return v.Record(key, version)
}

// checkSuspect returns errBadPage if a salvage would bring back the record last reported. If it would not, the file is left alone, since
// the fault may be transient (K1).
func (sv *salvager) checkSuspect() error {
	f, at := sv.engine.file, sv.suspect.Swap(nil)
	if at == nil {
		return nil
	}
	defer sv.checked.Raise()
	if time.Now().Before(sv.nextSearch) {
		return nil
	}
	if guard(func() error {
		value, _ := f.get(stateBucket, at.appendTo(nil))
		return checkRow(at.appendTo(nil), value)
	}) == nil {
		return nil // It has been repaired, or only its value is damaged.
	}
	began := time.Now()
	if damage := f.audit(checkStoredRow); damage != nil {
		if found, err := f.salvageScan(); err == nil && found.record(*at) != nil {
			f.setDamage(damage, found)
			sv.examined = time.Now()
			sv.engine.log.Warn(salvageNotice, "file", f.path, "cause", damage)
			return damage
		}
	}
	// Pause between searches. Each blocks flushes, and a client that keeps reading a lost record would start one after another.
	sv.nextSearch = time.Now().Add(max(recheckInterval, searchPauseFactor*time.Since(began)))
	return nil
}

const salvageNotice = "copying what is readable to a fresh file"

// examine scans the file for readable rows. From then on, commits to it fail.
func (sv *salvager) examine(cause error) (err error) {
	e := sv.engine
	if e.file.salvaged == nil {
		e.log.Warn(salvageNotice, "file", e.file.path, "cause", cause)
	}
	var found *salvageResult
	for range readAttempts {
		if found, err = e.file.salvageScan(); !errors.Is(err, errBadPage) {
			break
		}
	}
	if err == nil {
		e.file.setDamage(cause, found)
		sv.examined = time.Now()
	}
	return err
}

// replace replaces the file with a copy of the salvaged rows, if there is room.
func (sv *salvager) replace() error {
	e := sv.engine
	found := e.file.salvaged
	needs := found.room() - e.dir.free(e.disk)
	if needs <= 0 && !time.Now().Before(sv.retry) {
		sv.running.Store(true)
		defer sv.running.Store(false)
		err := sv.copy(found)
		if !isFull(err) && !errors.Is(err, errBadPage) {
			sv.needs.Store(0)
			sv.pause = 0
			return err
		}
		// The file system had less room than it said, or one more page has gone bad.
		e.log.Warn("the copy of the damaged file failed, and was removed", "error", err)
		sv.pause = min(max(2*sv.pause, minCopyPause), maxCopyPause)
		sv.retry, sv.examined = time.Now().Add(sv.pause), time.Time{}
	}
	if needs <= 0 {
		needs = found.room()
	}
	sv.needs.Store(needs)
	return fmt.Errorf("free %s more on the disk: %w", humanize.IBytes(uint64(needs)), &fs.PathError{Op: "copy", Path: e.file.path, Err: syscall.ENOSPC})
}

// room returns the free disk that replacing the file takes.
func (r *salvageResult) room() int64 {
	room := r.copySize + r.copySize/32 + salvageMargin
	for _, pages := range r.damaged {
		room += int64(len(pages))
	}
	return room
}

func (sv *salvager) copy(found *salvageResult) (err error) {
	e := sv.engine
	r, err := newFileCopy(e.disk, e.dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.abandon()) }()
	if err := r.fill(e.alive, found.rows.from(nil)); err != nil {
		return err
	}
	if found.uncertain || len(found.damaged) > 0 {
		folder, err := e.dir.keepDamaged(found)
		if err != nil {
			return err
		}
		e.log.Warn("the damaged part of the file was set aside; delete it when it is no longer wanted", "folder", folder)
	}
	if err := r.replace(e.file); err != nil {
		return err
	}
	e.scrubDue.note()
	if !found.addsUp { // Look for strays: delete lists may have been lost, or removed records brought back.
		e.collector.hasStrays.Store(true)
		e.collector.wake.Ring()
	}
	return nil
}
