package storage

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"

	"github.com/dustin/go-humanize"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// RescueOptions configure Rescue.
type RescueOptions struct {
	// Header makes the state machine's header for a range that has lost its state. It must be set.
	Header func(LostRange) ([]byte, error)
	// SkipEntry, if set, is the data of an entry that raises the revision past those of any lost writes. It is appended only if range 1 has
	// no other replica. Otherwise recovery raises the revision.
	SkipEntry []byte
	// OnlyIfAlone refuses a store that may share a range with another, since lost votes or entries
	// could break consensus (A8).
	OnlyIfAlone bool
	// Disk defaults to RealDisk.
	Disk Disk
}

// LostRange is what the rest of a store says of a range whose state is lost.
type LostRange struct {
	Desc *wire.Descriptor
	// Revision is the highest of any record in the store.
	Revision int64
	// LastRangeID is the highest range ID that the store has heard of.
	LastRangeID wire.RangeID
	// Records holds the range's readable values outside KV, by tree key.
	Records map[string][]byte
}

// ErrReadable refuses to rescue a directory that Open accepts.
var ErrReadable = errors.New("the store needs no rescue")

// Rescue makes a closed store that Open calls ErrUnreadable usable again: it salvages the file,
// and rebuilds the lost Raft state and range states. It keeps the original files in a folder of
// set-aside/, which it returns. Each replica that may have lost something is quarantined until it
// is repaired or recovery accepts it. A store that may share a range with another is disqualified
// from voting (A8).
//
// ErrUnreadable means that nothing is left, or that OnlyIfAlone refused. Then, as
// after ErrReadable, no file has changed. If it is interrupted, it can be run again.
func Rescue(dir string, opts RescueOptions) (folder string, err error) {
	disk := cmp.Or[Disk](opts.Disk, RealDisk{})
	if _, err := os.Stat(dir); err != nil {
		return "", err
	}
	d, err := lockDirectory(dir)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, d.unlock()) }()
	if unused, err := d.unused(); err != nil || unused {
		return "", cmp.Or(err, fmt.Errorf("%w: %s holds none", ErrReadable, dir))
	}
	f, err := openFile(disk, d.path(storeName))
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("%w: %w", errNothingLeft, err)
	} else if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, f.close()) }()
	rs, err := newRescuer(f, d)
	if err != nil {
		return "", err
	}
	alone := rs.alone()
	if opts.OnlyIfAlone && !alone {
		return "", fmt.Errorf("%w, and may share its ranges with other nodes", ErrUnreadable)
	}
	if err := guard(func() error { return rs.rebuildLostRanges(alone, opts.Header) }); err != nil {
		return "", err
	}
	rs.reconcileLogs(opts.SkipEntry)
	if !alone {
		rs.log.identity.Disqualified = "it was rebuilt after damage, and may have forgotten votes"
	}
	return rs.write(disk, d)
}

var errNothingLeft = fmt.Errorf("%w: %s holds nothing to rescue; restore a backup", ErrUnreadable, storeName)

// rescuer holds what could be read of an unreadable store, and rebuilds the rest.
type rescuer struct {
	found *salvageResult
	inv   *inventory
	log   *replayedLog
	// knowsPeers means that the stored identity, with its list of peers, survived.
	knowsPeers bool
}

func newRescuer(f *file, d directory) (*rescuer, error) {
	found, err := f.salvageScan()
	if err != nil {
		return nil, err
	}
	inv, err := found.inventory()
	if err = errors.Join(err, checkFormat(found.format)); err != nil {
		return nil, err
	}
	var files [2][]byte
	var whole [2]bool
	for i, name := range journalNames {
		if files[i], whole[i], err = readDamagedFile(d.path(name)); err != nil {
			return nil, err
		}
	}
	// An unreadable block of the journal may have held the newest frames, and a replay would not notice that they are missing.
	unread := !whole[0] || !whole[1]
	if _, _, _, err := recoverRaft(inv, files); err == nil && !unread {
		return nil, ErrReadable
	}
	if len(inv.ranges) == 0 && inv.ownerless == 0 {
		return nil, errNothingLeft
	}
	rs := &rescuer{found: found, inv: inv, log: replayDamaged(inv, files)}
	rs.log.incomplete = rs.log.incomplete || unread
	// A stale checkpoint from before the store joined its cluster has no usable identity.
	if rs.knowsPeers = rs.log.identity.GetClusterId() != 0; !rs.knowsPeers {
		rs.log.identity = identityOf(inv)
	}
	return rs, nil
}

