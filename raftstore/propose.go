package raftstore

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// A log entry's data is a kind, the ID of the proposal, and the kind's message.
type entryKind byte

const (
	kindCommands entryKind = 1
	kindCheck    entryKind = 2
	kindChange   entryKind = 3
	// kindSkip has no body, and is never proposed: see SkipEntry.
	kindSkip entryKind = 4

	entryHeaderBytes = 9
	maxProposals     = 4096
)

var errMalformedEntry = errors.New("malformed log entry")

func encodeEntry(kind entryKind, id uint64, body proto.Message) ([]byte, error) {
	data := make([]byte, 1, entryHeaderBytes+proto.Size(body))
	data[0] = byte(kind)
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(binary.BigEndian.AppendUint64(data, id), body)
}

// SkipEntry returns the data of an entry that has range 1 skip revisions. It is for storage.Rescue.
func SkipEntry() []byte { return binary.BigEndian.AppendUint64([]byte{byte(kindSkip)}, 0) }

func decodeEntry(data []byte) (kind entryKind, id uint64, body []byte, err error) {
	if len(data) < entryHeaderBytes || entryKind(data[0]) < kindCommands || entryKind(data[0]) > kindSkip {
		return 0, 0, nil, errMalformedEntry
	}
	return entryKind(data[0]), binary.BigEndian.Uint64(data[1:]), data[entryHeaderBytes:], nil
}

// outcome is what became of a proposal.
type outcome struct {
	index   uint64
	results *wire.Results
	err     error
}

// proposal is an entry whose proposer waits. A term has one leader, so term and id identify it.
type proposal struct {
	term, id uint64
	// ours is set once this replica is known to lead in term. Until then an entry
	// with the same term and id is another leader's.
	ours atomic.Bool
	// commands saves the proposer from decoding its own entry.
	commands *wire.Entry
	deadline time.Time
	done     func(outcome)
}

// proposals holds those that are undecided. Whoever removes one calls its done.
type proposals struct {
	mu      sync.Mutex
	lastID  uint64
	pending []*proposal
}

func (ps *proposals) add(p *proposal) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if len(ps.pending) >= maxProposals {
		return false
	}
	ps.lastID++
	p.id = ps.lastID
	ps.pending = append(ps.pending, p)
	return true
}

func (ps *proposals) find(term, id uint64) *proposal {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, p := range ps.pending {
		if p.term == term && p.id == id && p.ours.Load() {
			return p
		}
	}
	return nil
}

func (ps *proposals) empty() bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return len(ps.pending) == 0
}

func (ps *proposals) finishAll(result outcome, matches func(*proposal) bool) {
	var finished []*proposal
	ps.mu.Lock()
	ps.pending = slices.DeleteFunc(ps.pending, func(p *proposal) bool {
		if matches(p) {
			finished = append(finished, p)
			return true
		}
		return false
	})
	ps.mu.Unlock()
	for _, p := range finished {
		p.done(result)
	}
}

func (ps *proposals) finish(p *proposal, result outcome) {
	ps.finishAll(result, func(other *proposal) bool { return other == p })
}

// outlived refuses proposals older than an applied term: terms only rise along the log.
func (ps *proposals) outlived(appliedTerm uint64) {
	ps.finishAll(outcome{err: ErrNotLeader}, func(p *proposal) bool { return p.term < appliedTerm })
}

func (ps *proposals) expire() {
	now := time.Now()
	ps.finishAll(outcome{err: ErrUnknownOutcome}, func(p *proposal) bool { return now.After(p.deadline) })
}

func (ps *proposals) abandon() {
	ps.finishAll(outcome{err: ErrUnknownOutcome}, func(*proposal) bool { return true })
}

// Propose appends entry if the replica serves as leader in term, in the order
// of the calls. It calls done once, possibly before it returns; done must not
// block. After ErrNotLeader or ErrBusy the entry will never be applied. After
// ErrUnknownOutcome it still might.
func (r *Replica) Propose(term uint64, entry *wire.Entry, done func(*wire.Results, error)) {
	p := &proposal{term: term, commands: entry, done: func(o outcome) { done(o.results, o.err) }}
	r.propose(p, kindCommands, entry, appendNormal)
}

func appendNormal(g *group, data []byte) error {
	if g.outrunsRoom() || g.node.Propose(data) != nil {
		return ErrBusy
	}
	return nil
}

func (r *Replica) propose(p *proposal, kind entryKind, body proto.Message, appendTo func(*group, []byte) error) {
	p.deadline = time.Now().Add(requestTimeout)
	if !r.proposals.add(p) {
		p.done(outcome{err: ErrBusy})
		return
	}
	data, err := encodeEntry(kind, p.id, body)
	if err != nil {
		r.proposals.finish(p, outcome{err: fmt.Errorf("encode proposal: %w", err)})
		return
	}
	posted := r.store.scheduler.post(func() {
		err := ErrNotLeader
		if g := r.group(); g != nil {
			if g.wake(); g.serves(p.term) {
				p.ours.Store(true)
				err = appendTo(g, data)
			}
		}
		if err != nil {
			r.proposals.finish(p, outcome{err: err})
		}
	})
	if !posted {
		r.proposals.finish(p, outcome{err: ErrNotLeader})
	}
}

// proposeAndWait proposes in the current term, and returns the entry's index once it is applied.
func (r *Replica) proposeAndWait(ctx context.Context, kind entryKind, body proto.Message, appendTo func(*group, []byte) error) (uint64, error) {
	answer := make(chan outcome, 1)
	r.propose(&proposal{term: r.Leadership().Term, done: func(o outcome) { answer <- o }}, kind, body, appendTo)
	result, err := await(ctx, r.store, answer)
	if err != nil {
		return 0, err
	}
	return result.index, result.err
}

func (g *group) serves(term uint64) bool {
	g.observe()
	leadership := g.replica.Leadership()
	return leadership.Serving && leadership.Term == term
}
