package mst

// Replay says which versions View.Replay visits.
type Replay struct {
	Start, End string
	// After and Through bound the revisions. After is left out.
	After, Through int64
	// Skip, if set, returns how many of an item's oldest versions to leave out. It may not ask for the item's key.
	Skip func(*Item) (int, error)
	// Share is the fraction of the memory budget that this replay may use, if several run at once. Zero means all of it.
	Share float64
}

// Replay visits versions by revision and operation. It walks the span once for each
// window of them, and a window takes about 35 bytes a version besides the keys. See Stop.
func (v View) Replay(r Replay, visit func(Change) error) error {
	last, room := endOf(min(r.Through, v.Totals().MaxRev)), v.pages.cache.windowBudget()
	if r.Share > 0 {
		room = max(int(float64(room)*r.Share), minWindowRoom)
	}
	w := &window{span: span{r.Start, r.End}, after: endOf(max(r.After, 0)), through: last}
	for w.after.compare(last) < 0 {
		if err := (&windowFiller{window: w, room: room, skip: r.Skip}).fill(v); err != nil {
			return err
		}
		for _, e := range w.entries {
			if err := visit(changeOf(w.unpack(e))); err != nil {
				return unlessStop(err)
			}
		}
		// Size the next window to be 95% full if its revisions are as dense as these, so that it need not shrink.
		revisions := 1 + 0.95*float64(w.through.rev-w.after.rev)*float64(room)/float64(w.size()+1)
		w.after, w.through, w.entries, w.packed = w.through, last, w.entries[:0], w.packed[:0]
		if revisions < float64(last.rev-w.after.rev) {
			w.through = endOf(min(w.after.rev+int64(revisions), last.rev))
		}
	}
	return nil
}
