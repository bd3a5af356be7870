package statemachine

import (
	"github.com/flotilla-kv/flotilla/wire"
)

// IngestedPuts returns the puts of an ingest, and nil for any other command.
func IngestedPuts(c *wire.Command) wire.Puts { return c.GetIngest().GetPuts() }

// ingest applies all the puts at one revision (I6). puts is empty only if an operator has accepted the loss of the entry's chunk.
func (a *Applier) ingest(puts wire.Puts, res *wire.Result) {
	if len(puts) == 0 {
		res.Failure, res.Lost, a.droppedWrite = wire.Failure_VALUE_LOST, "flotilla: the imported keys were lost; import them again", true
		return
	}
	res.Revision++
	var op uint32
	for key, value := range puts.All {
		a.kv.put(treeKey(key), value, 0, res.Revision, op)
		op++
	}
}
