package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// maxRepairs is the most damaged pages that are rebuilt from one scan of the records.
const maxRepairs = 1024

// CauseIndexRebuilt is the QuarantineCause of a replica whose whole index had to be rebuilt. It has no other known fault, so
// Stage.SealRestored may bring it back.
const CauseIndexRebuilt = "part of its index is damaged, and its records are not those that the index listed"

var errRebuilding = fmt.Errorf("%w: its index is being rebuilt", ErrStale)

var errEnoughDamage = errors.New("enough damaged pages for one scan")

// pageRepair is a damaged page of a view's index, and what has been collected to replace it.
type pageRepair struct {
	mst.Damage
	view      *View
	collected *treeBuilder
}

func (r pageRepair) wants(key string) bool {
	start, end, needed := r.Span()
	return needed && start <= key && (end == "" || key < end)
}

// repairIndexes checks every page of the replicas' indexes, and rebuilds the damaged ones
// from the records (I3). Callers that come while it runs share that run.
func (e *Engine) repairIndexes(ctx context.Context) error {
	return e.pages.repair.join(ctx, func(ctx context.Context) error {
		// The keys come first, since attachments are derived from them.
		if err := e.repairTrees(ctx, func(x index) mst.Tree { return x.keys }, e.collectKeys); err != nil {
			return err
		}
		return e.repairTrees(ctx, func(x index) mst.Tree { return x.attachments }, collectAttachments)
	})
}

