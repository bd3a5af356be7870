package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	// salvageMargin is the room that a salvage leaves: for the copy to grow in steps, and for the journal.
	salvageMargin = 2 * maxGrowth
	// recheckInterval is how often a salvage that waits looks whether the damage has passed.
	recheckInterval = time.Minute
	// searchPauseFactor is how many times longer than a search in vain the pause after it is.
	searchPauseFactor = 100
	// The pause after a copy that failed doubles from the first of these to the second.
	minCopyPause, maxCopyPause = time.Second, 10 * time.Minute
)

var errSalvaged = fmt.Errorf("%w: the file is being salvaged", errBadPage)

// salvager replaces a damaged file with a copy of what can be read in it (K1).
// Until there is room for that it writes nothing, and records are read from the
// file's remains (K2). Only the goroutine that commits may call its methods, but for report.
type salvager struct {
	store *Engine

	running atomic.Bool
	needs   atomic.Int64             // how much more free disk it waits for
	suspect atomic.Pointer[location] // the live record that a read last failed to find

	nextSearch time.Time // no suspect is looked for before this
	examined   time.Time // when the file's remains were found
	retry      time.Time // no copy starts before this
	pause      time.Duration
}

// salvage replaces the file while the store runs, unless the damage has passed.
// The index still knows the records that are lost, so they are mended when they
// are read or scrubbed. If it must wait, its error counts as a full disk.
func (f *flusher) salvage(cause error) error {
	s, sv := f.store, &f.store.salvager
	if f.copy != nil {
		f.copy.err, f.copy = errSalvaged, nil
	}
	if s.file.remains == nil || time.Since(sv.examined) >= recheckInterval {
		sv.running.Store(true)
		defer sv.running.Store(false)
		if guard(s.file.checkUnchanged) == nil && s.file.audit(checkRow) == nil {
			s.log.Warn("the file can be read again, and is left as it is", "file", s.file.path, "cause", cause)
			s.file.setDamage(nil, nil)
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
	f.distrust()
	return nil
}

// report notes a live record that a read could not find. No commit may ever meet the page that hides it.
func (sv *salvager) report(at location) {
	sv.suspect.Store(&at)
	sv.store.flusher.wake.Ring()
}

// checkSuspect returns errBadPage if a salvage would bring back the record last
// reported. If it would not, the file is left alone: the fault may pass (K1).
func (sv *salvager) checkSuspect() error {
	f, at := sv.store.file, sv.suspect.Swap(nil)
	if at == nil || time.Now().Before(sv.nextSearch) {
		return nil
	}
	if guard(func() error {
		value, _ := f.get(stateBucket, at.appendTo(nil))
		return checkRow(at.appendTo(nil), value)
	}) == nil {
		return nil // It has been mended, or only its value is damaged.
	}
	began := time.Now()
	if damage := f.audit(checkRow); damage != nil {
		if found, err := f.scavenge(); err == nil && found.record(*at) != nil {
			f.setDamage(damage, found)
			sv.examined = time.Now()
			sv.store.log.Warn(salvageNotice, "file", f.path, "cause", damage)
			return damage
		}
	}
	// Nothing is flushed during a search, and a client may keep asking for a record that is lost for good.
	sv.nextSearch = time.Now().Add(max(recheckInterval, searchPauseFactor*time.Since(began)))
	return nil
}

const salvageNotice = "copying what is readable to a fresh file"

// examine finds what can be read in the file, which takes no commit from then on.
func (sv *salvager) examine(cause error) (err error) {
	s := sv.store
	if s.file.remains == nil {
		s.log.Warn(salvageNotice, "file", s.file.path, "cause", cause)
	}
	var found *remains
	for range readAttempts {
		if found, err = s.file.scavenge(); !errors.Is(err, errBadPage) {
			break
		}
	}
	if err == nil {
		s.file.setDamage(cause, found)
		sv.examined = time.Now()
	}
	return err
}

// replace puts a copy of the file's remains in its place, if there is room.
func (sv *salvager) replace() error {
	s := sv.store
	found := s.file.remains
	needs := found.room() - s.dir.free(s.disk)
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
		s.log.Warn("the copy of the damaged file failed, and was removed", "error", err)
		sv.pause = min(max(2*sv.pause, minCopyPause), maxCopyPause)
		sv.retry, sv.examined = time.Now().Add(sv.pause), time.Time{}
	}
	if needs <= 0 {
		needs = found.room()
	}
	sv.needs.Store(needs)
	return fmt.Errorf("free %s more on the disk: %w", humanize.IBytes(uint64(needs)), &fs.PathError{Op: "copy", Path: s.file.path, Err: syscall.ENOSPC})
}

// room returns the free disk that replacing the file takes.
func (r *remains) room() int64 {
	room := r.copySize + r.copySize/32 + salvageMargin
	for _, pages := range r.damaged {
		room += int64(len(pages))
	}
	return room
}

func (sv *salvager) copy(found *remains) (err error) {
	s := sv.store
	r, err := newRebuild(s.disk, s.dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.abandon()) }()
	if err := r.fill(s.alive, found.rows); err != nil {
		return err
	}
	if found.doubtful || len(found.damaged) > 0 {
		folder, err := s.dir.keepDamaged(found)
		if err != nil {
			return err
		}
		s.log.Warn("the damaged part of the file was set aside; delete it when it is no longer wanted", "folder", folder)
	}
	return r.replace(s.file)
}
