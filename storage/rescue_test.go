package storage_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

func (n *node) rescue(opts storage.RescueOptions) error {
	opts.Header = func(storage.LostRange) ([]byte, error) { return []byte("rebuilt"), nil }
	_, err := storage.Rescue(n.dir, opts)
	return err
}

// withLostEntry returns a stopped node with two ranges. The first has lost an entry that was not applied, and has a later one.
func withLostEntry(t *testing.T, shared bool) (n *node, lost uint64) {
	n, r := filled(t)
	must.Succeed(t, n.split(r, "where the ranges meet", 2))
	if shared {
		must.Succeed(t, n.apply(r, "", func(b *storage.Batch) {
			d := n.desc(1, r.ID(), "", "where the ranges meet", 3)
			d.Replicas = append(d.Replicas, &wire.Replica{ReplicaId: 2, StoreId: 99})
			b.SetDescriptor(d)
		}))
		must.Succeed(t, n.Flush(ctx))
	}
	lost = r.LastIndex() + 1
	must.Succeed(t, errors.Join(n.wait(r, nil, entry(lost, 1, "to be lost")), n.wait(r, nil, entry(lost+1, 1, "later"))))
	n.crash()
	n.spoil("to be lost", 0)
	return n, lost
}

// TestRescueAtEveryStep cuts the power at each step of a rescue, and runs it again (K1).
func TestRescueAtEveryStep(t *testing.T) {
	t.Parallel()
	original, lost := withLostEntry(t, false)
	for steps, done := 0, false; !done; steps++ {
		n, disk := stopped(t, storage.OpenUnhurried, original.dir), new(storagetest.Disk)
		disk.CutPowerAfter(steps)
		if done = n.rescue(storage.RescueOptions{OnlyIfAlone: true, Disk: disk}) == nil; !done {
			must.Succeed(t, n.rescue(storage.RescueOptions{OnlyIfAlone: true}))
		}
		wantError(t, n.rescue(storage.RescueOptions{}), storage.ErrReadable)
		n.restart()
		r := n.Replica(1)
		entries := must.Get(r.Entries(lost, lost+2, 1<<20))
		wantEqual(t, "the lost entry and the next", string(entries[0].Data)+","+string(entries[1].Data), ",later")
		if r.QuarantineCause() == "" || done && n.Replica(2).QuarantineCause() != "" {
			t.Fatalf("the ranges are quarantined: %q, %q; want only the first", r.QuarantineCause(), n.Replica(2).QuarantineCause())
		}
		wantEqual(t, "damaged", readAll(t, r.View()), 0)
		for _, name := range storeFiles {
			want := must.Get(os.ReadFile(filepath.Join(original.dir, name)))
			if !slices.ContainsFunc(n.setAside(name), func(kept []byte) bool { return bytes.Equal(kept, want) }) {
				t.Fatalf("after %d steps: the original %s is not set aside", steps, name)
			}
		}
		n.crash()
	}
}

// TestRescueOfASharedRange wants no entry made up where another replica may hold the true one (A8).
func TestRescueOfASharedRange(t *testing.T) {
	t.Parallel()
	n, lost := withLostEntry(t, true)
	wantError(t, n.rescue(storage.RescueOptions{OnlyIfAlone: true}), storage.ErrUnreadable)
	wantEqual(t, "files set aside", len(n.setAside("*")), 0)
	must.Succeed(t, n.rescue(storage.RescueOptions{}))
	n.restart()
	wantEqual(t, "last index", n.Replica(1).LastIndex(), lost-1)
	wantEqual(t, "sound", n.Replica(1).QuarantineCause() == "", false)
}

// TestRescueRebuildsTheIdentity leaves only the state bucket.
func TestRescueRebuildsTheIdentity(t *testing.T) {
	t.Parallel()
	n, r := filled(t)
	must.Succeed(t, n.split(r, "k00100", 2))
	want, store := n.world(), n.Identity().StoreId
	must.Succeed(t, n.Close())
	places := must.Get(storagetest.FindPlaces(n.dir))
	n.edit("store.db", func(data []byte) { erase(data, places["checkpoint"]...) })
	must.Succeed(t, errors.Join(os.Remove(filepath.Join(n.dir, "journal.0")), os.Remove(filepath.Join(n.dir, "journal.1"))))
	must.Succeed(t, n.rescue(storage.RescueOptions{}))
	n.restart()
	wantEqual(t, "state", n.world(), want)
	wantEqual(t, "store ID and tree seed", [2]uint64{n.Identity().StoreId, n.Identity().TreeSeed}, [2]uint64{store, seed})
	wantEqual(t, "sound", n.Replica(1).QuarantineCause() == "" || n.Replica(2).QuarantineCause() == "", false)
}

// TestRescueOfALostStateAmongPeers wants a range that elects nobody, and that does not take a missing record for an absent one.
func TestRescueOfALostStateAmongPeers(t *testing.T) {
	t.Parallel()
	n, _ := filled(t)
	must.Succeed(t, n.UpdateIdentity(func(id *wire.Identity) { id.Peers = []*wire.Peer{{StoreId: 99}} }))
	must.Succeed(t, n.Close())
	places := must.Get(storagetest.FindPlaces(n.dir))
	n.edit("store.db", func(data []byte) { erase(data, places["range state"]...) })
	wantError(t, n.rescue(storage.RescueOptions{OnlyIfAlone: true}), storage.ErrUnreadable)
	must.Succeed(t, n.rescue(storage.RescueOptions{}))
	n.restart()
	view := n.Replica(1).View()
	wantEqual(t, "records", view.Tree().Totals().Versions, 600)
	wantEqual(t, "voters", len(view.State().Desc.Replicas), 2)
	wantEqual(t, "auth counts as lost", must.Get(view.LostBucket("auth")), true)
}
