package storage_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

const seed = 42

var (
	ctx        = context.Background()
	storeFiles = []string{"store.db", "journal.0", "journal.1"}
)

type opener func(string, storage.Options) (*storage.Engine, error)

// node is a store on a disk that the test controls.
type node struct {
	*storage.Engine
	t      testing.TB
	dir    string
	disk   *storagetest.Disk
	open   opener
	repair storage.ReadRepair
}

// stopped returns a node that has yet to start, on a copy of from unless that is empty.
func stopped(t testing.TB, open opener, from string) *node {
	n := &node{t: t, dir: t.TempDir(), open: open}
	if from != "" {
		must.Succeed(t, os.CopyFS(n.dir, os.DirFS(from)))
	}
	t.Cleanup(n.crash)
	return n
}

// bootstrapped returns a running node that holds range 1.
func bootstrapped(t testing.TB, open opener) (*node, *storage.Replica) {
	n := stopped(t, open, "")
	must.Succeed(t, n.start(new(storagetest.Disk)))
	must.Succeed(t, n.found())
	return n, n.Replica(1)
}

func (n *node) start(disk *storagetest.Disk) (err error) {
	n.disk = disk
	if n.Engine, err = n.open(n.dir, storage.Options{Disk: disk}); err == nil {
		n.SetReadRepair(n.repair)
	}
	return err
}

func (n *node) found() error {
	_, err := n.Bootstrap(7, seed, &wire.RangeState{Desc: n.desc(1, 1, "", "", 1), AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm})
	return err
}

func (n *node) crash() {
	if n.Engine != nil {
		n.disk.CutPower()
		_ = n.Close() // It reports the power cut.
		n.Engine = nil
	}
}

// restart cuts the power, unless the store has been closed, and starts again.
func (n *node) restart() {
	n.t.Helper()
	n.crash()
	must.Succeed(n.t, n.start(new(storagetest.Disk)))
	n.wantConsistent()
}

func (n *node) desc(id wire.RangeID, replica wire.ReplicaID, start, end string, generation uint64) *wire.Descriptor {
	return &wire.Descriptor{
		RangeId: uint64(id), Start: []byte(start), End: []byte(end), Generation: generation, NextReplicaId: uint64(replica) + 1,
		Replicas: []*wire.Replica{{ReplicaId: uint64(replica), StoreId: n.Identity().StoreId}},
	}
}

// wait submits a write and waits until it is acknowledged.
func (n *node) wait(r *storage.Replica, hard *pb.HardState, entries ...*pb.Entry) error {
	done := make(chan struct{})
	r.Append(hard, entries, func() { close(done) })
	select {
	case <-done:
		return nil
	case err := <-n.Failed():
		return err
	}
}

func hardState(term, vote, commit uint64) *pb.HardState {
	return &pb.HardState{Term: &term, Vote: &vote, Commit: &commit}
}

func entry(index, term uint64, data string) *pb.Entry {
	return &pb.Entry{Index: &index, Term: &term, Data: []byte(data)}
}

// apply logs one entry and applies it as edit says.
func (n *node) apply(r *storage.Replica, data string, edit func(*storage.Batch)) error {
	index, term := r.LastIndex()+1, r.HardState().GetTerm()
	if err := n.wait(r, nil, entry(index, term, data)); err != nil {
		return err
	}
	r.Append(hardState(term, r.HardState().GetVote(), index), nil, nil)
	b := r.Begin()
	b.Advance(index, term)
	edit(b)
	_, err := b.Commit(ctx)
	return err
}

// put writes keys at a revision.
func (n *node) put(r *storage.Replica, rev int64, keys ...string) error {
	return n.apply(r, string(valueOf(kv(keys[0]), rev)), func(b *storage.Batch) {
		for op, key := range keys {
			appendVersion(b, key, rev, op)
		}
	})
}

func (n *node) split(r *storage.Replica, at string, right wire.RangeID) error {
	d := r.View().State().Desc
	return n.apply(r, "split", func(b *storage.Batch) {
		half := b.Split(n.desc(d.ID(), r.ID(), string(d.Start), at, d.Generation+1), n.desc(right, 1, at, string(d.End), d.Generation+1))
		half.SetRecord(storage.Key("own", nil), []byte("right"))
	})
}

func kv(key string) string { return storage.KVPrefix + key }

// valueOf makes each value follow from its key and revision, so that any read can be checked.
func valueOf(key string, rev int64) []byte {
	return fmt.Appendf(nil, "<value of %s at %d>%s", strings.TrimPrefix(key, storage.KVPrefix), rev, strings.Repeat(".", 200))
}

func appendVersion(b *storage.Batch, key string, rev int64, op int) {
	b.AppendVersion(kv(key), valueOf(kv(key), rev), func(latest mst.Version, _ bool) (mst.Version, bool) {
		return mst.Version{Rev: rev, Op: uint32(op), Create: rev, Count: latest.Count + 1}, true
	})
}

func numbered(prefix string, n int) (keys []string) {
	for i := range n {
		keys = append(keys, fmt.Sprintf("%s%05d", prefix, i))
	}
	return keys
}

func item(tree interface {
	Get(string) (mst.Item, error)
}, key string) *mst.Item {
	return new(must.Get(tree.Get(key)))
}

func eachVersion(t testing.TB, tree mst.Tree, fn func(key string, v mst.Version)) {
	t.Helper()
	must.Succeed(t, tree.Ascend("", "", func(item mst.Item) error {
		return item.All(func(v mst.Version) error { fn(item.Key(), v); return nil })
	}))
}

