package keyspace

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// revisionTracker knows, without a call, the newest revision and compaction
// point that this node has seen. It builds the headers of replies.
type revisionTracker struct {
	node    *node
	router  *router
	oracle  *oracleClient
	cluster func() wire.ClusterID
	// shown is the highest revision that this node has shown in a reply, or read at.
	shown atomic.Int64
	// fetchedCompaction is the compaction point that recordCache last fetched, or -1.
	fetchedCompaction atomic.Int64
}

// Header returns a new reply header for a revision, or for the newest one known if that is zero.
func (t *revisionTracker) Header(revision int64) *pb.ResponseHeader {
	if revision == 0 {
		revision = t.known()
	}
	return t.fillHeader(&pb.ResponseHeader{Revision: revision})
}

func (t *revisionTracker) fillHeader(header *pb.ResponseHeader) *pb.ResponseHeader {
	header.ClusterId, header.MemberId, header.RaftTerm = uint64(t.cluster()), uint64(t.node.id), t.router.first.term.Load()
	return header
}

// show keeps this node's later reads and headers from going below revision.
func (t *revisionTracker) show(revision int64) {
	for old := t.shown.Load(); old < revision && !t.shown.CompareAndSwap(old, revision); {
		old = t.shown.Load()
	}
}

// known returns the newest revision that this node has shown, applied or seen
// compacted. It has been granted, so no later write is at or below it (R2).
func (t *revisionTracker) known() int64 {
	revision := max(t.shown.Load(), t.node.replicas.Watermark().Revision(), t.knownCompaction(), 1)
	if _, state := t.node.local(wire.FirstRange); state != nil {
		return max(revision, state.Revision())
	}
	return revision
}

func (t *revisionTracker) knownCompaction() int64 {
	last, _ := t.oracle.last()
	point := max(last.compacted, t.fetchedCompaction.Load())
	if _, state := t.node.local(wire.FirstRange); state != nil {
		return max(point, state.Compacted())
	}
	return point
}

// refresh learns the current revision before a request to range 1, so that the reply's header covers every write
// acknowledged earlier. Until the first split that is not needed, since range 1's own revision is the store's.
func (t *revisionTracker) refresh(ctx context.Context) error {
	if _, state := t.node.local(wire.FirstRange); state != nil && !state.Sharded() {
		return nil
	}
	at, err := t.oracle.now(ctx)
	t.show(at.revision)
	return err
}
