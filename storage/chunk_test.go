package storage_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// chunkKeys is a chunk of several sectors: keys, with spaces between them.
var chunkKeys = []byte(strings.Join(numbered(strings.Repeat("k", 100), 30), " "))

func chunkEntry(index, term uint64, c storage.Chunk) *pb.Entry {
	return entry(index, term, string(c.EntryPrefix())+"ingest")
}

// logChunk stages chunkKeys, and logs their entry.
func (n *node) logChunk(r *storage.Replica) (storage.Chunk, error) {
	c := storage.NewChunk(chunkKeys)
	unpin, err := n.Chunks().Stage(c, chunkKeys)
	if err != nil {
		return c, err
	}
	defer unpin()
	n.PurgeChunks()
	return c, n.wait(r, nil, chunkEntry(r.LastIndex()+1, r.HardState().GetTerm(), c))
}

// replay applies the unapplied entries from their chunks, and releases them.
func (n *node) replay(r *storage.Replica) error {
	for index := r.View().State().AppliedIndex + 1; index <= r.LastIndex(); index++ {
		e := must.Get(r.Entries(index, index+1, 0))[0]
		c, _ := storage.ChunkOf(e)
		data, err := n.Chunks().Read(c)
		if err != nil {
			return err
		}
		r.Append(hardState(e.GetTerm(), 0, index), nil, nil)
		b := r.Begin()
		b.Advance(index, e.GetTerm())
		for op, key := range strings.Fields(string(data)) {
			appendVersion(b, key, int64(index), op)
		}
		if _, err := b.Commit(ctx); err != nil {
			return err
		}
	}
	r.Truncate(r.LastIndex())
	for range 2 {
		n.PurgeChunks()
		if err := n.FlushOnce(); err != nil {
			return err
		}
	}
	n.PurgeChunks()
	return nil
}

// leaveSpare purges a chunk that is larger than chunkKeys.
func (n *node) leaveSpare() {
	data := bytes.Repeat([]byte("spare"), len(chunkKeys))
	must.Get(n.Chunks().Stage(storage.NewChunk(data), data))()
	n.PurgeChunks()
}

func chunkFiles(dir string) int { return len(must.Get(filepath.Glob(filepath.Join(dir, "chunk.*")))) }

// TestCrashAtEveryStepOfAnIngest guards I6 and S4: wherever the power fails, and even if bbolt then falls
// back one commit, a logged entry replays to the same state, and no chunk is left over.
func TestCrashAtEveryStepOfAnIngest(t *testing.T) {
	t.Parallel()
	whole, r := bootstrapped(t, storage.OpenSmall)
	must.Succeed(t, whole.Close())
	start, before := stopped(t, nil, whole.dir).dir, r.View().Tree().Root()
	whole.restart()
	r = whole.Replica(1)
	must.Get(whole.logChunk(r))
	must.Succeed(t, whole.replay(r))
	after := r.View().Tree().Root()

	for cut, finished := 0, false; !finished; cut++ {
		n := stopped(t, storage.OpenSmall, start)
		must.Succeed(t, n.start(&storagetest.Disk{Tear: rand.New(rand.NewPCG(6, uint64(cut)))}))
		must.Succeed(t, n.FlushOnce())
		n.leaveSpare()
		n.disk.CutPowerAfter(cut)
		_, err := n.logChunk(n.Replica(1))
		acknowledged := err == nil
		if finished = acknowledged && n.replay(n.Replica(1)) == nil; !finished && !n.disk.Failed() {
			t.Fatalf("cut %d: the ingest failed with the power on", cut)
		}
		n.crash()
		fallen := stopped(t, storage.OpenSmall, n.dir)
		fallen.loseNewestCommit()
		for _, n := range []*node{n, fallen} {
			n.restart()
			r := n.Replica(1)
			must.Succeed(t, n.replay(r))
			if got := r.View().Tree().Root(); got != after && (acknowledged || got != before) {
				t.Fatalf("cut %d: recovered to %v; want %v, or %v if not acknowledged", cut, got, after, before)
			}
			wantEqual(t, "chunks left", chunkFiles(n.dir), 0)
			n.wantSound()
		}
	}
}

