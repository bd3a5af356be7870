package storage_test

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
)

// TestFailedSyncIsFatal uses ENOSPC, which from a write would be tried again (S3).
func TestFailedSyncIsFatal(t *testing.T) {
	t.Parallel()
	for name, write := range map[string]func(*node, *storage.Replica){
		"journal": func(n *node, r *storage.Replica) {
			r.Append(hardState(2, 1, 0), nil, func() { t.Error("a failed write was acknowledged") })
		},
		"file": func(n *node, r *storage.Replica) { wantError(t, r.Quarantine("to have a flush"), syscall.ENOSPC) },
	} {
		synctest.Test(t, func(t *testing.T) {
			n, r := bootstrapped(t, storage.Open)
			time.Sleep(time.Minute)
			n.disk.Fail(&fs.PathError{Op: "sync", Path: name, Err: syscall.ENOSPC})
			steps := n.disk.Steps()
			write(n, r)
			wantError(t, <-n.Failed(), syscall.ENOSPC)
			r.Append(hardState(3, 1, 0), nil, func() { t.Error("a write was acknowledged after a failure") })
			time.Sleep(time.Minute)
			must.Succeed(t, n.Close())
			wantEqual(t, "syncs tried", n.disk.Steps(), steps+1)
		})
	}
}

func TestFullDiskLosesNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, r := bootstrapped(t, storage.Open)
		must.Succeed(t, n.put(r, 1, "a"))
		time.Sleep(time.Minute)
		n.disk.SetFull(true)
		for rev := int64(2); rev < 6; rev++ {
			must.Succeed(t, n.put(r, rev, "a", "b"))
			must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("a"), 1) }))
			r.Truncate(r.LastIndex())
			time.Sleep(time.Second)
		}
		wantEqual(t, "damaged", readAll(t, r.View()), 0)
		wantEqual(t, "first index", r.FirstIndex(), 12)

		done := make(chan struct{})
		r.Append(nil, []*pb.Entry{entry(r.LastIndex()+1, 1, strings.Repeat("larger than the journal", 200_000))}, func() { close(done) })
		time.Sleep(time.Minute)
		wantEqual(t, "stalled for", n.Stalled(), time.Minute)
		n.disk.SetFull(false)
		<-done
		time.Sleep(time.Minute)
		want, last := n.world(), r.LastIndex()
		n.restart()
		wantEqual(t, "state", n.world(), want)
		wantEqual(t, "last index", n.Replica(1).LastIndex(), last)
		n.wantSound()
	})
}

func TestDefragmentUnderWrites(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.Open)
	keys := numbered("k", 20000)
	for rev := range int64(3) {
		must.Succeed(t, n.put(r, rev+1, keys...))
	}
	must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) {
		for _, key := range keys {
			b.DropOldest(kv(key), 2)
		}
	}))
	must.Succeed(t, n.Flush(ctx))
	before := n.Usage().FileSize
	done := make(chan error)
	go func() { done <- n.Defragment(ctx) }()
	var err error
	for rev, running := int64(4), true; running; rev++ {
		must.Succeed(t, n.apply(r, "", func(b *storage.Batch) {
			appendVersion(b, keys[rev], rev, 0)
			b.DropOldest(kv(keys[rev]), 1)
			b.SetRecord(storage.Key("own", []byte(keys[rev])), []byte("lands in the part already copied"))
		}))
		must.Succeed(t, n.Flush(ctx))
		select {
		case err = <-done:
			running = false
		default:
		}
	}
	must.Succeed(t, err)
	if after := n.Usage().FileSize; after > before/2 {
		t.Fatalf("the file went from %d to %d bytes, want less than half", before, after)
	}
	want := n.world()
	n.restart()
	wantEqual(t, "state", n.world(), want)
	n.wantSound()
}

// fullFor is a disk that fills up once a copy of the store's file has been started.
type fullFor struct {
	storage.Disk
	copy string
}

func (d fullFor) Commit(commit func() error) error {
	if _, err := os.Stat(d.copy); err == nil {
		return &fs.PathError{Op: "write", Path: d.copy, Err: syscall.ENOSPC}
	}
	return d.Disk.Commit(commit)
}

func TestDefragmentWithoutRoom(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, func(dir string, opts storage.Options) (*storage.Engine, error) {
		return storage.OpenUnhurried(dir, storage.Options{Disk: fullFor{opts.Disk, dir + "/store.db.copy"}})
	})
	must.Succeed(t, n.put(r, 1, "a"))
	wantError(t, n.Defragment(ctx), syscall.ENOSPC)
	files, err := os.ReadDir(n.dir)
	must.Succeed(t, errors.Join(err, n.put(r, 2, "a"), n.Flush(ctx)))
	wantEqual(t, "files", len(files), len(storeFiles))
	n.wantSound()
}

// TestValuesAreReadableThroughAFlush reads each value for as long as it takes to reach the file.
func TestValuesAreReadableThroughAFlush(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	for _, key := range numbered("k", 40) {
		must.Succeed(t, n.put(r, 1, key))
		view, flushed := r.View(), make(chan error, 1)
		go func() { flushed <- n.FlushOnce() }()
		for len(flushed) == 0 {
			_, err := view.Record(kv(key), item(view.Tree(), kv(key)).Latest())
			must.Succeed(t, err)
		}
		must.Succeed(t, <-flushed)
	}
}
