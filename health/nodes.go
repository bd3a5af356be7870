package health

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
)

// stalledDisk is how long a journal write may take before its node counts as stuck. A leader transfers leadership after the same time.
const stalledDisk = 2 * time.Second

func (n *Node) diskStalled() bool {
	return n.condition().GetDiskStalledMs() > stalledDisk.Milliseconds()
}

func (c *Cluster) nodeFindings() (found []finding) {
	for i, n := range c.Nodes {
		note := func(kind *Kind, format string, args ...any) {
			found = append(found, finding{kind, "node " + n.Name() + " " + fmt.Sprintf(format, args...)})
		}
		if n.Membership == Replaced {
			note(nodeReplaced, "has a new store, and the replicas of its old one, %v, are being replaced", n.Store)
			continue
		}
		if slices.ContainsFunc(c.Nodes, func(other *Node) bool {
			return other.Name() == n.Name() && other.Store < n.Store && other.Membership != Replaced
		}) {
			note(duplicateName, "shares its name with another node")
		}
		if n.partitioned {
			note(nodeCutOff, "runs, but has no link to the node that was asked")
			continue
		} else if n.Report == nil {
			switch refusal := c.refusals[n.Store]; {
			case refusal == nil:
				note(nodeDown, "does not answer")
			case refusal.MayServe:
				note(nodeIncompatible, "runs, but cannot be linked: %s", refusal.Reason)
			default:
				note(nodeWaiting, "runs, but takes no part: %s", refusal.Reason)
			}
			continue
		}
		// Each broken link is reported once, under the node that sorts first.
		if cutOff := slicesx.Filter(c.Nodes[i+1:], func(other *Node) bool { return other.Report != nil && !linked(n, other) }); len(cutOff) > 0 {
			note(nodeCutOff, "has no link to %s", strings.Join(slicesx.Map(cutOff, (*Node).Name), ", "))
		}
		inForce := c.Authority.GetSettings()
		for _, key := range slices.Sorted(maps.Keys(inForce)) {
			if own := n.Report.Detail.GetSettings()[key]; own != inForce[key] {
				note(settingsDiffer, "has %s = %s, but %s is in force", key, own, inForce[key])
			}
		}
		n.noteCondition(note)
	}
	return found
}

// noteCondition adds the problems that the node reports about itself.
func (n *Node) noteCondition(note func(kind *Kind, format string, args ...any)) {
	condition := n.condition()
	if slices.Contains(n.Report.Alarms, pb.AlarmType_NOSPACE) {
		kind := noSpace
		if len(n.Replicas) == 0 {
			kind = nodeFull
		}
		note(kind, "is full: %s", cmp.Or(condition.GetShortage(), "it has had room again for only a moment"))
	}
	if n.diskStalled() {
		note(nodeStuck, "has a disk that does not answer")
	}
	if needs := condition.GetRepairNeeds(); needs > 0 {
		note(repairNeedsRoom, "has a damaged file, and needs %s more free disk to repair it", humanize.IBytes(uint64(needs)))
	}
	if n.Report.GetDetail().GetRepairs().GetScrubDue() {
		note(scrubDue, "has met damage, and has not checked all its records since")
	}
	if file := condition.GetMissingFile(); file != "" {
		note(filesMissing, "no longer has %s", file)
	}
	if seeds := condition.GetForeignSeeds(); len(seeds) > 0 {
		note(foreignSeed, "has seeds that belong to another cluster: %s", strings.Join(seeds, ", "))
	}
	for _, port := range slices.Sorted(maps.Keys(condition.GetBadCertificates())) {
		note(badCertificate, "cannot use the files of %s.tls: %s", port, condition.BadCertificates[port])
	}
}
