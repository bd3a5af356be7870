package storage_test

import (
	"encoding/binary"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

// TestShortFreelistBringsNothingBack has a file that lost a record earlier, so that no reading of it adds up (K1).
func TestShortFreelistBringsNothingBack(t *testing.T) {
	t.Parallel()
	original, r := filled(t)
	original.spoil(kv("k00140<value of k00140 at 2>"), -20)
	must.Succeed(t, original.Defragment(ctx))
	must.Succeed(t, original.apply(r, "compact", func(b *storage.Batch) {
		for _, key := range numbered("k", 100) {
			b.DropOldest(kv(key), 2)
		}
	}))
	must.Succeed(t, errors.Join(original.FlushOnce(), original.FlushOnce(), original.FlushOnce(), original.FlushOnce()))
	original.crash()
	intact := stopped(t, storage.OpenUnhurried, original.dir)
	intact.restart()

	places := must.Get(storagetest.FindPlaces(original.dir))
	countAt, list := places["freelist header"][0].Start+10, places["freelist"][0]
	for count := range (list.End - list.Start) / 8 {
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.edit("store.db", func(data []byte) { binary.NativeEndian.PutUint16(data[countAt:], uint16(count)) })
		n.restart()
		wantEqual(t, "state", n.world(), intact.world())
		n.crash()
	}
}

// TestSalvageChecksWhatItCopies damages a record between the search of the file and its copy (K1).
func TestSalvageChecksWhatItCopies(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		original, places := churned(t)
		want := original.world()
		original.crash()
		n, disk := stopped(t, storage.Open, original.dir), new(storagetest.Disk)
		n.edit("store.db", func(data []byte) { erase(data, places["branch header"]...) })
		disk.SetCapacity(16 << 20)
		must.Succeed(t, n.start(disk))
		time.Sleep(time.Second)
		const keyLengthTopByte = -6
		n.flip(kv("k00140<value of k00140 at 2>"), keyLengthTopByte)
		disk.SetCapacity(1 << 30)
		must.Succeed(t, errors.Join(n.Flush(ctx), n.Close()))
		n.restart()
		wantEqual(t, "state", n.world(), want)
		n.wantSound()
	})
}

// TestDamagedRecordsAreWellFormed damages the size that a leaf gives a record. Another replica must not be given a row that its own checks refuse.
func TestDamagedRecordsAreWellFormed(t *testing.T) {
	t.Parallel()
	n, r := filled(t)
	places := must.Get(storagetest.FindPlaces(n.dir))
	n.edit("store.db", func(data []byte) {
		for _, table := range places["leaf table"] {
			data[table.End-4]--
		}
	})
	other, receiver := bootstrapped(t, storage.OpenUnhurried)
	st := must.Get(receiver.Stage(receiver.View().State().Desc))
	eachVersion(t, r.View().Tree(), func(key string, v mst.Version) { must.Succeed(t, st.AddDamaged(ctx, r.View().DamagedRecord(key, v))) })
	must.Succeed(t, other.FlushOnce())
	other.crash()
	other.restart()
	wantEqual(t, "pages set aside", len(other.setAside("*")), 0)
}
