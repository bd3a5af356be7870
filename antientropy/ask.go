package antientropy

import (
	"context"
	"iter"
	"sync"

	"github.com/flotilla-kv/flotilla/wire"
)

type answer[Reply any] struct {
	member *wire.Replica
	reply  Reply
	err    error
}

// askAll puts a question to several replicas at once, and yields their answers
// as they come. Leaving the loop calls off the rest.
func askAll[Reply any](ctx context.Context, members []*wire.Replica, ask func(context.Context, wire.StoreID) (Reply, error)) iter.Seq[answer[Reply]] {
	return func(yield func(answer[Reply]) bool) {
		var askers sync.WaitGroup
		defer askers.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		answers := make(chan answer[Reply], len(members))
		for _, member := range members {
			askers.Go(func() {
				reply, err := ask(ctx, member.Store())
				answers <- answer[Reply]{member, reply, err}
			})
		}
		for range members {
			if !yield(<-answers) {
				return
			}
		}
	}
}
