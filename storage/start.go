package storage

import (
	"errors"
	"fmt"
	"time"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// This file turns what a start has read into replicas.

// startReplicas starts the flusher and the collector, and gives each replica its state. An index
// that is missing or damaged is built from the records. A crash during that loses nothing but the work.
func (e *Engine) startReplicas(inv *inventory) error {
	e.resume(inv)
	var unindexed []*wire.StoredRange
	var strays bool
	for id, stored := range inv.ranges {
		roots, now, err := e.loadIndex(stored.StoredRange, inv.tail[id], inv.salvaged)
		if inv.counters == nil { // Without the counters, new pages could take the IDs of lost pages that this index names.
			err = errNoIndex
		}
		if errors.Is(err, mst.ErrDamaged) {
			e.log.Warn("the index is damaged, and is rebuilt from the records", "range", id, "error", err)
			e.scrubDue.note()
		} else if err != nil && !errors.Is(err, errNoIndex) {
			return err
		}
		switch r := e.replicas[id]; {
		case r == nil || inv.stateOf(id, r.ID()) == nil: // A crash interrupted the replica's deletion.
			if e.flusher.taken.ranges[id], strays = rangeWrite(id, nil), strays || err != nil; err == nil {
				e.drop(e.newDetached(id, now.keys), 0)
			}
			e.enqueueNewRoots(nil)
		case err != nil:
			unindexed = append(unindexed, stored.StoredRange)
		default:
			e.flusher.index.roots[id], e.flusher.index.behind[id] = roots, r
			e.setLoadedView(r, stored.StoredRange, now)
		}
	}
	// A pin at serial number 0 stops all purging of records until every replica has its index.
	p := &pin{}
	e.pins[p] = struct{}{}
	defer e.unpin(p)
	e.running.Go(e.flusher.run)
	e.running.Go(e.collector.run)
	if len(unindexed) > 0 || strays {
		if err := e.indexAtStart(unindexed, p); err != nil {
			return err
		}
	}
	e.collector.mayList.Store(true)
	e.collector.wake.Ring()
	return nil
}

// resume sets up the flusher, the replicas without their states, and the detached trees, as the last flush left them.
func (e *Engine) resume(inv *inventory) {
	f := e.flusher
	e.serial = inv.numbers[serialPrefix]
	e.raft.mu.Lock()
	for id, l := range e.raft.logs {
		e.replicas[id] = e.newReplica(id, l)
	}
	e.raft.mu.Unlock()
	f.ranges = inv.rangeRows
	f.newest = progress{serial: e.serial, applied: map[*raftLog]uint64{}, sequence: inv.raft.Sequence}
	for id, r := range e.replicas {
		if state := inv.stateOf(id, r.ID()); state != nil {
			f.newest.applied[r.log] = state.AppliedIndex
		}
	}
	f.checkpointDue.Store(true)
	if f.deletes.nextList = max(inv.counters.GetNextDeleteList(), inv.nextList); inv.nextList > 0 {
		f.deletes.stored = []listGroup{{f.deletes.nextList, horizon{serial: max(e.serial, 1)}}}
	}
	f.pagePurger.versionBytes = typicalVersionBytes
	f.index = indexWriter{
		checkpoint: e.cache.NewCheckpoint(max(mst.PageID(inv.counters.GetNextPage()), inv.nextPage), checksumSize),
		roots:      map[wire.RangeID]index{}, behind: map[wire.RangeID]*Replica{},
		serial: inv.counters.GetIndexCheckpoint(), tail: inv.tailSize, storedTail: inv.tailKeys, pageBytes: max(inv.counters.GetPageBytes(), inv.pageBytes),
	}
	// Usage needs the recent record sizes to tell which free pages are too scattered to use.
	e.pending.recent = inv.recent
	e.pending.recent.before = max(inv.recent.before, int(inv.counters.GetLargestRecent()))
	for id, stored := range inv.trees {
		tree := e.cache.Open(stored.TreeSeed, stored.Root)
		t := &detachedTree{id: id, owner: wire.RangeID(stored.RangeId), tree: tree, dropped: true, successor: wire.RangeID(stored.Successor)}
		if r := e.replicas[t.owner]; r != nil && r.partial == nil && stored.Resumable != nil && inv.counters != nil {
			r.partial, t.dropped, t.resumable = t, false, stored.Resumable
		}
		e.detached[id], e.nextTree = t, max(e.nextTree, id+1)
	}
}

// indexAtStart builds the missing indexes, and has the records that no replica owns purged.
func (e *Engine) indexAtStart(ranges []*wire.StoredRange, p *pin) error {
	e.mu.RLock()
	indexed, began := e.holders(), time.Now()
	e.mu.RUnlock()
	var strays []change
	rebuilt, err := e.rebuildIndexes(e.alive, ranges, p, func(r foundRecord) error {
		if v := indexed.view(wire.RangeID(r.at.major), r.key); v != nil && r.belongsTo(v.state.Desc) {
			return nil
		}
		if strays = append(strays, change{at: r.at}); len(strays) == deleteListSize {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.enqueue(strays)
			strays = nil
		}
		return nil
	})
	buckets := make([][]string, len(ranges))
	for i := 0; i < len(ranges) && err == nil; i++ {
		buckets[i], err = bucketsOf(rebuilt[i].keys.Impatient())
	}
	if err != nil {
		return fmt.Errorf("build the index: %w", err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	var versions int64
	for i, stored := range ranges {
		found := tallyOf(rebuilt[i].keys.Totals())
		if versions += found.Versions; found == (Tally{stored.Versions, stored.Sum}) {
			stored.Buckets = buckets[i]
		} else if stored.QuarantineCause == "" { // A7
			stored.QuarantineCause = fmt.Sprintf("its records do not add up: found %d, expected %d", found.Versions, stored.Versions)
		}
		r := e.replicas[stored.State.Desc.ID()]
		e.setLoadedView(r, stored, rebuilt[i])
		e.enqueueNewRoots(nil, r)
	}
	e.enqueue(strays)
	e.log.Info("built the index from the records", "ranges", len(ranges), "records", versions, "took", time.Since(began).Round(time.Millisecond))
	return nil
}

func (e *Engine) setLoadedView(r *Replica, stored *wire.StoredRange, x index) {
	r.latest = &View{replica: r, state: stored.State, index: x, serial: e.serial, tally: Tally{stored.Versions, stored.Sum}, buckets: stored.Buckets}
	r.view.Store(r.latest)
	if stored.ScrubDue {
		e.scrubDue.note()
	}
	if stored.QuarantineCause != "" {
		r.quarantine.Store(&stored.QuarantineCause)
		e.log.Warn("the replica needs repair", "range", r.rangeID, "reason", stored.QuarantineCause)
	} else {
		r.dispute.Store(stored.Dispute)
	}
}
