package storage

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"strings"

	"github.com/zeebo/xxh3"
	pb "go.etcd.io/raft/v3/raftpb"
)

// Chunk names data that belongs to one log entry, and is staged in a file instead of the log (I6).
// The zero value is no chunk.
type Chunk struct {
	// ID is random, so that no client can choose data that takes another chunk's name.
	ID       uint64
	Checksum uint64
	Size     uint32
}

const (
	chunkNameSize = 20
	// chunkMark and the chunk's name start the data of an entry that has a chunk.
	chunkMark = "\xffchunk"
	// chunkFilePrefix and the chunk's name in hexadecimal are the name of its file.
	chunkFilePrefix = "chunk."
)

// NewChunk returns a new name for data.
func NewChunk(data []byte) Chunk {
	return Chunk{ID: randomID(), Checksum: xxh3.Hash(data), Size: uint32(len(data))}
}

// Name returns the form that ParseChunk reads.
func (c Chunk) Name() []byte {
	be := binary.BigEndian
	return be.AppendUint32(be.AppendUint64(be.AppendUint64(nil, c.ID), c.Checksum), c.Size)
}

// ParseChunk returns the zero Chunk unless name is a chunk's.
func ParseChunk(name []byte) Chunk {
	if len(name) != chunkNameSize {
		return Chunk{}
	}
	be := binary.BigEndian
	return Chunk{ID: be.Uint64(name), Checksum: be.Uint64(name[8:]), Size: be.Uint32(name[16:])}
}

// Exists reports whether c is not the zero value.
func (c Chunk) Exists() bool { return c != Chunk{} }

// String returns the name of the chunk's file.
func (c Chunk) String() string { return chunkFilePrefix + hex.EncodeToString(c.Name()) }

func chunkOfFile(file string) Chunk {
	text, ok := strings.CutPrefix(file, chunkFilePrefix)
	if name, err := hex.DecodeString(text); ok && err == nil {
		return ParseChunk(name)
	}
	return Chunk{}
}

func (c Chunk) matches(data []byte) bool {
	return len(data) == int(c.Size) && xxh3.Hash(data) == c.Checksum
}

// EntryPrefix returns what the data of the chunk's entry must start with.
func (c Chunk) EntryPrefix() []byte { return append([]byte(chunkMark), c.Name()...) }

// ChunkOf returns an entry's chunk, if it has one, and the rest of its data.
func ChunkOf(e *pb.Entry) (Chunk, []byte) {
	rest, marked := bytes.CutPrefix(e.Data, []byte(chunkMark))
	if !marked || len(rest) < chunkNameSize {
		return Chunk{}, e.Data
	}
	return ParseChunk(rest[:chunkNameSize]), rest[chunkNameSize:]
}
