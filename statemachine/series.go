package statemachine

import (
	"context"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// Series is a Source with the changes of later revisions laid over it, for
// evaluating several requests in a row before any of them is written.
type Series struct {
	latest draft
}

// NewSeries starts a series at base's revision.
func NewSeries(base Source) *Series {
	return &Series{latest: draft{Source: remoteSource{base}, next: base.Revision()}}
}

// Add ends the next revision, with the given changes or none.
func (s *Series) Add(changes []*wire.Change) {
	s.latest.next++
	s.latest.changes = append(s.latest.changes, changes...)
}

// Changes returns all that were added.
func (s *Series) Changes() []*wire.Change { return s.latest.changes }

// Revision implements Source.
func (s *Series) Revision() int64 { return s.latest.next }

// Compacted implements Source.
func (s *Series) Compacted() int64 { return s.latest.Compacted() }

// Part implements Source.
func (s *Series) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	src, r := s.sourceFor(r)
	return src.Part(ctx, r)
}

// Size implements Source.
func (s *Series) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	src, r := s.sourceFor(r)
	return src.Size(ctx, r)
}

// sourceFor returns the state at r's revision, and the request to put to it.
func (s *Series) sourceFor(r *pb.RangeRequest) (Source, *pb.RangeRequest) {
	base, changes := s.latest.Source, s.latest.changes
	switch {
	case r.Revision <= 0:
		return &s.latest, r
	case r.Revision <= base.Revision():
		return base, r
	}
	n := sort.Search(len(changes), func(i int) bool { return changes[i].Kv.ModRevision > r.Revision })
	r = cloneRange(r)
	r.Revision = 0
	return &draft{Source: base, changes: changes[:n]}, r
}