// readAll reads every value of a view, and counts the damaged ones. A wrong one fails the test.
func readAll(t testing.TB, view *storage.View) (damaged int) {
	t.Helper()
	eachVersion(t, view.Tree(), func(key string, v mst.Version) {
		got, err := view.Value(ctx, key, v)
		if errors.Is(err, storage.ErrDamaged) {
			damaged++
		} else if err != nil || v.Rev > 0 && !bytes.Equal(got, valueOf(key, v.Rev)) {
			t.Fatalf("%q at %d: got %q, %v", key, v.Rev, got, err)
		}
	})
	return damaged
}

// stage returns a sealed stage that makes r hold what source does, as a pull would.
func (n *node) stage(r *storage.Replica, source *storage.View, state *wire.RangeState) (*storage.Stage, error) {
	st, err := r.Stage(state.Desc)
	if err != nil {
		return nil, err
	}
	eachVersion(n.t, st.Base(), func(key string, v mst.Version) {
		if item(source.Tree(), key).Sum() != item(st.Base(), key).Sum() {
			err = errors.Join(err, st.Remove(ctx, key, v))
		}
	})
	eachVersion(n.t, source.Tree(), func(key string, v mst.Version) {
		if item(source.Tree(), key).Sum() != item(st.Base(), key).Sum() {
			record, readErr := source.Record(key, v)
			err = errors.Join(err, readErr, st.Add(ctx, record))
		}
	})
	return st, errors.Join(err, st.Seal(state, storage.RootOf(source.Tree().Root(), state)))
}

func (n *node) install(r *storage.Replica, source *storage.View, state *wire.RangeState) error {
	st, err := n.stage(r, source, state)
	if err == nil {
		_, err = st.Install(ctx)
	}
	return err
}

// source returns the view of another store that holds keys at revision 1000.
func source(t testing.TB, keys ...string) *storage.View {
	n, r := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, n.put(r, 1000, keys...))
	return r.View()
}

// world describes the initialized replicas.
func (n *node) world() string {
	var b strings.Builder
	for _, r := range n.Replicas() {
		if v := r.View(); v != nil {
			s := v.State()
			fmt.Fprintf(&b, "%d/%d [%s,%s) at %d: %v; ", r.RangeID(), r.ID(), s.Desc.Start, s.Desc.End, s.AppliedIndex, v.Tree().Root())
		}
	}
	return b.String()
}

// wantConsistent checks L2.
func (n *node) wantConsistent() {
	n.t.Helper()
	var spans []*wire.Descriptor
	for _, r := range n.Replicas() {
		s := new(wire.RangeState)
		if v := r.View(); v != nil {
			s = v.State()
			for _, other := range spans {
				if other.Overlaps(s.Desc) {
					n.t.Fatalf("%v overlaps %v", s.Desc, other)
				}
			}
			spans = append(spans, s.Desc)
		}
		hard := r.HardState()
		term, err := r.Term(s.AppliedIndex)
		if err != nil || term != s.AppliedTerm || hard.GetTerm() < term || hard.GetCommit() < s.AppliedIndex || hard.GetCommit() > r.LastIndex() {
			n.t.Fatalf("range %d: applied %d in term %d, log [%d, %d] has term %d (%v), %v",
				r.RangeID(), s.AppliedIndex, s.AppliedTerm, r.FirstIndex(), r.LastIndex(), term, err, hard)
		}
	}
}

func (n *node) scrub() {
	n.t.Helper()
	must.Get(n.Scrub(ctx, func(int) error { return nil }))
}

// wantSound checks that every record can be read, and that the disk keeps no others.
func (n *node) wantSound() {
	n.t.Helper()
	var live int64
	n.scrub()
	for _, r := range n.Replicas() {
		if v := r.View(); v != nil {
			if damaged := readAll(n.t, v); damaged > 0 || r.QuarantineCause() != "" {
				n.t.Fatalf("range %d has %d damaged records, and is quarantined: %q", r.RangeID(), damaged, r.QuarantineCause())
			}
			live += v.Tree().Totals().Versions
			n.wantAttachments(v)
		}
	}
	n.DropInterruptedPulls()
	must.Succeed(n.t, n.PurgeAll())
	if stored, err := n.RecordsOnDisk(); err != nil || stored != live {
		n.t.Fatalf("the disk holds %d records (%v), want %d", stored, err, live)
	}
}

// edit changes one of the node's files in place.
func (n *node) edit(name string, change func(data []byte)) {
	n.t.Helper()
	f := must.Get(os.OpenFile(filepath.Join(n.dir, name), os.O_RDWR, 0))
	data := must.Get(os.ReadFile(f.Name()))
	change(data)
	_, err := f.WriteAt(data, 0)
	must.Succeed(n.t, errors.Join(err, f.Close()))
}

// flip changes the byte at an offset from each copy of text, in every file.
func (n *node) flip(text string, offset int) {
	n.t.Helper()
	flipped := 0
	for _, name := range storeFiles {
		n.edit(name, func(data []byte) {
			for at := 0; ; at += len(text) {
				i := bytes.Index(data[at:], []byte(text))
				if i < 0 {
					return
				}
				at += i
				data[at+offset] ^= 0x10
				flipped++
			}
		})
	}
	if flipped == 0 {
		n.t.Fatalf("no file holds %q", text)
	}
}

// loseNewestCommit makes bbolt fall back one commit.
func (n *node) loseNewestCommit() {
	n.edit("store.db", func(data []byte) { data[storage.NewestMeta(data)+40] ^= 1 })
}

func wantError(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func wantEqual[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
