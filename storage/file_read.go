package storage

import (
	"bytes"
	"sync/atomic"
)

// lookUp runs find on the newest commit, under guard. It does not block commits, so one may reuse a page that find is reading. find must
// therefore check what it copies; if it fails and there has been a commit, it runs again. The only error is ErrClosed. The caller holds
// f.mu for reading.
func (f *file) lookUp(find func(snapshot) bool) error {
	if f.mapping == nil {
		return ErrClosed
	}
	for s := f.newest.Load(); s != nil; {
		found := false
		// A damaged page is reported as a row that was not found.
		_ = guard(func() error { found = find(*s); return nil })
		if newest := f.newest.Load(); !found && newest != s {
			s = newest
		} else {
			break
		}
	}
	return nil
}

// record returns a checked copy of a record of known size, in buffer if it fits,
// or nil if that is missing or damaged. Its only error is ErrClosed.
func (f *file) record(buffer []byte, at location, size uint32) (r Record, _ error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	err := f.lookUp(func(s snapshot) bool {
		var key [locationSize]byte
		if value, _ := s.get(stateBucket, at.appendTo(key[:0])); len(value) == int(size) {
			if copied := Record(append(buffer[:0], value...)); copied.is(at.digest) {
				r = copied
			}
		}
		return r != nil
	})
	if r == nil && f.salvaged != nil {
		r = f.salvaged.record(at)
	}
	return r, err
}

// damagedRecord returns a copy of a record whose header is intact, or nil.
func (f *file) damagedRecord(at location) (r Record) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	_ = f.lookUp(func(s snapshot) bool { // ErrClosed leaves r nil.
		key := at.appendTo(nil)
		value, _ := s.get(stateBucket, key)
		if value = bytes.Clone(value); checkRow(key, value) == nil {
			r = value
		}
		return r != nil
	})
	return r
}

// row returns a copy of the body of a checksummed row of the state bucket, or nil if that is missing or damaged. Its only error is ErrClosed.
func (f *file) row(key []byte) (body []byte, _ error) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	err := f.lookUp(func(s snapshot) (ok bool) {
		value, _ := s.get(stateBucket, key)
		body, ok = verifyRow(key, bytes.Clone(value))
		return ok
	})
	if body == nil && f.salvaged != nil {
		body, _ = verifyRow(key, f.salvaged.value(key))
	}
	return body, err
}

// residentPages is how many pages are taken to stay in memory once they have been read.
const residentPages = 1 << 30 / pageSize

// residency remembers which pages of a mapping were read lately. A page fault blocks its thread without telling Go's scheduler, so any
// other page is first read by a system call, during which other goroutines can run.
type residency struct {
	read  []atomic.Uint64
	count atomic.Int64
}

func newResidency(mapping []byte) *residency {
	return &residency{read: make([]atomic.Uint64, len(mapping)/pageSize/64+1)}
}

// access says whether the pages next to one will be wanted too.
type access bool

const (
	randomAccess     access = false
	sequentialAccess access = true
)

// load brings a page of the snapshot into memory, if it may not be there.
func (s snapshot) load(id uint64, how access) {
	r := s.resident
	if r == nil || id >= uint64(len(s.data)/pageSize) || r.read[id/64].Load()&(1<<(id%64)) != 0 {
		return
	}
	populate(s.data[id*pageSize:][:pageSize], how)
	if r.count.Add(1)%residentPages == 0 {
		for i := range r.read {
			r.read[i].Store(0)
		}
	}
	r.read[id/64].Or(1 << (id % 64))
}
