package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// ErrNoChunk means that a chunk's file is missing or damaged.
var ErrNoChunk = errors.New("the staged chunk is missing or damaged")

// maxSpares is about how many chunks the fastest ingest stages between two purges.
const maxSpares = 32

// ChunkStore keeps each chunk in a file of the data directory. A chunk is purged once it is not pinned and no log holds its entry, so it
// lasts as long as a replay or a follower can need it (S4).
type ChunkStore struct {
	engine *Engine
	wake   wait.Bell
	// fileLocks keep a chunk's file from being written and purged at once. They are taken before mu.
	fileLocks [64]ioMutex

	mu    sync.Mutex
	files map[Chunk]*chunkFile
	// spares are the files of the chunks that were purged last, renamed so that no entry names them. Overwriting one costs the file system
	// and the page cache much less than making a new file.
	spares []Chunk
}

// chunkFile is a chunk's file that has been synced.
type chunkFile struct {
	pins int
	// doomed marks a chunk that purge removes unless a log names it. A pin clears it, since the chunk's entry may be appended next.
	doomed bool
	// reusable is false for a file from before the start, which a rescue may have linked into set-aside/.
	reusable bool
}

func newChunkStore(e *Engine) *ChunkStore {
	s := &ChunkStore{engine: e, wake: wait.NewBell(), files: map[Chunk]*chunkFile{}}
	for i := range s.fileLocks {
		s.fileLocks[i] = make(ioMutex, 1)
	}
	return s
}

// Chunks returns the store's staged chunks.
func (e *Engine) Chunks() *ChunkStore { return e.chunks }

// open registers the chunk files on disk. It purges at once those that no log names, since a crash may have torn them.
func (s *ChunkStore) open() error {
	files, err := s.engine.dir.chunkFiles()
	if err != nil {
		return err
	}
	for _, file := range files {
		s.files[chunkOfFile(file)] = &chunkFile{}
	}
	s.purge()
	s.engine.running.Go(s.run)
	return nil
}

func (d directory) chunkFiles() (files []string, _ error) {
	entries, err := os.ReadDir(d.handle.Name())
	for _, entry := range entries {
		if chunkOfFile(entry.Name()).Exists() {
			files = append(files, entry.Name())
		}
	}
	return files, err
}

func (s *ChunkStore) lockFile(c Chunk) (unlock func()) {
	lock := s.fileLocks[c.ID%uint64(len(s.fileLocks))]
	lock.Lock()
	return lock.Unlock
}

// Stage makes a chunk durable and pins it. It returns ErrNoChunk if data is not the chunk's.
func (s *ChunkStore) Stage(c Chunk, data []byte) (unpin func(), _ error) {
	if !c.matches(data) {
		return nil, fmt.Errorf("%v: %w", c, ErrNoChunk)
	}
	if err := s.engine.err(); err != nil {
		return nil, err
	}
	defer s.lockFile(c)()
	if unpin = s.Pin(c); unpin != nil { // Write it again, in case the file is damaged.
		if err := s.write(c, data); err != nil {
			unpin()
			return nil, err
		}
		return unpin, nil
	}
	d := s.engine.dir
	if spares := s.takeSpares(1); len(spares) > 0 {
		if os.Rename(d.path(spares[0].String()), d.path(c.String())) != nil {
			s.remove(spares[0])
		} else if spares[0].Size > c.Size {
			_ = os.Truncate(d.path(c.String()), int64(c.Size)) // Read ignores what follows the chunk.
		}
	}
	if err := s.write(c, data); err != nil {
		s.remove(c)
		return nil, err
	}
	s.mu.Lock()
	s.files[c] = &chunkFile{reusable: true}
	s.mu.Unlock()
	s.wake.Ring()
	return s.Pin(c), nil
}

// takeSpares returns up to n spares, which the caller must rename or remove.
func (s *ChunkStore) takeSpares(n int) (taken []Chunk) {
	s.mu.Lock()
	defer s.mu.Unlock()
	left := max(len(s.spares)-n, 0)
	taken, s.spares = slices.Clone(s.spares[left:]), s.spares[:left]
	return taken
}

// write stores a chunk's file in place. If the file is already sound it gets the same bytes, so a crash cannot damage it.
func (s *ChunkStore) write(c Chunk, data []byte) error {
	e := s.engine
	f, err := e.disk.Open(e.dir.path(c.String()))
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(data, 0); err == nil {
		if err = errors.Join(f.Sync(), e.dir.handle.Sync()); err != nil {
			e.fail(fmt.Errorf("sync %v: %w", c, err))
		}
	}
	return errors.Join(err, f.Close())
}

