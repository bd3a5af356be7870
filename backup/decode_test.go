package backup

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/wire"
)

const oneKey = `{"header":{"cluster_id":14841639068965178418,"revision":2},"kvs":[{"key":"YQ==","create_revision":2,"value":"Yg=="}],"count":1}`

func listed(input string) (keys string, partial bool, err error) {
	partial, err = readListing(strings.NewReader(input), func(e entry) error {
		keys += string(e.key) + "=" + string(e.value) + ";"
		return nil
	})
	return keys, partial, err
}

func TestListings(t *testing.T) {
	for input, want := range map[string]string{
		oneKey:                              "a=b;",
		"\ufeff" + oneKey + "\r\n" + oneKey: "a=b;a=b;",
		`{"header":{}}`:                     "",
		`{"kvs":[{"key":"YQ=="}]}`:          "a=;",
	} {
		if got, partial, err := listed(input); got != want || partial || err != nil {
			t.Errorf("%s: got %q, %v, %v", input, got, partial, err)
		}
	}
	if _, partial, err := listed(`{"header":{},"more":true}`); !partial || err != nil {
		t.Errorf("a limited listing: got %v, %v", partial, err)
	}
	bad := []string{
		"a\nb\n", "[]", "{}", `{"other":1}`, oneKey + "x", `{"kvs":[{"value":"YQ=="}]}`, `{"kvs":[{"key":"a!"}]}`, `{"kvs":[null]}`,
		`{"kvs":[{"key":"` + strings.Repeat("A", maxEntryBytes) + `"}]}`, oneKey + strings.Repeat(" ", maxEntryBytes) + oneKey,
	}
	for end := range len(oneKey) {
		bad = append(bad, oneKey[:end], oneKey+oneKey[:max(end, 1)])
	}
	for _, input := range bad {
		if _, _, err := listed(input); err == nil {
			t.Errorf("%.200s is accepted", input)
		}
	}
}

func TestOtherFormatsGetTheHint(t *testing.T) {
	for _, input := range []string{"", "k/1\nvalue\n", "\x1f\x8b\x08", "/registry\n", "{a}\nb\n", "true", "t", `{"kvs":[{"key":"a!"}]}`, oneKey + "k\nv\n"} {
		if _, _, err := listed(input); !errors.Is(err, errNotListing) {
			t.Errorf("%q: got %v", input, err)
		}
	}
}

func FuzzListing(f *testing.F) {
	f.Add(oneKey + oneKey)
	f.Fuzz(func(t *testing.T, input string) {
		_, _ = readListing(strings.NewReader(input), func(e entry) error { // Most inputs are errors.
			if len(e.key) == 0 {
				t.Error("an empty key")
			}
			return nil
		})
	})
}

func readBuckets(t *testing.T, buckets []boltfile.Bucket) (Restored, error) {
	var file bytes.Buffer
	if err := boltfile.Write(&file, buckets); err != nil {
		t.Fatal(err)
	}
	return ReadSnapshot(io.NewSectionReader(bytes.NewReader(file.Bytes()), 0, int64(file.Len())), func(c *wire.Change) error {
		if kv := c.Kv; len(kv.Key) == 0 || kv.ModRevision < max(kv.CreateRevision, 1) {
			t.Errorf("got %v", kv)
		}
		return nil
	})
}

func TestLeaseThatHasJustEndedStillEndsItsKeys(t *testing.T) {
	buckets, err := recordBuckets(&wire.ExportSummary{Attached: []int64{1, 2}, Leases: []*wire.SnapshotLease{{Id: 2, Ttl: 60, Remaining: 30}}}, -1)
	if err != nil {
		t.Fatal(err)
	}
	want := []statemachine.LeaseImage{{ID: 1, TTL: 1}, {ID: 2, TTL: 60, Remaining: 30}}
	if got, err := readBuckets(t, buckets); err != nil || !slices.Equal(got.Leases, want) {
		t.Fatalf("got %v, %v", got.Leases, err)
	}
}

// FuzzRow checks that a row reads back within its bound, and that no part of one passes for a whole.
func FuzzRow(f *testing.F) {
	f.Add([]byte("k"), []byte{}, uint32(0), uint32(0), int64(0))
	f.Add(bytes.Repeat([]byte("k"), 200), make([]byte, 300), uint32(1<<31), uint32(1<<31), int64(-1))
	f.Fuzz(func(t *testing.T, name, content []byte, age, op uint32, lease int64) {
		revision := int64(age) + 1
		want := &wire.Change{Op: op, Kv: &mvccpb.KeyValue{
			Key: append(name, 'k'), Value: content, CreateRevision: revision, ModRevision: revision, Version: revision, Lease: lease,
		}}
		row, err := appendRow(nil, want)
		key, value, rest, cutErr := cutRow(row)
		got, parseErr := parseRow(key, value)
		if err := errors.Join(err, cutErr, parseErr); err != nil || len(rest) > 0 || !proto.Equal(got, want) {
			t.Fatalf("got %v and %d more bytes, %v; want %v", got, len(rest), err, want)
		}
		bound := rowBound(statemachine.Outline{Version: versionOf(want), KeySize: len(want.Kv.Key), ValueSize: len(content)})
		if size := int64(len(key) + len(value)); size > bound {
			t.Errorf("the row takes %d bytes, over its bound of %d", size, bound)
		}
		for end := range row {
			if _, _, _, err := cutRow(row[:end]); err == nil {
				t.Errorf("%d of %d bytes pass for a row", end, len(row))
			}
		}
	})
}

// FuzzSnapshotRow goes behind the page format, which has a target of its own.
func FuzzSnapshotRow(f *testing.F) {
	buckets, err := recordBuckets(&wire.ExportSummary{
		Attached: []int64{1}, Users: []*authpb.User{{Name: []byte("ann")}}, Roles: []*authpb.Role{{Name: []byte("web")}},
	}, 5)
	row, rowErr := appendRow(nil, &wire.Change{Kv: &mvccpb.KeyValue{Key: []byte("k"), CreateRevision: 2, ModRevision: 3, Version: 2}})
	key, value, _, cutErr := cutRow(row)
	err = errors.Join(err, rowErr, cutErr)
	for _, b := range append(buckets, boltfile.BucketOf(keyBucket, map[string][]byte{string(key): value, string(key) + "t": value})) {
		err = errors.Join(err, b.Fill(func(key, value []byte) error { f.Add(b.Name, key, value); return nil }))
	}
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, bucket string, key, value []byte) {
		if bucket == "" || len(bucket) > 100 || len(key) == 0 {
			return
		}
		r, err := readBuckets(t, []boltfile.Bucket{boltfile.BucketOf(bucket, map[string][]byte{string(key): value})})
		if err == nil {
			_, _ = r.Restore([]byte("token key"), func(string, []byte) {}) // It may refuse, but not panic.
		} else if !errors.Is(err, boltfile.ErrDamaged) {
			t.Fatal(err)
		}
	})
}
