package watch

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Permit reports whether a watcher may still read its keys. It is asked
// before each delivery, so it must be cheap; an error cancels the watcher,
// unless its code is Unavailable.
type Permit func(context.Context) error

type phase int

const (
	// behind: its stream's goroutine reads history for it.
	behind phase = iota
	// joining: nearly current; the hub will close the gap and take it in.
	joining
	// live: in the hub's index.
	live
	// ended: it gets nothing more.
	ended
)

// watcher is one watch. The hub's mutex guards the fields from phase on.
type watcher struct {
	id     int64
	stream *Stream
	span   span
	permit Permit
	// start is the revision that the client asked for, or zero.
	start int64
	// compacted is the compaction point at creation. Values below it count as
	// gone, even while they are still on disk.
	compacted int64

	prevKV, noPut, noDelete, fragment, notify bool

	// created is the store's revision at creation.
	created int64
	// memory is what the watcher itself takes.
	memory int

	// Only the goroutine in Run uses these.

	// active: it had events since the last periodic progress report.
	active bool
	// announced: the client has been told of it.
	announced bool
	// denied: it has lost its permission, and the client has been told.
	denied bool
	// resume is where etcd's Go client would start it again.
	resume int64

	phase phase
	// through: every change up to it is sent or pending. Hub.position gives
	// the same for a live watcher, which is not touched while its keys are quiet.
	through int64
	pending [][]*change
	// farewell is the server's cancellation, which follows what is pending.
	farewell *Reply
	// ready: listed in its stream's ready.
	ready bool
	// cancelled: by the client, which gets its own answer.
	cancelled bool
}

// eventOf returns the form of c that w wants, or nil if it wants none.
func (w *watcher) eventOf(c *change) *Event {
	deleted := c.bare.Type == mvccpb.Event_DELETE
	switch {
	case deleted && w.noDelete, !deleted && w.noPut, c.revision() < w.start:
		return nil
	case w.prevKV && c.revision() > w.compacted:
		return c.withPrev
	}
	return &c.bare
}
