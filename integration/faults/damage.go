package faults

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

const storeFile = "store.db"

// Rot flips a few bits in one file of a data directory, in places that hold something.
func Rot(random *rand.Rand, dir string) (file string, _ error) {
	file = Pick(random, []string{storeFile, storeFile, storeFile, "journal.0", "journal.1"})
	return file, edit(filepath.Join(dir, file), func(data []byte) map[int]byte { return someBits(random, data) })
}

// RotIndex damages a few index pages or rows of the tail, by a bit or beyond correction, and nothing else.
// The store's file must be sound, and nothing may write to it meanwhile. It returns how many rows it hit.
func RotIndex(random *rand.Rand, dir string) (rows int, _ error) {
	places, err := storagetest.FindPlaces(dir)
	if err != nil {
		return 0, err
	}
	kinds := slices.DeleteFunc([]string{"index page", "index tail"}, func(kind string) bool { return len(places[kind]) == 0 })
	if len(kinds) == 0 {
		return 0, nil
	}
	rows = 1 + random.IntN(8)
	return rows, edit(filepath.Join(dir, storeFile), func(data []byte) map[int]byte {
		flips := map[int]byte{}
		for range rows {
			const keySize = 9
			if row := Pick(random, places[Pick(random, kinds)]); random.IntN(2) == 0 {
				flips[row.Start+random.IntN(row.End-row.Start)] = 1 << random.IntN(8)
			} else {
				for at := row.Start + keySize; at < row.End; at++ {
					flips[at] = data[at]
				}
			}
		}
		return flips
	})
}

// Misread is Rot in the store's file, with a way back. Nothing may write to the file in between.
func Misread(random *rand.Rand, dir string) (undo func() error, _ error) {
	var flips map[int]byte
	path := filepath.Join(dir, storeFile)
	undo = func() error { return edit(path, func([]byte) map[int]byte { return flips }) }
	return undo, edit(path, func(data []byte) map[int]byte {
		flips = someBits(random, data)
		return flips
	})
}

func someBits(random *rand.Rand, data []byte) (flips map[int]byte) {
	var used []int
	for at, b := range data {
		if b != 0 && b != ' ' {
			used = append(used, at)
		}
	}
	flips = map[int]byte{}
	for range min(len(used), 1+random.IntN(8)) {
		flips[Pick(random, used)] = 1 << random.IntN(8)
	}
	return flips
}

// Substitute replaces a text by another of the same length, wherever it stands in the store's file.
func Substitute(dir string, from, to []byte) error {
	return edit(filepath.Join(dir, storeFile), func(data []byte) map[int]byte {
		flips := map[int]byte{}
		for at, b := range bytes.ReplaceAll(data, from, to) {
			if b != data[at] {
				flips[at] = b ^ data[at]
			}
		}
		return flips
	})
}

// The layout of bbolt's two meta pages.
const (
	metaStart    = 16
	metaPageSize = metaStart + 8
	metaTxID     = metaStart + 48
	metaChecksum = metaStart + 56
)

// LoseCommit spoils the newest meta page of a stopped node, so that bbolt opens
// the commit before. It does nothing if a meta page is spoilt already.
func LoseCommit(dir string) error {
	return edit(filepath.Join(dir, storeFile), func(data []byte) map[int]byte {
		newest := 0
		for _, page := range []int{0, int(binary.NativeEndian.Uint32(data[metaPageSize:]))} {
			sum := fnv.New64a()
			sum.Write(data[page+metaStart : page+metaChecksum])
			if sum.Sum64() != binary.NativeEndian.Uint64(data[page+metaChecksum:]) {
				return nil
			}
			if binary.NativeEndian.Uint64(data[page+metaTxID:]) > binary.NativeEndian.Uint64(data[newest+metaTxID:]) {
				newest = page
			}
		}
		return map[int]byte{newest + metaChecksum: 1}
	})
}

// edit flips bits in place, so that a running node sees them. A file that is not there yet is left alone.
func edit(path string, choose func(data []byte) (flips map[int]byte)) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	for at, bits := range choose(data) {
		_, writeErr := f.WriteAt([]byte{data[at] ^ bits}, int64(at))
		err = errors.Join(err, writeErr)
	}
	return errors.Join(err, f.Close())
}

// Replace makes one directory a copy of another.
func Replace(dir, source string) error {
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return os.CopyFS(dir, os.DirFS(source))
}
