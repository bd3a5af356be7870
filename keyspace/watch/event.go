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

// Encoded returns the event in protobuf form. It is encoded once for all watchers.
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
	// memory estimates the heap bytes that the change keeps alive.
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

// chunkID identifies a chunk without keeping it in memory.
type chunkID uint64

// chunk is the changes to one span in some whole revisions, in order. The watchers of the span share it.
type chunk struct {
	changes []*change
	memory  int

	// Hub.mu guards these.
	id chunkID
	// holders counts the streams that have the chunk queued.
	holders int
}

func (k *chunk) add(c *change) {
	k.changes = append(k.changes, c)
	k.memory += c.memory
}

// after returns the changes above a revision.
func (k *chunk) after(revision int64) []*change {
	if len(k.changes) == 0 || k.changes[0].revision() > revision {
		return k.changes
	}
	return k.changes[sort.Search(len(k.changes), func(i int) bool { return k.changes[i].revision() > revision }):]
}
