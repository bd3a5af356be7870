package keyspace

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/wire"
)

// rangesPerIngest is how many ranges one ingest writes to at a time.
const rangesPerIngest = 16

// Ingest writes puts that have passed their Check. The keys of each range take one
// revision, with no commit across ranges, so after an error some may have been written.
func (s *kvService) Ingest(ctx context.Context, puts wire.Puts) error {
	var group errgroup.Group
	group.SetLimit(rangesPerIngest)
	for len(puts) > 0 {
		var end []byte
		first, _, _ := puts.First()
		if r := s.reader.router.find(first); r != nil {
			end = r.desc.End
		}
		var part wire.Puts
		part, puts = puts.Cut(end)
		group.Go(func() error {
			_, err := s.write(ctx, auth.ToIngest(part), &wire.Command{Op: &wire.Command_Ingest{Ingest: &wire.Ingest{Puts: part}}})
			if errors.Is(err, errCrossRange) { // The router has just learned of a boundary.
				return s.Ingest(ctx, part)
			}
			return err
		})
	}
	return group.Wait()
}
