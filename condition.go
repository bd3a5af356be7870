package flotilla

import (
	"github.com/flotilla-kv/flotilla/wire"
)

// condition is this node's part of the facts behind the health verdict (H1).
func (p *Parts) condition() *wire.NodeCondition {
	foreign, _ := p.Network.ForeignSeeds()
	return &wire.NodeCondition{
		DiskStalledMs:   p.Engine.Stalled().Milliseconds(),
		Shortage:        p.room.Shortage().Reason,
		RepairNeeds:     p.Engine.RepairNeeds(),
		MissingFile:     p.Engine.MissingFile(),
		ForeignSeeds:    describeSeeds(foreign),
		Refusals:        p.Network.Refusals(),
		BadCertificates: p.node.ports.Unusable(),
	}
}
