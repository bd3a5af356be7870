package storage

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"
	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// A frame is one synced write to the journal: a header, a wire.JournalGroup, and
// the payloads of its entries. Each of the three has its own checksums, so a
// damaged payload costs only that entry. These are the offsets in the header.
const (
	saltAt          = 0
	sequenceAt      = 8
	groupLenAt      = 16
	payloadsLenAt   = 24
	groupSumAt      = 32
	headerSumAt     = 40
	frameHeaderSize = 48
)

// encodeFrame builds a frame in buf.
func encodeFrame(buf []byte, salt, sequence uint64, requests []request) []byte {
	var group wire.JournalGroup
	for _, r := range requests {
		if r.op == nil {
			continue
		}
		for _, e := range r.entries {
			r.op.Entries = append(r.op.Entries, &wire.JournalEntry{
				Term: e.GetTerm(), Type: int32(e.GetType()), Size: uint64(len(e.Data)), Checksum: xxh3.Hash(e.Data),
			})
		}
		group.Ops = append(group.Ops, r.op)
	}
	encoded := marshal(&group)
	buf = append(append(buf[:0], make([]byte, frameHeaderSize)...), encoded...)
	for _, r := range requests {
		for _, e := range r.entries {
			buf = append(buf, e.Data...)
		}
	}
	le.PutUint64(buf[saltAt:], salt)
	le.PutUint64(buf[sequenceAt:], sequence)
	le.PutUint64(buf[groupLenAt:], uint64(len(encoded)))
	le.PutUint64(buf[payloadsLenAt:], uint64(len(buf)-frameHeaderSize-len(encoded)))
	le.PutUint64(buf[groupSumAt:], xxh3.Hash(encoded))
	le.PutUint64(buf[headerSumAt:], xxh3.Hash(buf[:headerSumAt]))
	return buf
}

// frame is a frame, found in a journal file, whose header passed its checksum.
type frame struct {
	sequence     uint64
	file, offset int
	data         []byte // nil if the file ends too soon
}

// findFrames returns the frames in a file, stale ones included, and skips whatever lies between
// them. Each frame starts with the store's random salt, so a client's value cannot imitate one. It
// corrects, in data, a flipped bit in a header that starts the file or follows a frame.
func findFrames(file int, data []byte, salt uint64) []frame {
	var frames []frame
	mark := le.AppendUint64(nil, salt)
	corrector := newCorrector()
	for at, due := 0, 0; ; {
		if header := data[at:min(at+frameHeaderSize, len(data))]; at == due && len(header) == frameHeaderSize {
			corrector.correctBit(header, func() bool { return validFrameHeader(header) })
		}
		skip := bytes.Index(data[at:], mark)
		if at += skip; skip < 0 || at+frameHeaderSize > len(data) {
			return frames
		}
		rest := data[at:]
		if !validFrameHeader(rest) {
			at++
			continue
		}
		f := frame{sequence: le.Uint64(rest[sequenceAt:]), file: file, offset: at}
		// The journal leaves room for one more header after each frame, so a file without it was truncated.
		room := uint64(len(rest))
		if size := frameHeaderSize + min(le.Uint64(rest[groupLenAt:]), room) + min(le.Uint64(rest[payloadsLenAt:]), room); size+frameHeaderSize <= room {
			f.data = rest[:size]
		}
		frames = append(frames, f)
		// Skip the frame's body. A newer frame that starts inside it would have overwritten its header too.
		at += max(len(f.data), frameHeaderSize)
		due = at
	}
}

func validFrameHeader(header []byte) bool {
	return le.Uint64(header[headerSumAt:]) == xxh3.Hash(header[:headerSumAt])
}

// decode returns the frame's changes, and notes which of their entries are damaged.
// It corrects a flipped bit in the list of changes, and in an entry that was not applied.
func (f frame) decode(corrector *corrector, damaged damagedEntries, applied func(*wire.JournalOp) uint64) (requests []request, ok bool) {
	if f.data == nil {
		return nil, false
	}
	body := f.data[frameHeaderSize:]
	encoded, payloads := body[:le.Uint64(f.data[groupLenAt:])], body[le.Uint64(f.data[groupLenAt:]):]
	var group wire.JournalGroup
	if !corrector.correctTo(encoded, le.Uint64(f.data[groupSumAt:])) || proto.Unmarshal(encoded, &group) != nil {
		return nil, false
	}
	for _, op := range group.Ops {
		r := request{op: op}
		for i, stored := range op.Entries {
			if stored.Size > uint64(len(payloads)) {
				return nil, false
			}
			e := &pb.Entry{Index: new(op.Index + uint64(i)), Term: new(stored.Term), Type: pb.EntryType(stored.Type).Enum()}
			data := payloads[:stored.Size]
			if xxh3.Hash(data) == stored.Checksum || e.GetIndex() > applied(op) && corrector.correctTo(data, stored.Checksum) {
				e.Data = payload(bytes.Clone(data))
			} else {
				damaged[e] = true
			}
			r.entries, payloads = append(r.entries, e), payloads[stored.Size:]
		}
		requests = append(requests, r)
	}
	return requests, true
}

// journalEnd is where writing resumes after a replay of the journal.
type journalEnd struct {
	file, offset int
	newest       [2]uint64 // the last sequence number in each file
	torn         *frame    // a torn last frame, to be erased since its sequence number will be used again
}

// frames returns the frames of both files in order. If a file is not this store's, it returns an error as well.
func (r *raftState) frames(files [2][]byte) (frames []frame, err error) {
	for i, data := range files {
		frames = append(frames, findFrames(i, data, r.salt)...)
		if len(data) < frameHeaderSize || le.Uint64(data) != r.salt {
			err = fmt.Errorf("%w: %s is empty, overwritten or another store's", ErrUnreadable, journalNames[i])
		}
	}
	slices.SortFunc(frames, func(a, b frame) int { return cmp.Compare(a.sequence, b.sequence) })
	return frames, err
}

// replay applies the frames that follow the checkpoint. A frame is written only
// once the one before it is durable, so only the newest can be torn: anything
// else that is missing is damage. applied says how far a replica's state goes.
func (r *raftState) replay(files [2][]byte, damaged damagedEntries, applied func(*wire.JournalOp) uint64) (t journalEnd, _ error) {
	frames, err := r.frames(files)
	if err != nil {
		return t, err
	}
	corrector := newCorrector()
	for i, f := range frames {
		newest := i == len(frames)-1
		if newest && f.data == nil {
			return t, fmt.Errorf("%w: %s is cut short", ErrUnreadable, journalNames[f.file])
		}
		if f.sequence > r.sequence {
			requests, ok := f.decode(corrector, damaged, applied)
			if next := r.sequence + 1; f.sequence != next || !ok && !newest {
				return t, fmt.Errorf("%w: write %d is missing from the journal", ErrUnreadable, next)
			}
			if newest && (!ok || needsDamaged(requests, damaged, applied)) {
				t.torn = &f
				break
			}
			for _, q := range requests {
				if err := r.apply(q.op, q.entries); err != nil {
					return t, fmt.Errorf("%w: journal write %d: %w", ErrUnreadable, f.sequence, err)
				}
			}
			r.sequence = f.sequence
		}
		t.file, t.offset, t.newest[f.file] = f.file, f.offset+len(f.data), f.sequence
	}
	return t, nil
}

func needsDamaged(requests []request, damaged damagedEntries, applied func(*wire.JournalOp) uint64) bool {
	for _, q := range requests {
		for _, e := range q.entries {
			if damaged[e] && e.GetIndex() > applied(q.op) {
				return true
			}
		}
	}
	return false
}
