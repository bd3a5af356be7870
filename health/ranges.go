package health

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/placement"
)

// maxNamedRanges is how many ranges a problem names. More are only counted.
const maxNamedRanges = 8

// rangeFindings names each problem once, with the ranges that have it.
func (c *Cluster) rangeFindings() (found []finding) {
	affected := map[finding][]string{}
	for _, r := range c.Ranges {
		// nodeFindings names a node that is down, so it is not repeated here for each of its ranges.
		if f := c.rangeFinding(r); f.kind != nil && f.kind != nodeDown {
			affected[f] = append(affected[f], fmt.Sprint(r.Desc.ID()))
		}
	}
	for _, f := range slices.SortedFunc(maps.Keys(affected), func(a, b finding) int { return cmp.Compare(a.cause, b.cause) }) {
		subject := "range "
		switch ids := affected[f]; {
		case len(ids) == 1:
			subject += ids[0]
		case len(ids) <= maxNamedRanges:
			subject = "ranges " + strings.Join(ids, ", ")
		default:
			subject = fmt.Sprintf("%d ranges", len(ids))
		}
		found = append(found, finding{f.kind, subject + ": " + f.cause})
	}
	return found
}

// RangeProblem returns the most severe problem of a range, or "".
func (c *Cluster) RangeProblem(r *placement.Range) string { return c.rangeFinding(r).cause }

// Shortfall describes how a range has fewer voters than the members could hold, or returns "".
func (c *Cluster) Shortfall(r *placement.Range) string {
	return shortfall(r, c.wantedVoters())
}

func shortfall(r *placement.Range, want int) string {
	if have := len(r.Desc.Voters()); have < want {
		return fmt.Sprintf("has only %d of %d voters", have, want)
	}
	return ""
}

func (c *Cluster) rangeFinding(r *placement.Range) finding {
	voters := c.votersOf(r)
	answering := voters.count(voter.answers)
	first := func(kind *Kind, cause func(voter) string) finding {
		for _, v := range voters {
			if text := cause(v); text != "" {
				return finding{kind, text}
			}
		}
		return finding{}
	}
	when := func(holds bool, kind *Kind, cause string) finding {
		if holds {
			return finding{kind, cause}
		}
		return finding{}
	}
	answers := fmt.Sprintf("%d of %d voters answer", answering, len(voters))
	damage := first(replicaDamaged, voter.damage)
	missing := shortfall(r, c.possibleVoters())
	return cmp.Or(
		when(voters.count(voter.runs) == 0, rangeMissing, "no replica answers"),
		when(voters.spare(voter.runs) < 0, noQuorum, "no quorum: "+answers),
		when(damage.kind != nil && voters.count(voter.sound) == 0, noSoundReplica, "no replica is sound: "+damage.cause),
		first(lostCommit, func(v voter) string { return v.status.GetAlarm() }),
		when(r.Leader == 0, noLeader, "no leader"),
		when(!c.leaderCommits(r, voters), noLeader, "its leader cannot commit, since too few voters can be reached and take writes"),
		first(dispute, voter.dispute),
		damage,
		first(nodeStuck, voter.stuck),
		first(replicaCopying, voter.copying),
		when(missing != "", tooFewCopies, missing),
		when(answering < len(voters), nodeDown, answers),
	)
}

// leaderCommits reports whether the range's leader can commit and apply a write.
func (c *Cluster) leaderCommits(r *placement.Range, voters voters) bool {
	leader := c.Node(r.Leader)
	if leader == nil {
		return false
	}
	own := voter{node: leader, status: leader.Replicas[r.Desc.ID()]}
	return own.applies() && voters.spare(func(v voter) bool {
		return v.appends() && linked(v.node, leader) || v.node.partitioned && slices.Contains(c.caughtUp(r), uint64(v.node.Store))
	}) >= 0
}

// mayFail returns the largest n such that every range survives the failure of any n more nodes.
func (c *Cluster) mayFail() int {
	least := math.MaxInt
	for _, r := range c.Ranges {
		voters := c.votersOf(r)
		// A voter counts only if all the others can reach it, since any of them may become the leader.
		counts := func(v voter) bool {
			return v.appends() && !slices.ContainsFunc(voters, func(other voter) bool { return other.answers() && !linked(v.node, other.node) })
		}
		least = min(least, voters.spare(counts), voters.count(func(v voter) bool { return counts(v) && v.applies() })-1)
	}
	return max(least, 0)
}
