package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	journalStep = 1 << 20 // files start at this size, and grow by it
	// trailerDelay is how long after the last write the journal adds a trailer: an empty frame. Replay
	// drops a damaged last frame as torn, so the trailer lets it detect damage to a real write.
	trailerDelay = 100 * time.Millisecond
	// fullRetry is the pause before a write that found the disk full is tried again.
	fullRetry = 500 * time.Millisecond
)

// request is one change to the Raft state, or with no op a barrier.
type request struct {
	op      *wire.JournalOp
	entries []*pb.Entry
	sync    bool
	done    func()
}

type segment struct {
	File
	size   int64  // bytes already written and synced, so that a later sync need not update metadata
	newest uint64 // the sequence number of its last frame
}

// journal writes the Raft state of all ranges with one sync for each group of requests. It fills its two files in turn: each change of file
// asks for a checkpoint, which frees the other.
type journal struct {
	engine *Engine

	mu    sync.Mutex
	queue []request // bounded by Raft's limits on what is in flight
	wake  wait.Bell

	durable   atomic.Uint64 // the last sequence number synced
	released  atomic.Uint64 // frames up to here are no longer needed
	busySince atomic.Pointer[time.Time]

	// Only run uses these.
	files  [2]segment
	active int
	offset int64
	buf    []byte
}

// createJournal writes two files that each hold an empty frame.
func createJournal(disk Disk, dir directory, salt uint64) error {
	for _, name := range journalNames {
		f, err := disk.Open(dir.path(name))
		if err != nil {
			return err
		}
		seg := segment{File: f}
		if err = seg.grow(journalStep); err == nil {
			err = seg.put(encodeFrame(nil, salt, 0, nil), 0)
		}
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
	}
	return dir.handle.Sync()
}

// open prepares to write after a replay, and makes what was replayed durable.
func (j *journal) open(files [2][]byte, t journalEnd) error {
	e := j.engine
	j.active, j.offset = t.file, int64(t.offset)
	j.durable.Store(e.raft.sequence)
	for i, name := range journalNames {
		f, err := e.disk.Open(e.dir.path(name))
		if err != nil {
			return err
		}
		j.files[i] = segment{File: f, size: int64(len(files[i])), newest: t.newest[i]}
		if t.torn != nil && t.torn.file == i {
			err = j.files[i].put(make([]byte, frameHeaderSize-sequenceAt), int64(t.torn.offset+sequenceAt))
		} else {
			err = f.Sync()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (j *journal) close() (err error) {
	for _, seg := range j.files {
		if seg.File != nil {
			err = errors.Join(err, seg.Close())
		}
	}
	return err
}

func (seg *segment) put(data []byte, offset int64) error {
	if _, err := seg.WriteAt(data, offset); err != nil {
		return err
	}
	return seg.Sync()
}

// grow fills the file with zeros until it has at least size bytes.
func (seg *segment) grow(size int64) error {
	if size <= seg.size {
		return nil
	}
	size = (size + journalStep - 1) / journalStep * journalStep
	zeros := make([]byte, 32<<10)
	for at := seg.size; at < size; at += int64(len(zeros)) {
		if _, err := seg.WriteAt(zeros[:min(int64(len(zeros)), size-at)], at); err != nil {
			return err
		}
	}
	if err := seg.Sync(); err != nil {
		return err
	}
	seg.size = size
	return nil
}

// submit queues requests, which are then written atomically.
func (j *journal) submit(requests ...request) {
	j.mu.Lock()
	j.queue = append(j.queue, requests...)
	j.mu.Unlock()
	j.wake.Ring()
}

// do makes ops durable and visible, atomically.
func (j *journal) do(ops ...*wire.JournalOp) error { return j.doWithin(context.Background(), ops...) }

// doWithin is do, but stops waiting when ctx ends. The ops are written all the same.
func (j *journal) doWithin(ctx context.Context, ops ...*wire.JournalOp) error {
	done := make(chan struct{})
	requests := slicesx.Map(ops, func(op *wire.JournalOp) request { return request{op: op, sync: true} })
	j.submit(append(requests, request{done: func() { close(done) }})...)
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-j.engine.alive.Done():
		return j.engine.err()
	}
}

func (j *journal) run() {
	trailer := time.NewTimer(trailerDelay)
	defer trailer.Stop()
	var group []request
	for j.engine.alive.Err() == nil {
		select {
		case <-j.wake:
			j.mu.Lock()
			group, j.queue = j.queue, group[:0]
			j.mu.Unlock()
			if mustSync(group) {
				trailer.Reset(trailerDelay)
			}
		case <-trailer.C:
			group = append(group[:0], request{sync: true})
		case <-j.engine.alive.Done():
			return
		}
		if err := j.handle(group); err != nil {
			j.engine.fail(fmt.Errorf("write the journal: %w", err))
		}
		clear(group)
	}
}

func mustSync(group []request) bool {
	return slices.ContainsFunc(group, func(r request) bool { return r.sync })
}

func (j *journal) handle(group []request) error {
	state, sequence := j.engine.raft, j.durable.Load()
	if mustSync(group) {
		sequence++
		j.busySince.Store(new(time.Now()))
		j.buf = encodeFrame(j.buf, state.salt, sequence, group)
		if err := j.write(j.buf, sequence); err != nil {
			return err
		}
		j.busySince.Store(nil)
		if cap(j.buf) > 4*journalStep {
			j.buf = nil
		}
	}
	var err error
	state.mu.Lock()
	for _, r := range group {
		if r.op != nil {
			err = errors.Join(err, state.apply(r.op, r.entries))
		}
	}
	state.sequence = sequence
	state.mu.Unlock()
	if err != nil {
		return err
	}
	j.durable.Store(sequence)
	for _, r := range group {
		if r.done != nil {
			r.done()
		}
	}
	return nil
}

// write makes a frame durable. On a full disk it waits for room.
func (j *journal) write(frame []byte, sequence uint64) error {
	if j.offset >= j.engine.limits.journalFile {
		j.changeFile()
	}
	for warned := false; ; {
		seg, end := &j.files[j.active], j.offset+int64(len(frame))
		err := seg.grow(end + frameHeaderSize)
		if err == nil {
			err = seg.put(frame, j.offset)
		} else if isFull(err) && j.changeFile() {
			continue
		}
		if err == nil {
			seg.newest, j.offset = sequence, end
		}
		if !isFull(err) {
			return err
		}
		if !warned {
			j.engine.log.Warn("the disk is full; Raft writes wait for room", "error", err)
			warned = true
		}
		if !wait.Sleep(j.engine.alive, fullRetry) {
			return j.engine.err()
		}
	}
}

// changeFile moves to the start of the other file, unless that still has frames that are needed. It reports whether it moved.
func (j *journal) changeFile() bool {
	if j.offset == 0 || j.files[1-j.active].newest > j.released.Load() {
		return false
	}
	j.active, j.offset = 1-j.active, 0
	j.engine.flusher.requestCheckpoint()
	return true
}
