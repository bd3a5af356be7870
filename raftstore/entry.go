package raftstore

import (
	"encoding/binary"
	"errors"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// A log entry's data is one byte of entryKind, eight bytes of proposal ID, and the kind's message.
// If the entry has a chunk, storage's prefix for that comes first.
const entryHeaderBytes = 9

type entryKind byte

const (
	kindCommands entryKind = 1 // a wire.Entry
	kindCheck    entryKind = 2 // no message; marks an index at which replicas compare root hashes (Replica.Check)
	kindChange   entryKind = 3 // a wire.ReplicaChange, in the context of a ConfChangeV2
	kindSkip     entryKind = 4 // no message; see SkipEntry
)

var errMalformedEntry = errors.New("malformed log entry")

func encodeEntry(kind entryKind, id uint64, chunk storage.Chunk, body proto.Message) ([]byte, error) {
	data := make([]byte, 0, entryHeaderBytes+proto.Size(body))
	if chunk.Exists() {
		data = append(data, chunk.EntryPrefix()...)
	}
	data = append(data, byte(kind))
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(binary.BigEndian.AppendUint64(data, id), body)
}

// SkipEntry returns the data of an entry that makes range 1 skip revisions. It is never proposed: storage.Rescue writes it.
func SkipEntry() []byte { return binary.BigEndian.AppendUint64([]byte{byte(kindSkip)}, 0) }

// logEntry is a committed entry, decoded. A new leader's empty entry has kind zero.
type logEntry struct {
	*pb.Entry
	kind  entryKind
	chunk storage.Chunk
	// proposal is nil unless a caller on this node waits for the entry.
	proposal *proposal
	commands *wire.Entry
	conf     *pb.ConfChangeV2
	// change is nil in the conf change that leaves a joint configuration.
	change  *wire.ReplicaChange
	outcome outcome
}

func decodeEntry(raw *pb.Entry, pending *proposals) (e *logEntry, err error) {
	chunk, data := storage.ChunkOf(raw)
	e = &logEntry{Entry: raw, chunk: chunk}
	if raw.GetType() == pb.EntryConfChangeV2 {
		e.kind, e.conf = kindChange, &pb.ConfChangeV2{}
		if err := proto.Unmarshal(data, e.conf); err != nil {
			return nil, err
		}
		data = e.conf.Context
	}
	if len(data) == 0 {
		return e, nil
	}
	e.kind = entryKind(data[0])
	if len(data) < entryHeaderBytes || e.kind < kindCommands || e.kind > kindSkip || (e.kind == kindChange) != (e.conf != nil) {
		return nil, errMalformedEntry
	}
	e.proposal = pending.find(raw.GetTerm(), binary.BigEndian.Uint64(data[1:]))
	switch body := data[entryHeaderBytes:]; {
	case e.kind == kindChange:
		e.change = &wire.ReplicaChange{}
		err = proto.Unmarshal(body, e.change)
	case e.kind == kindCommands && e.proposal != nil:
		e.commands = e.proposal.commands
	case e.kind == kindCommands:
		e.commands = &wire.Entry{}
		err = proto.Unmarshal(body, e.commands)
	}
	return e, err
}

// needsOwnBatch includes an entry with a chunk, so that a batch stays small.
func (e *logEntry) needsOwnBatch() bool {
	return e.chunk.Exists() || e.kind == kindCheck || e.kind == kindChange || e.kind == kindCommands && statemachine.Reshapes(e.commands)
}
