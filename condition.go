package flotilla

import (
	"github.com/flotilla-kv/flotilla/wire"
)

// condition is this node's part of the facts behind the health verdict (H1).
func (p *Parts) condition() *wire.NodeCondition {
	condition := &wire.NodeCondition{
		DiskStalledMs:   p.Disk.Stalled().Milliseconds(),
		Shortage:        p.room.Shortage().Reason,
		RepairNeeds:     p.Disk.Usage().RepairNeeds,
		MissingFile:     p.Disk.MissingFile(),
		Refusals:        p.Network.Refusals(),
		BadCertificates: p.node.ports.Unusable(),
	}
	foreign, _ := p.Network.ForeignSeeds()
	for _, seed := range foreign {
		condition.ForeignSeeds = append(condition.ForeignSeeds, seed.String())
	}
	return condition
}