// identityOf rebuilds an identity from the range states. They do not hold the cluster's ID, so it makes a new one.
func identityOf(inv *inventory) *wire.Identity {
	identity := &wire.Identity{StoreId: randomID(), ClusterId: randomID(), TreeSeed: randomID()}
	for _, r := range inv.bySpan {
		identity.TreeSeed = r.TreeSeed
		for _, replica := range r.State.Desc.Replicas {
			if replica.ReplicaId == r.ReplicaId {
				identity.StoreId = replica.StoreId
			}
		}
	}
	return identity
}

func (rs *rescuer) soleReplica(r *loadedRange) bool {
	replicas := r.State.Desc.Replicas
	return len(replicas) == 1 && replicas[0].StoreId == rs.log.identity.StoreId
}

// alone reports whether no other store can have a replica of any of this one's ranges.
func (rs *rescuer) alone() bool {
	if slices.ContainsFunc(rs.inv.bySpan, func(r *loadedRange) bool { return !rs.soleReplica(r) }) {
		return false
	}
	if !rs.knowsPeers {
		return rs.inv.hasAllRanges() && len(gaps(rs.inv.bySpan)) == 0
	}
	id := rs.log.identity
	if !slices.ContainsFunc(id.Peers, func(p *wire.Peer) bool {
		return p.StoreId != id.StoreId && !slices.Contains(id.RemovedStores, p.StoreId) && !slices.Contains(id.ReplacedStores, p.StoreId)
	}) {
		return true
	}
	// The cluster has other nodes, so the store is alone only if no lost or unapplied write can have added a replica.
	return rs.inv.hasAllRanges() && !rs.log.incomplete && !rs.log.mayChangeReplicas(rs.inv)
}

// gaps returns the spans that none of the ranges, which are in key order, owns.
func gaps(ranges []*loadedRange) (spans []*wire.Descriptor) {
	var from []byte
	for _, r := range ranges {
		d := r.State.Desc
		if bytes.Compare(from, d.Start) < 0 {
			spans = append(spans, &wire.Descriptor{Start: from, End: d.Start})
		}
		if from = d.End; len(from) == 0 {
			return spans
		}
	}
	return append(spans, &wire.Descriptor{Start: from})
}

// rebuildLostRanges creates ranges for the spans whose state is lost. It must run under guard.
func (rs *rescuer) rebuildLostRanges(alone bool, header func(LostRange) ([]byte, error)) error {
	if rs.inv.hasAllRanges() {
		return nil
	}
	spans := gaps(rs.inv.bySpan)
	occupied := make([]bool, len(spans))
	lost, first := LostRange{LastRangeID: wire.FirstRange}, map[string][]byte{}
	for row := range rs.found.rows.from(nil) {
		r := Record(row.value)
		if !holdsRecord(row.key) || rs.inv.removed[r.location()] {
			continue
		}
		var key []byte // A record of range 1 outside KV goes with the first span.
		if r.isKV() {
			lost.Revision, key = max(lost.Revision, r.version().Rev), r.key()[len(KVPrefix):]
		} else if r.location().major != uint64(wire.FirstRange) {
			continue
		} else if r.intact() {
			first[string(r.key())] = bytes.Clone(r.Value())
		}
		if i := slices.IndexFunc(spans, func(d *wire.Descriptor) bool { return d.Contains(key) }); i >= 0 {
			occupied[i] = true
		}
	}
	for id := range rs.log.tombstones {
		lost.LastRangeID = max(lost.LastRangeID, wire.RangeID(id))
	}
	for id := range rs.inv.ranges {
		lost.LastRangeID = max(lost.LastRangeID, id)
	}
	for i, span := range spans {
		if !alone && !occupied[i] {
			continue
		}
		r := rs.newRange(span, alone)
		if lost.Desc, lost.Records = span, nil; span.ID() == wire.FirstRange {
			lost.Records = first
		}
		var err error
		if r.State.Machine, err = header(lost); err != nil {
			return err
		}
		rs.inv.ranges[span.ID()] = &loadedRange{StoredRange: r}
	}
	return nil
}

