package keyspace

import (
	"context"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Cut says, for every range in key order, what a replica must have applied to
// hold its part of one revision. That revision, which is in each request,
// follows every write acknowledged before the call.
func (k *Keyspace) Cut(ctx context.Context) ([]*wire.ExportRequest, error) {
	if err := k.WaitOpen(ctx); err != nil {
		return nil, err
	}
	v, err := k.now(ctx)
	if err != nil {
		return nil, err
	}
	answers, err := v.gather(ctx, statemachine.Span{}, &wire.ReadRequest{Revision: v.revision})
	if err != nil {
		return nil, err
	}
	if err := k.fetchSettings(ctx, true); err != nil {
		return nil, err
	}
	cut := make([]*wire.ExportRequest, len(answers))
	for i, answer := range answers {
		cut[i] = &wire.ExportRequest{Desc: answer.Desc, Applied: answer.Applied, Revision: v.revision, Compacted: v.compacted}
	}
	cut[0].RecordsIndex = k.settings.applied.Load()
	return cut, nil
}