// Pin keeps a chunk until unpin is called. It returns nil if the store lacks the chunk, and never waits for the disk.
func (s *ChunkStore) Pin(c Chunk) (unpin func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	file := s.files[c]
	if file == nil {
		return nil
	}
	file.pins, file.doomed = file.pins+1, false
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		file.pins--
	})
}

// pinUntil pins the chunks of entries that are on their way to a log. It returns done, extended to unpin them.
func (s *ChunkStore) pinUntil(entries []*pb.Entry, done func()) func() {
	for _, e := range entries {
		c, _ := ChunkOf(e)
		if !c.Exists() {
			continue
		}
		if unpin, next := s.Pin(c), done; unpin != nil {
			done = func() {
				if unpin(); next != nil {
					next()
				}
			}
		}
	}
	return done
}

// Read returns a chunk's data, checked (S5). ErrNoChunk means that this store has no sound copy; any other error may be transient.
func (s *ChunkStore) Read(c Chunk) ([]byte, error) {
	data, err := readFile(s.engine.dir.path(c.String()))
	data = data[:min(len(data), int(c.Size))]
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EIO) || err == nil && !c.matches(data) {
		return nil, fmt.Errorf("%v: %w", c, ErrNoChunk)
	}
	return data, err
}

// SetAside keeps what is left of a damaged chunk whose loss an operator has accepted (K1).
func (s *ChunkStore) SetAside(c Chunk) error {
	d := s.engine.dir
	if size, err := d.size(c.String()); size < 0 || err != nil {
		return err
	}
	_, err := d.setAside(damagedPrefix, func(folder string) error { return d.transfer(os.Rename, folder, c.String()) })
	return err
}

// bytes returns the size of all chunks.
func (s *ChunkStore) bytes() (bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.files {
		bytes += int64(c.Size)
	}
	for _, c := range s.spares {
		bytes += int64(c.Size)
	}
	return bytes
}

// run purges once every flush interval, and sleeps while there are no chunks.
func (s *ChunkStore) run() {
	e := s.engine
	for {
		for s.bytes() > 0 && wait.Sleep(e.alive, e.limits.flushDelay) {
			s.purge()
		}
		select {
		case <-s.wake:
		case <-e.alive.Done():
			return
		}
	}
}

// purge removes the spares that were not reused. Then it removes, or keeps as spares, the chunks that are neither pinned nor in a log.
func (s *ChunkStore) purge() {
	for _, spare := range s.takeSpares(maxSpares) {
		s.remove(spare)
	}
	unused := map[Chunk]bool{}
	s.mu.Lock()
	for c, file := range s.files {
		if file.doomed = file.pins == 0; file.doomed {
			unused[c] = true
		}
	}
	s.mu.Unlock()
	// The logs are read after the pins. A chunk is pinned until its entry is in a log, so this order misses none in use.
	s.engine.raft.eachChunk(func(c Chunk) { delete(unused, c) })
	for c := range unused {
		s.endIfDoomed(c)
	}
}

func (s *ChunkStore) endIfDoomed(c Chunk) {
	defer s.lockFile(c)()
	s.mu.Lock()
	file := s.files[c]
	if file == nil || !file.doomed {
		s.mu.Unlock()
		return
	}
	delete(s.files, c)
	reuse := file.reusable && len(s.spares) < maxSpares
	s.mu.Unlock()
	d, spare := s.engine.dir, Chunk{ID: randomID(), Size: c.Size}
	if !reuse || os.Rename(d.path(c.String()), d.path(spare.String())) != nil {
		s.remove(c)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spares = append(s.spares, spare)
}

func (s *ChunkStore) remove(c Chunk) {
	if err := s.engine.dir.remove(c.String()); err != nil {
		s.engine.log.Warn("cannot remove a staged chunk; the next start tries again", "error", err)
	}
}

// eachChunk visits the chunks of the entries in all logs.
func (r *raftState) eachChunk(visit func(Chunk)) {
	r.mu.Lock()
	logs := slices.Collect(maps.Values(r.logs))
	r.mu.Unlock()
	for _, l := range logs {
		l.mu.RLock()
		for i := 0; i < len(l.slots) && l.slots[i].chunkStart < l.slots[len(l.slots)-1].chunkEnd(); i++ {
			if c, _ := ChunkOf(l.slots[i].entry); c.Exists() {
				visit(c)
			}
		}
		l.mu.RUnlock()
	}
}

// SuspendForChunk is UnreadableError.Suspend for a replica that lacks the chunk of the entry at index.
func (r *Replica) SuspendForChunk(c Chunk, index uint64) error {
	reason := fmt.Sprintf("it cannot apply entry %d, because the imported keys in its file %v are missing or damaged", index, c)
	r.suspended.CompareAndSwap(nil, &Suspension{Need: ToApply, Chunk: c, Index: index, reason: reason})
	return fmt.Errorf("%w: %s", ErrQuarantined, reason)
}
