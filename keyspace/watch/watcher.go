package watch

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Permit reports whether a watcher may still read its keys. It is called
// before each delivery, so it must be cheap. An error cancels the watcher,
// unless its code is Unavailable.
type Permit = func(context.Context) error

type phase int

const (
	// An unsynced watcher is served by its stream's catchUp goroutine.
	unsynced phase = iota
	// A joining watcher is nearly current. Hub.admit closes the gap.
	joining
	// A synced watcher is served by Hub.advance.
	synced
	// An ended watcher gets no more changes queued.
	ended
)

type watcher struct {
	id     int64
	stream *Stream
	span   span
	permit Permit
	// start is the revision that the client asked for, or zero.
	start int64
	// created and compacted are the store's position at creation. Previous
	// values below compacted are not sent, even if they are still on disk.
	created, compacted int64
	// memory is what the watcher itself takes.
	memory int

	prevKV, noPut, noDelete, fragment, notify bool

	// Only the goroutine in Run uses these.
	active    bool  // it has had events since the last periodic progress reply
	announced bool  // the client has been told that it was created
	denied    bool  // it has lost its permission, and the client has been told
	resume    int64 // the revision from which clientv3 would ask for it again

	// Hub.mu guards the rest.
	phase phase
	// through is the revision up to which every change is sent or pending. It is
	// not updated while the watcher is synced; use Hub.queuedThrough.
	through int64
	pending [][]*change
	// cancellation is the server's last reply to the watcher. It follows what is pending.
	cancellation *Reply
	ready        bool // it is listed in Stream.ready
	cancelled    bool // the client has cancelled it, and gets an ack for that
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