// TestChunksLastAsLongAsTheirEntries guards I6: a chunk that is abandoned is purged, and one that may be needed is not.
func TestChunksLastAsLongAsTheirEntries(t *testing.T) {
	t.Parallel()
	n, _ := bootstrapped(t, storage.OpenUnhurried)
	want := func(when string, files int) {
		t.Helper()
		n.PurgeChunks()
		n.PurgeChunks() // This one removes the spares.
		wantEqual(t, "chunks "+when, chunkFiles(n.dir), files)
		wantEqual(t, "their bytes "+when, n.Usage().Chunks, int64(files*len(chunkKeys)))
	}
	c := storage.NewChunk(chunkKeys)
	unpin := must.Get(n.Chunks().Stage(c, chunkKeys))
	want("while pinned", 1)
	unpin()
	want("with no entry", 0)
	wantEqual(t, "a purged chunk can be pinned", n.Chunks().Pin(c) != nil, false)

	must.Get(n.Chunks().Stage(c, chunkKeys))
	n.restart()
	r := n.Replica(1)
	wantEqual(t, "chunks with no entry after a start", chunkFiles(n.dir), 0)

	unpin = must.Get(n.Chunks().Stage(c, chunkKeys))
	resume := n.disk.Stall()
	r.Append(nil, []*pb.Entry{chunkEntry(wire.InitialIndex+1, wire.InitialTerm, c)}, nil)
	unpin()
	n.PurgeChunks()
	resume()
	must.Succeed(t, n.wait(r, nil))
	want("once logged", 1)
	if u := n.Usage(); u.Pending < int64(c.Size) || u.Log >= int64(c.Size) {
		t.Fatalf("the chunk must count as pending, and not as log: %+v", u)
	}
	n.restart()
	r = n.Replica(1)
	want("in the log after a start", 1)
	must.Succeed(t, n.wait(r, hardState(wire.InitialTerm+1, 0, 0), entry(wire.InitialIndex+1, wire.InitialTerm+1, "a new leader's")))
	want("whose entry was replaced", 0)

	must.Get(n.logChunk(r))
	must.Succeed(t, r.Discard())
	want("of a deleted replica", 0)
}

// TestDamagedChunkIsNeverReadAndNeverDestroyed guards S5 and K1.
func TestDamagedChunkIsNeverReadAndNeverDestroyed(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	c := must.Get(n.logChunk(r))
	read := func() error { _, err := n.Chunks().Read(c); return err }
	n.edit(c.String(), func(data []byte) { data[1000]++ })
	wantError(t, read(), storage.ErrNoChunk)
	_, err := n.Chunks().Stage(c, bytes.ToUpper(chunkKeys))
	wantError(t, err, storage.ErrNoChunk)
	must.Get(n.Chunks().Stage(c, chunkKeys))()
	must.Succeed(t, errors.Join(read(), n.Defragment(ctx), read(), n.Close()))

	moved := stopped(t, nil, n.dir).dir
	wantEqual(t, "chunks set aside with their store", chunkFiles(must.Get(storage.SetAside(moved))), 1)
	wantEqual(t, "chunks left behind", chunkFiles(moved), 0)

	n.restart()
	must.Succeed(t, os.Truncate(filepath.Join(n.dir, c.String()), 10))
	wantError(t, read(), storage.ErrNoChunk)
	must.Succeed(t, n.Chunks().SetAside(c))
	wantEqual(t, "damaged chunks set aside", chunkFiles(filepath.Join(n.dir, "set-aside", "damaged-*")), 1)
	wantError(t, read(), storage.ErrNoChunk)
}

func TestPurgedChunksFileIsReused(t *testing.T) {
	t.Parallel()
	n, _ := bootstrapped(t, storage.OpenUnhurried)
	n.leaveSpare()
	spare := must.Get(os.Stat(must.Get(filepath.Glob(filepath.Join(n.dir, "chunk.*")))[0]))
	c := storage.NewChunk(chunkKeys)
	must.Get(n.Chunks().Stage(c, chunkKeys))
	file := must.Get(os.Stat(filepath.Join(n.dir, c.String())))
	wantEqual(t, "the file is the spare", os.SameFile(file, spare), true)
	wantEqual(t, "its size", file.Size(), int64(c.Size))
	wantEqual(t, "its data", string(must.Get(n.Chunks().Read(c))), string(chunkKeys))
}

func TestFullDiskRefusesAChunk(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	n.disk.SetFull(true)
	_, err := n.logChunk(r)
	wantError(t, err, syscall.ENOSPC)
	wantEqual(t, "chunks left", chunkFiles(n.dir), 0)
	n.disk.SetFull(false)
	must.Get(n.logChunk(r))
}