// newRange completes the descriptor of a span, and returns a state for it.
func (rs *rescuer) newRange(d *wire.Descriptor, alone bool) *wire.StoredRange {
	// A rebuilt range gets a random ID above this. Range 1 allocates IDs by counting up, and never gets that far.
	const unusedIDs = 1 << 40
	d.RangeId = unusedIDs + randomID()%unusedIDs
	if len(d.Start) == 0 {
		d.RangeId = uint64(wire.FirstRange)
	}
	replica, at := max(rs.log.tombstones[d.RangeId], 1), position{wire.InitialIndex, wire.InitialTerm}
	// Count the whole log as applied. How much really was is unknown, and applying an entry twice could undo a later one.
	if l := rs.log.logs[d.ID()]; l != nil && l.last() > 0 {
		replica, at.index = uint64(l.replica), l.last()
		at.term, _ = l.term(at.index) // A log holds its last entry.
	}
	d.Generation, d.Replicas = 1, []*wire.Replica{{ReplicaId: replica, StoreId: rs.log.identity.StoreId}}
	if !alone { // A voter that never answers stands in for the unknown replicas, so that the range elects no leader.
		d.Replicas = append(d.Replicas, &wire.Replica{ReplicaId: replica + 1, StoreId: randomID()})
	}
	d.NextReplicaId = replica + uint64(len(d.Replicas))
	return &wire.StoredRange{
		State:     &wire.RangeState{Desc: d, AppliedIndex: at.index, AppliedTerm: at.term, Terms: []*wire.TermStart{{Term: at.term, Index: at.index}}},
		ReplicaId: replica, TreeSeed: rs.log.identity.TreeSeed,
		// A count of -1 never matches, so missing users and roles count as lost, and not as auth being off.
		Versions: -1, Buckets: []string{"auth"},
		QuarantineCause: "its state was lost, and was rebuilt from the records that are left",
	}
}

// reconcileLogs gives each range a log that agrees with its state, and marks those that may have lost entries.
func (rs *rescuer) reconcileLogs(skipEntry []byte) {
	for id, l := range rs.log.logs {
		if rs.inv.stateOf(id, l.replica) == nil && l.truncated.index > 0 {
			// Open takes a log with no state for a merged range, and would refuse for ever an ID that a later split may use again.
			delete(rs.log.logs, id)
			delete(rs.log.tombstones, uint64(id))
		}
	}
	anyLost := false
	for _, r := range rs.inv.ranges {
		if rs.log.reconcile(r.StoredRange, rs.soleReplica(r)) || !rs.inv.hasAllRanges() {
			anyLost, r.QuarantineCause = true, cmp.Or(r.QuarantineCause, "part of its Raft state was lost, perhaps with its newest writes")
		}
	}
	first, l := rs.inv.ranges[wire.FirstRange], rs.log.logs[wire.FirstRange]
	if anyLost && skipEntry != nil && first != nil && l != nil && rs.soleReplica(first) {
		// The skip entry comes last, so that the entries before the loss apply as they did.
		term, _ := l.term(l.last()) // A log holds its last entry.
		l.push(&pb.Entry{Index: new(l.last() + 1), Term: &term, Data: skipEntry})
		first.QuarantineCause = cmp.Or(first.QuarantineCause, "another range may have lost its newest writes") + "; the revision will jump, and all history be compacted"
	}
}

// write replaces the store's files. The new store.db has a new salt, so a crash before the journal is replaced too leaves the store
// unreadable, and Open writes to none of the originals.
func (rs *rescuer) write(disk Disk, d directory) (folder string, err error) {
	if needs := rs.found.room() - d.free(disk); needs > 0 {
		return "", fmt.Errorf("the store is damaged, and rebuilding it needs %s more of free disk", humanize.IBytes(uint64(needs)))
	}
	r, err := newFileCopy(disk, d)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, r.abandon()) }()
	raft := rs.log.raftState
	raft.salt, raft.serial = randomID(), 0
	if rs.log.incomplete { // The store may have forgotten peers too. Any peer that knows it must see it as rolled back (A8).
		raft.sequence = 0
	}
	rows, _, err := raft.checkpoint(r.snapshot)
	if err != nil {
		return "", err
	}
	states := map[wire.RangeID]write{}
	for id, stored := range rs.inv.ranges {
		stored.Index = nil // The index may not match the records, so the next start builds it from them.
		states[id] = rangeWrite(id, stored.StoredRange)
	}
	for _, row := range append(slices.AppendSeq(rows, maps.Values(states)), numberRow(manifestPrefix, manifestOf(states))) {
		r.add(row)
	}
	err = r.fill(context.Background(), func(yield func(write) bool) {
		for row := range rs.found.rows.from(diskKey(rangePrefix + 1)) {
			if row.key[0] != manifestPrefix && !yield(row) {
				return
			}
		}
	})
	if err != nil {
		return "", err
	}
	folder, err = d.setAside(damagedPrefix, func(folder string) error {
		return d.transferStore(linkOrCopy, folder)
	})
	if err != nil {
		return "", err
	}
	if err := disk.Commit(func() error { return d.promote(copyName) }); err != nil {
		return "", err
	}
	if err := d.remove(journalNames[:]...); err != nil {
		return "", err
	}
	return folder, createJournal(disk, d, raft.salt)
}
