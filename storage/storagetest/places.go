package storagetest

import (
	"bytes"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
)

// Place is some bytes of a store's file.
type Place struct {
	File       string
	Start, End int
}

// Places maps each kind of thing in a store's files to where it lies. It reads
// the formats by itself, so that a test does not rely on the code that it tests.
type Places map[string][]Place

// Kinds returns the kinds in a fixed order.
func (p Places) Kinds() []string { return slices.Sorted(maps.Keys(p)) }

// FlipBit flips a random bit in one of the places of a kind, and returns its byte.
func (p Places) FlipBit(dir, kind string, random *rand.Rand) (Place, error) {
	in := p[kind][random.IntN(len(p[kind]))]
	at := in.Start + random.IntN(in.End-in.Start)
	f, err := os.OpenFile(filepath.Join(dir, in.File), os.O_RDWR, 0)
	if err != nil {
		return Place{}, err
	}
	defer f.Close()
	b := make([]byte, 1)
	if _, err = f.ReadAt(b, int64(at)); err == nil {
		_, err = f.WriteAt([]byte{b[0] ^ 1<<random.IntN(8)}, int64(at))
	}
	return Place{in.File, at, at + 1}, err
}

// FindPlaces reads a sound store that is not being written.
func FindPlaces(dir string) (Places, error) {
	places := Places{}
	for _, name := range []string{"store.db", "journal.0", "journal.1"} {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		if f := (finder{places, name, data}); name == "store.db" {
			f.bolt()
		} else {
			f.journal()
		}
	}
	return places, nil
}

const pageSize = 16 << 10

type finder struct {
	places Places
	name   string
	data   []byte
}

func (f finder) add(kind string, start, size int) {
	if size > 0 {
		f.places[kind] = append(f.places[kind], Place{f.name, start, start + size})
	}
}

func (f finder) u16(at int) int { return int(binary.LittleEndian.Uint16(f.data[at:])) }
func (f finder) u32(at int) int { return int(binary.LittleEndian.Uint32(f.data[at:])) }
func (f finder) u64(at int) int { return int(binary.LittleEndian.Uint64(f.data[at:])) }

func (f finder) bolt() {
	newest, older := 0, pageSize
	if f.u64(older+64) > f.u64(newest+64) {
		newest, older = older, newest
	}
	f.add("newest meta", newest, 80)
	f.add("older meta", older, 80)
	f.add("freelist checksum", newest+pageSize/2, 16)
	list := f.u64(newest+48) * pageSize
	f.add("freelist header", list, 16)
	f.add("freelist", list+16, 8*f.u16(list+10))
	f.page("root", f.u64(newest+32)*pageSize)
}

func (f finder) page(kind string, at int) {
	branch := f.u16(at+8) == 1
	if branch {
		kind = "branch"
	} else if f.u32(at+12) > 0 {
		kind = "overflowing leaf"
	}
	f.add(kind+" header", at, 16)
	f.add(kind+" table", at+16, 16*f.u16(at+10))
	for i := range f.u16(at + 10) {
		e := at + 16 + 16*i
		if branch {
			f.add("branch key", e+f.u32(e), f.u32(e+4))
			f.page("leaf", f.u64(e+8)*pageSize)
			continue
		}
		key, keySize := e+f.u32(e+4), f.u32(e+8)
		if kind != "root" {
			f.row(key, keySize, f.u32(e+12))
			continue
		}
		f.add("bucket", key, keySize+16)
		if top := f.u64(key + keySize); top != 0 {
			f.page("leaf", top*pageSize)
		} else {
			f.page("leaf", key+keySize+16)
		}
	}
}

var checksummedKinds = map[byte]string{
	'C': "checkpoint", 'E': "log entry", 'F': "format", 'd': "range state", 'g': "delete list", 'm': "manifest", 'n': "serial number",
	'h': "detached tree", 'j': "counters", 'o': "index tail", 'p': "index page",
}

func (f finder) row(at, keySize, valueSize int) {
	if kind, ok := checksummedKinds[f.data[at]]; ok {
		f.add(kind, at, keySize+valueSize)
		return
	}
	const headerSize = 61
	record := at + keySize
	value := record + headerSize + f.u32(record+52)
	f.add("record location", at, keySize)
	f.add("record header", record, headerSize)
	f.add("record key", record+headerSize, value-record-headerSize)
	kind, size := "record value", record+valueSize-value
	if f.data[at] == 'r' {
		kind = "value outside kv"
	} else if size > pageSize {
		kind = "value in overflow"
	}
	f.add(kind, value, size)
}

// journal finds the frames from the start of the file, as far as their sequence numbers rise.
func (f finder) journal() {
	const headerSize = 48
	for at, last := 0, -1; bytes.HasPrefix(f.data[at:], f.data[:8]) && f.u64(at+8) > last; {
		changes, payloads := f.u64(at+16), f.u64(at+24)
		f.add(f.name+" header", at, headerSize)
		f.add(f.name+" changes", at+headerSize, changes)
		f.add(f.name+" payload", at+headerSize+changes, payloads)
		last, at = f.u64(at+8), at+headerSize+changes+payloads
	}
}
