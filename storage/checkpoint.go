package storage

import (
	"bytes"
	"errors"
	"maps"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

func entryKey(id wire.RangeID, index, term uint64) []byte {
	return diskKey(entryPrefix, uint64(id), index, term)
}

// capture returns the state as the raft bucket stores it, and its entries by their keys.
func (r *raftState) capture() (*wire.StoredRaft, map[string]*pb.Entry) {
	slots := map[wire.RangeID][]slot{}
	r.mu.Lock()
	stored := &wire.StoredRaft{Salt: r.salt, Sequence: r.sequence, Serial: r.serial, Identity: r.identity, Tombstones: maps.Clone(r.tombstones)}
	for id, l := range r.logs {
		l.mu.RLock()
		stored.Logs = append(stored.Logs, &wire.StoredLog{
			RangeId: uint64(id), ReplicaId: uint64(l.replica),
			Term: l.hard.term, Vote: l.hard.vote, Commit: l.hard.commit,
			TruncatedIndex: l.truncated.index, TruncatedTerm: l.truncated.term,
		})
		slots[id] = append(slots[id], l.slots...)
		l.mu.RUnlock()
	}
	r.mu.Unlock()

	entries := map[string]*pb.Entry{}
	for _, l := range stored.Logs {
		id := wire.RangeID(l.RangeId)
		for _, s := range slots[id] {
			term := s.entry.GetTerm()
			if len(l.Runs) == 0 || l.Runs[len(l.Runs)-1].Term != term {
				l.Runs = append(l.Runs, &wire.TermRun{Term: term})
			}
			l.Runs[len(l.Runs)-1].Entries++
			entries[string(entryKey(id, s.entry.GetIndex(), term))] = s.entry
		}
	}
	return stored, entries
}

// checkpoint returns the writes that make the raft bucket of s hold the present state, and the last journal frame that they cover. It
// compares with what is stored, so it writes only entries that are new or damaged.
func (r *raftState) checkpoint(s snapshot) (raftBatch, uint64, error) {
	stored, entries := r.capture()
	b := checkpointHead(stored)
	err := s.scan(diskKey(entryPrefix), nil, func(key, value []byte) error {
		if key[0] != entryPrefix {
			return errStop
		}
		e := entries[string(key)]
		if e == nil {
			b = append(b, write{key: bytes.Clone(key)})
		} else if body, ok := verifyRow(key, value); ok && bytes.Equal(body[1:], e.Data) {
			delete(entries, string(key))
		}
		return nil
	})
	if err != nil && !errors.Is(err, errStop) {
		return nil, 0, err
	}
	for key, e := range entries {
		b = append(b, checksummedRow([]byte(key), []byte{byte(e.GetType())}, e.Data))
	}
	return b, stored.Sequence, nil
}

func checkpointHead(stored *wire.StoredRaft) raftBatch {
	return raftBatch{numberRow(formatPrefix, format), checksummedRow(diskKey(checkpointPrefix), marshal(stored))}
}

// marshal panics on an error, since only a bug can make this package's messages invalid.
func marshal(m proto.Message) []byte {
	b, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	if err != nil {
		panic(err)
	}
	return b
}

// damagedEntries is a set of entries whose index and term are known, but not their payload.
type damagedEntries map[*pb.Entry]bool

// restore is the inverse of capture. entries has the bodies that passed their checksums; any other entry is added to damaged.
func restore(stored *wire.StoredRaft, entries map[string][]byte, damaged damagedEntries) *raftState {
	r := &raftState{
		salt: stored.Salt, sequence: stored.Sequence, serial: stored.Serial, identity: stored.Identity,
		logs: map[wire.RangeID]*raftLog{}, tombstones: map[uint64]uint64{},
	}
	maps.Copy(r.tombstones, stored.Tombstones)
	for _, s := range stored.Logs {
		id := wire.RangeID(s.RangeId)
		l := &raftLog{
			replica:   wire.ReplicaID(s.ReplicaId),
			hard:      hardState{s.Term, s.Vote, s.Commit},
			truncated: position{s.TruncatedIndex, s.TruncatedTerm},
		}
		r.logs[id] = l
		for _, run := range s.Runs {
			for range run.Entries {
				e := &pb.Entry{Index: new(l.last() + 1), Term: new(run.Term)}
				if body := entries[string(entryKey(id, *e.Index, run.Term))]; len(body) > 0 {
					e.Type, e.Data = pb.EntryType(body[0]).Enum(), payload(body[1:])
				} else {
					damaged[e] = true
				}
				l.push(e)
			}
		}
	}
	return r
}

// payload returns nil for no data, which is how Raft writes its empty entries.
func payload(data []byte) []byte {
	if len(data) == 0 {
		return nil
	}
	return data
}
