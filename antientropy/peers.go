package antientropy

import (
	"context"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/wire"
)

// askTimeout bounds a call to a peer that reads little or nothing from disk.
const askTimeout = 5 * time.Second

// peers reaches the other stores.
type peers struct {
	self   wire.StoreID
	client func(wire.StoreID) wire.ReconcileClient
}

// others returns the replicas of a range on other stores.
func (p peers) others(desc *wire.Descriptor) []*wire.Replica {
	return slices.DeleteFunc(slices.Clone(desc.GetReplicas()), func(r *wire.Replica) bool { return r.Store() == p.self })
}

type answer[Reply any] struct {
	member *wire.Replica
	reply  Reply
	err    error
}

// askAll sends a request to several replicas at once, and yields their answers
// as they come. Leaving the loop cancels the remaining calls.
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
