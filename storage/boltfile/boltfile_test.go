package boltfile

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	bolt "go.etcd.io/bbolt"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// numbered returns a bucket whose values are of up to maxValue bytes.
func numbered(name string, rows, maxValue int) Bucket {
	random, value := rand.New(rand.NewPCG(1, uint64(rows))), bytes.Repeat([]byte("value"), maxValue)
	b, sizes := Bucket{Name: name, Rows: int64(rows), KeySize: 4}, make([]int, rows)
	for i := range sizes {
		sizes[i] = random.IntN(maxValue + 1)
		b.Bytes += int64(4 + sizes[i])
	}
	b.Fill = func(put func(key, value []byte) error) (err error) {
		for i := 0; err == nil && i < rows; i++ {
			err = put(binary.BigEndian.AppendUint32(nil, uint32(i)), value[:sizes[i]])
		}
		return err
	}
	return b
}

// digest hashes the rows that list yields.
func digest(t *testing.T, list func(visit func(bucket string, key, value []byte) error) error) string {
	t.Helper()
	sum := sha256.New()
	must.Succeed(t, list(func(bucket string, key, value []byte) error {
		_, err := fmt.Fprintf(sum, "%s %x %d %x\n", bucket, key, len(value), value[max(len(value)-3, 0):])
		return err
	}))
	return string(sum.Sum(nil))
}

// wantAgreement checks that bbolt finds no fault in a file, and the rows that Read does.
func wantAgreement(t *testing.T, db *bolt.DB) string {
	t.Helper()
	want := digest(t, func(visit func(string, []byte, []byte) error) error {
		return db.View(func(tx *bolt.Tx) error {
			for err := range tx.Check() {
				t.Error(err)
			}
			return tx.ForEach(func(name []byte, b *bolt.Bucket) error {
				return b.ForEach(func(key, value []byte) error { return visit(string(name), key, value) })
			})
		})
	})
	file, err := os.Open(db.Path())
	must.Succeed(t, err)
	defer file.Close()
	info, err := file.Stat()
	must.Succeed(t, err)
	if got := digest(t, func(visit func(string, []byte, []byte) error) error { return Read(file, info.Size(), visit) }); got != want {
		t.Fatal("Read and bbolt find different rows")
	}
	return want
}

func TestBboltReadsAndChangesWhatIsWritten(t *testing.T) {
	// The last bucket needs two levels of branches.
	buckets := []Bucket{numbered("empty", 0, 0), numbered("few", 3, 10), numbered("small", 30_000, 20), numbered("wide", 1600, 256<<10)}
	file, err := os.Create(filepath.Join(t.TempDir(), "db"))
	must.Succeed(t, err)
	must.Succeed(t, errors.Join(Write(file, buckets), file.Close()))
	info, err := os.Stat(file.Name())
	must.Succeed(t, err)
	if size, rows := info.Size(), buckets[3].Bytes; size != Size(buckets) || size > rows+rows/20 {
		t.Fatalf("%d bytes for %d of rows, and %d announced", size, rows, Size(buckets))
	}

	db, err := bolt.Open(file.Name(), 0o600, &bolt.Options{NoSync: true})
	must.Succeed(t, err)
	defer db.Close()
	written := digest(t, func(visit func(string, []byte, []byte) error) (err error) {
		for _, b := range buckets {
			err = errors.Join(err, b.Fill(func(key, value []byte) error { return visit(b.Name, key, value) }))
		}
		return err
	})
	if wantAgreement(t, db) != written {
		t.Fatal("bbolt finds other rows than were written")
	}
	must.Succeed(t, db.Update(func(tx *bolt.Tx) (err error) {
		for _, b := range buckets {
			for i := range b.Rows * 9 / 10 {
				err = errors.Join(err, tx.Bucket([]byte(b.Name)).Delete(binary.BigEndian.AppendUint32(nil, uint32(i))))
			}
			err = errors.Join(err, tx.Bucket([]byte(b.Name)).Put([]byte("new"), []byte("row")))
		}
		return err
	}))
	wantAgreement(t, db)
}

func TestWriteRefusesWhatWouldMakeABadFile(t *testing.T) {
	understated, repeating := numbered("b", 100, 10_000), numbered("b", 2, 1)
	understated.Bytes /= 2
	repeating.Fill = func(put func(key, value []byte) error) error {
		return errors.Join(put([]byte("k"), nil), put([]byte("k"), nil))
	}
	for _, b := range []Bucket{understated, repeating} {
		if Write(&bytes.Buffer{}, []Bucket{b}) == nil {
			t.Error("no error")
		}
	}
}

func sample(t testing.TB) []byte {
	var file bytes.Buffer
	must.Succeed(t, Write(&file, []Bucket{numbered("a", 2, 5), numbered("b", 60, 8000)}))
	return file.Bytes()
}

func read(data []byte) error {
	return Read(bytes.NewReader(data), int64(len(data)), func(string, []byte, []byte) error { return nil })
}

func TestDamageIsAnError(t *testing.T) {
	data := sample(t)
	for at := 0; at < len(data); at += pageSize {
		if err := read(data[:at]); !errors.Is(err, ErrDamaged) {
			t.Fatalf("cut at %d: got %v", at, err)
		}
		for i := at; i < at+PageHeaderSize+2*ElementSize; i++ {
			data[i] ^= 0xff
			if err := read(data); err != nil && !errors.Is(err, ErrDamaged) {
				t.Fatalf("byte %d: got %v", i, err)
			}
			data[i] ^= 0xff
		}
	}
	for at := 2 * pageSize; at < len(data); at += pageSize {
		if page := data[at:]; native.Uint64(page) == uint64(at/pageSize) && native.Uint16(page[8:]) == branchPage {
			native.PutUint64(page[PageHeaderSize+8:], native.Uint64(page))
		}
	}
	if err := read(data); !errors.Is(err, ErrDamaged) {
		t.Fatalf("a branch that is its own child: got %v", err)
	}
}

func FuzzRead(f *testing.F) {
	// In a larger file nearly every mutation would hit a value.
	var file bytes.Buffer
	must.Succeed(f, Write(&file, []Bucket{numbered("a", 20, 5)}))
	f.Add(file.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		if err := read(data); err != nil && !errors.Is(err, ErrDamaged) {
			t.Fatal(err)
		}
	})
}
