package storage

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

func FuzzRecord(f *testing.F) {
	r, _ := newRecord(1, KVPrefix+"key", mst.Version{Rev: 5, Op: 1, Create: 2, Count: 3, Lease: 4}, []byte("value"))
	f.Add([]byte(r))
	f.Add([]byte(r[:headerSize]))
	f.Fuzz(func(t *testing.T, data []byte) {
		if corrected := Record(data).correctHeader(); corrected != nil && !corrected.headerIntact() {
			t.Fatal("identify returned a record that is not sound")
		}
		if key, v, err := Record(data).Parse(); err == nil {
			if again, _ := newRecord(wire.RangeID(Record(data).location().major), key, v, Record(data).Value()); !bytes.Equal(again, data) {
				t.Fatalf("%x was accepted, but encodes as %x", data, again)
			}
		}
	})
}

func FuzzJournal(f *testing.F) {
	const salt = 7
	start := append(encodeFrame(nil, salt, 0, nil), make([]byte, frameHeaderSize)...)
	frame := encodeFrame(nil, salt, 1, []request{
		{op: logOp(wire.JournalOp_CREATE, 1, 1)},
		{op: alignOp(1, &wire.RangeState{Desc: &wire.Descriptor{RangeId: 1}, AppliedIndex: 10, AppliedTerm: 1})},
		{op: &wire.JournalOp{RangeId: 1, ReplicaId: 1, Index: 11}, entries: []*pb.Entry{{Term: new(uint64(1)), Data: []byte("data")}}},
	})
	f.Add(frame)
	f.Add(append(frame, make([]byte, frameHeaderSize)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		state := restore(&wire.StoredRaft{Salt: salt}, nil, nil)
		files := [2][]byte{start, data}
		end, err := state.replay(files, damagedEntries{}, func(*wire.JournalOp) uint64 { return 0 })
		if err == nil && end.offset > len(files[end.file]) {
			t.Fatalf("the journal goes on at %d, past the end of its file", end.offset)
		}
	})
}

// FuzzPages overwrites part of a small file, since no fuzzer would find a valid one.
func FuzzPages(f *testing.F) {
	sound := emptyStoreFile(f)
	m, _ := newestMeta(sound)
	f.Add(uint8(m.root), uint16(8), []byte{1, 0, 255, 255})
	f.Add(uint8(m.freelist), uint16(10), []byte{255, 255})
	f.Fuzz(func(t *testing.T, id uint8, offset uint16, junk []byte) {
		data := bytes.Clone(sound[:m.pages*pageSize])
		copy(data[uint64(id)%m.pages*pageSize+uint64(offset)%pageSize:], junk)
		var audited int
		err := snapshot{meta: m, data: data}.audit(func(key, value []byte) error { audited++; return checkRow(key, value) })
		found, salvageErr := snapshot{meta: m, data: data}.salvageScan()
		if salvageErr != nil || err == nil && audited != found.count {
			t.Fatalf("a file with %d keys (%v) was salvaged to %v (%v)", audited, err, found, salvageErr)
		}
	})
}

// FuzzStoredRow goes behind the page format, to what start-up makes of one key and value.
func FuzzStoredRow(f *testing.F) {
	sound := emptyStoreFile(f)
	m, _ := newestMeta(sound)
	err := snapshot{meta: m, data: sound[:m.pages*pageSize]}.audit(func(key, value []byte) error {
		f.Add(key, value)
		f.Add(key, value[:len(value)/2])
		return nil
	})
	must.Succeed(f, err)
	f.Fuzz(func(t *testing.T, key, value []byte) {
		if len(key) == 0 {
			return
		}
		if err := newInventory(true).visit(key, value); err != nil && !errors.Is(err, errBadPage) {
			t.Fatalf("got %v, want errBadPage", err)
		}
	})
}

func emptyStoreFile(f *testing.F) []byte {
	dir := f.TempDir()
	must.Succeed(f, must.Get(Open(dir, Options{})).Close())
	return must.Get(os.ReadFile(filepath.Join(dir, storeName)))
}