// repairTrees repairs one of the two trees of every replica.
func (e *Engine) repairTrees(ctx context.Context, treeOf func(index) mst.Tree, collect func(context.Context, []pageRepair) error) error {
	for more := true; more; {
		views, p := e.pinLatest()
		repairs, err := e.findDamage(ctx, views, treeOf, p)
		if more = errors.Is(err, errEnoughDamage); more || err == nil && len(repairs) > 0 {
			e.log.Warn("rebuilding damaged pages of the index from the records", "pages", len(repairs))
			e.scrubDue.met.Add(1) // Due at once, since readers go on as soon as their page is back. The scrub is woken only on success.
			if err = collect(ctx, repairs); err == nil {
				err = e.restorePages(ctx, repairs)
			}
			if err == nil {
				e.scrubDue.note()
			}
		}
		if e.unpin(p); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) findDamage(ctx context.Context, views []*View, treeOf func(index) mst.Tree, p *pin) (repairs []pageRepair, _ error) {
	for _, v := range views {
		err := treeOf(v.index).Check(ctx.Err, func(d mst.Damage) error {
			if repairs = append(repairs, pageRepair{d, v, e.newTreeBuilder(v.keys.Seed(), p)}); len(repairs) == maxRepairs {
				return errEnoughDamage
			}
			return nil
		})
		if err != nil {
			return repairs, err
		}
	}
	return repairs, nil
}

func (e *Engine) collectKeys(ctx context.Context, repairs []pageRepair) error {
	repairs = slicesx.Filter(repairs, func(r pageRepair) bool { _, _, needed := r.Span(); return needed })
	if len(repairs) == 0 {
		return nil
	}
	return e.scanLiveRecords(ctx, neededByAny(repairs), func(found foundRecord) error {
		for _, r := range repairs { // Several may be of one key's history tree.
			if r.wants(found.key) && found.belongsTo(r.view.state.Desc) {
				r.Collect(r.collected.editor, found.key, found.version)
				if err := r.collected.added(); err != nil {
					return err
				}
			}
		}
		return nil
	}, func(int) {})
}

// neededByAny returns a test of whether a record's key is in the span of one of the repairs. It runs for every record in the file.
func neededByAny(repairs []pageRepair) func(Record) bool {
	type span struct{ start, end string }
	spans := slicesx.Map(repairs, func(r pageRepair) span {
		start, end, _ := r.Span()
		return span{start, cmp.Or(end, "\xff")} // Tree keys start with a bucket's name.
	})
	slices.SortFunc(spans, func(a, b span) int { return strings.Compare(a.start, b.start) })
	for i := 1; i < len(spans); i++ {
		spans[i].end = max(spans[i].end, spans[i-1].end)
	}
	return func(r Record) bool {
		i := sort.Search(len(spans), func(i int) bool { return spans[i].start > string(r.key()) })
		return i > 0 && string(r.key()) < spans[i-1].end
	}
}

func collectAttachments(_ context.Context, repairs []pageRepair) error {
	for len(repairs) > 0 {
		view := repairs[0].view
		n := 1
		for n < len(repairs) && repairs[n].view == view {
			n++
		}
		err := eachAttachment(view.keys.Impatient(), func(attachment string) error {
			for _, r := range repairs[:n] {
				if r.wants(attachment) {
					r.Collect(r.collected.editor, attachment, attachmentVersion(attachment))
					return r.collected.added()
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
		repairs = repairs[n:]
	}
	return nil
}

// restorePages writes the damaged pages again. If the records do not match a page's hash, it rebuilds that replica's whole index.
func (e *Engine) restorePages(ctx context.Context, repairs []pageRepair) error {
	var mismatched []*Replica
	for _, r := range repairs {
		collected, err := r.collected.finish()
		if err == nil {
			err = e.flusher.restorePage(r.Damage, collected)
		}
		if err != nil && !errors.Is(err, mst.ErrDamaged) {
			return err
		}
		if err != nil && !slices.Contains(mismatched, r.view.replica) && r.view.replica.stillLacks(r.Damage) {
			mismatched = append(mismatched, r.view.replica)
		}
	}
	for _, r := range mismatched {
		if err := e.rebuildReplica(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// stillLacks reports whether the replica's present index has the damaged page. If it has dropped
// the page since the check, the records may have changed with it, and nothing is wrong.
func (r *Replica) stillLacks(d mst.Damage) bool {
	v := r.View()
	return !r.deleted.Load() && (v.keys.Has(d) || v.attachments.Has(d))
}

// rebuildReplica quarantines a replica, and gives it an index of whatever records it has, and of those that its sound pages list.
func (e *Engine) rebuildReplica(ctx context.Context, r *Replica) error {
	// Refuse stages meanwhile. A pull skips subtrees with the right hash, so it would install the damaged page again.
	e.pages.rebuilding.Store(r)
	defer e.pages.rebuilding.Store(nil)
	if r.Dispute() != nil {
		r.markQuarantined(CauseIndexRebuilt + ", and its root was in dispute")
	}
	r.markQuarantined(CauseIndexRebuilt)
	e.log.Warn("the replica needs repair", "range", r.rangeID, "reason", r.QuarantineCause())
	// The scan must see the last writes. If they cannot be flushed, the next reader of the page tries again.
	flushing, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := e.Flush(flushing); err != nil {
		return fmt.Errorf("%w: the store cannot write: %v", mst.ErrDamaged, err)
	}
	old, p := r.View(), e.newPin(0)
	defer e.unpin(p)
	rebuilt, err := e.rebuildIndexes(ctx, []*wire.StoredRange{{State: old.state, TreeSeed: old.keys.Seed()}}, p, nil)
	if err != nil {
		return err
	}
	x, err := e.keepListed(ctx, old.keys, rebuilt[0].keys, p)
	if err != nil && !r.deleted.Load() {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err == nil && r.latest == old { // Otherwise a pull has replaced the state, or the replica is gone.
		r.latest = r.newView(old.state, x, old.buckets)
		r.latest.tally, r.latest.installs = old.tally, old.installs+1
		e.dropPartial(r) // An interrupted pull's tree may share the damaged page.
		e.enqueueNewRoots(nil, r)
		r.view.Store(r.latest)
	}
	return nil
}

// keepListed returns an index of rebuilt, and of the other versions that the sound pages of old list. Their records are missing, and
// without them their keys would look absent instead of lost (K1).
func (e *Engine) keepListed(ctx context.Context, old, rebuilt mst.Tree, p *pin) (index, error) {
	b := e.newTreeBuilder(old.Seed(), p)
	b.editor = rebuilt.Impatient().Edit()
	err := old.Readable(ctx.Err, func(key string, v mst.Version) error {
		item, err := b.editor.Get(key)
		if err != nil {
			return err
		}
		if _, found, err := item.Find(v.Rev, v.Op); found || err != nil {
			return err
		}
		b.editor.Insert(key, v)
		return b.added()
	})
	if err != nil {
		return index{}, err
	}
	return e.finishIndex(b, p)
}
