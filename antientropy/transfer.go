package antientropy

import (
	"context"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// transfer makes keys in a stage equal to a remote's. Its memory does not grow with their histories (I2). While it changes the stage it
// reads only items of the stage's base, since the base is pinned and the stage's later trees are not.
type transfer struct {
	*remote
	stage *storage.Stage
}

// copyKeys makes the given keys equal to the remote's. It first assumes that each has only fallen behind: it lacks the newest versions, and
// holds some that have since been compacted. That needs no list of versions. Keys that still differ go to align.
func (t transfer) copyKeys(ctx context.Context, keys []mst.Difference) error {
	var wants []*wire.PullWant
	var held []mst.Difference
	for _, d := range keys {
		if d.Local.Len() > 0 {
			held = append(held, d)
		}
		if d.Versions > 0 {
			wants = append(wants, &wire.PullWant{Key: []byte(d.Key), After: newestOf(&d.Local)})
		}
	}
	if err := t.copyTo(ctx, t.stage, wants); err != nil || len(held) == 0 {
		return err
	}
	tree, err := t.stage.Tree()
	if err != nil {
		return err
	}
	var diverged []mst.Difference
	surplus := make([]int, len(held))
	for i, d := range held {
		var ok bool
		if surplus[i], ok, err = compacted(tree, d); err != nil {
			return err
		} else if !ok {
			diverged = append(diverged, d)
		}
	}
	for i := range held {
		if err := t.remove(ctx, &held[i].Local, 0, surplus[i]); err != nil {
			return err
		}
	}
	return t.align(ctx, diverged)
}

// newestOf returns the version after which a key is first fetched, or nil for all of it.
// A record at revision 0 has no history: the remote's is taken, whichever is newer.
func newestOf(local *mst.Item) *wire.VersionRef {
	if local.Latest().Rev == 0 {
		return nil
	}
	return refOf(local.Latest())
}

// compacted returns how many of a key's oldest versions must leave tree for the key to equal the remote's, or false if no number will do.
func compacted(tree mst.Tree, remote mst.Difference) (int, bool, error) {
	item, err := tree.Get(remote.Key)
	if err != nil || uint64(item.Len()) < remote.Versions {
		return 0, false, err
	}
	surplus, sum := item.Len()-int(remote.Versions), item.Sum()
	err = item.Versions(0, surplus, func(v mst.Version) error { sum -= v.Digest; return nil })
	if err != nil || sum != remote.Sum {
		return 0, false, err
	}
	return surplus, true, nil
}

// remove takes from the stage the versions [from, to) of an item of its base.
func (t transfer) remove(ctx context.Context, item *mst.Item, from, to int) error {
	return item.Versions(from, to, func(v mst.Version) error {
		t.progress.removed.Add(1)
		return t.stage.Remove(ctx, item.Key(), v)
	})
}

// align compares whole histories, for keys that have gaps or have diverged.
func (t transfer) align(ctx context.Context, keys []mst.Difference) error {
	a := alignment{transfer: t, keys: keys}
	err := t.list(ctx, wholeHistories(keys), func(key int, v mst.Version) error {
		if err := a.finishKeys(ctx, key); err != nil {
			return err
		}
		return a.see(ctx, v)
	})
	if err == nil {
		err = a.finishKeys(ctx, len(keys))
	}
	if err != nil {
		return err
	}
	return a.fetchMissing(ctx)
}

// alignment corrects keys one after another, as their remote histories are listed.
type alignment struct {
	transfer
	keys []mst.Difference
	key  int // the position in keys of the key that is being listed
	next int // that key's first local version that has not been compared yet

	missing      []*wire.PullWant // runs of remote versions that the stage lacks
	missingBytes int
	inRun        bool // the previous version was missing too, so a missing one extends the last run
}

// finishKeys finishes the keys before position end, by removing their local versions that the remote did not list.
func (a *alignment) finishKeys(ctx context.Context, end int) error {
	for ; a.key < end; a.key, a.next, a.inRun = a.key+1, 0, false {
		local := &a.keys[a.key].Local
		if err := a.remove(ctx, local, a.next, local.Len()); err != nil {
			return err
		}
	}
	return nil
}

func (a *alignment) see(ctx context.Context, remote mst.Version) error {
	local := &a.keys[a.key].Local
	i, found, err := local.Search(remote.Rev, remote.Op)
	if err == nil {
		err = a.remove(ctx, local, a.next, i)
	}
	var own mst.Version
	if a.next = i; err == nil && found {
		own, err = local.Index(i) // If own differs, fetching the remote's version replaces it.
		a.next++
	}
	fetched := local.Latest().Rev == 0 || remote.Compare(local.Latest()) > 0
	if err != nil || fetched || found && own.Digest == remote.Digest {
		a.inRun = false
		return err
	}
	if !a.inRun {
		a.missing = append(a.missing, &wire.PullWant{Key: []byte(local.Key()), After: refBefore(remote)})
		a.missingBytes, a.inRun = a.missingBytes+len(local.Key())+refBytes, true
	}
	if a.missing[len(a.missing)-1].Limit++; len(a.missing) < batchKeys && a.missingBytes < batchBytes {
		return nil
	}
	return a.fetchMissing(ctx)
}

func (a *alignment) fetchMissing(ctx context.Context) error {
	wants := a.missing
	a.missing, a.missingBytes, a.inRun = nil, 0, false
	return a.copyTo(ctx, a.stage, wants)
}
