package watch

import (
	"sort"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// Event is shared by every watcher that receives it, and must not be changed.
type Event struct {
	mvccpb.Event
	encode  sync.Once
	encoded []byte
}

// Encoded returns the event in protobuf form. Only the first caller pays for it.
func (e *Event) Encoded() []byte {
	e.encode.Do(func() {
		var err error
		if e.encoded, err = proto.Marshal(&e.Event); err != nil {
			panic(err) // an event holds only numbers and bytes
		}
	})
	return e.encoded
}

// change is one event, in the two forms that watchers can ask for.
type change struct {
	bare     Event
	withPrev *Event // is &bare when there is no previous value
	// memory estimates what holding the change keeps alive.
	memory int
}

func newChange(c *wire.Change) *change {
	kind := mvccpb.Event_PUT
	if c.Kv.Version == 0 {
		kind = mvccpb.Event_DELETE
	}
	made := &change{bare: Event{Event: mvccpb.Event{Type: kind, Kv: c.Kv}}}
	made.withPrev = &made.bare
	if c.PrevKv != nil {
		made.withPrev = &Event{Event: mvccpb.Event{Type: kind, Kv: c.Kv, PrevKv: c.PrevKv}}
	}
	const structs = 300
	made.memory = structs + 2*made.withPrev.size()
	return made
}

func (c *change) revision() int64 { return c.bare.Kv.ModRevision }

// size estimates the bytes that e takes in a reply.
func (e *Event) size() int {
	const numbers = 40
	return numbers + len(e.Kv.Key) + len(e.Kv.Value) + len(e.PrevKv.GetKey()) + len(e.PrevKv.GetValue())
}

// runID tells runs apart without keeping one alive.
type runID uint64

// run is the changes to one span in some whole revisions, in order.
type run struct {
	changes []*change
	memory  int

	// The hub's mutex guards these.
	id runID
	// holders counts the streams for which the run waits.
	holders int
}

func (r *run) add(c *change) {
	r.changes = append(r.changes, c)
	r.memory += c.memory
}

// after returns the changes above a revision.
func (r *run) after(revision int64) []*change {
	if len(r.changes) == 0 || r.changes[0].revision() > revision {
		return r.changes
	}
	return r.changes[sort.Search(len(r.changes), func(i int) bool { return r.changes[i].revision() > revision }):]
}
