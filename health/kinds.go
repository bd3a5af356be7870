package health

import "github.com/flotilla-kv/flotilla/wire"

// Kind is one sort of problem. docs/troubleshooting.md has a row for each.
type Kind struct {
	Name string
	// state is the cluster's State when this is its worst problem.
	state          State
	effect, remedy string
}

func (k *Kind) problem(cause string) *wire.Problem {
	return &wire.Problem{Kind: k.Name, Cause: cause, Effect: k.effect, Remedy: k.remedy}
}

const (
	keysFail   = "requests for its keys fail; for range 1, all requests do"
	lessMargin = "requests work, but fewer nodes may fail"
)

var (
	notJoined = &Kind{Name: "not-joined", state: Down, effect: "this node takes no clients"}
	forming   = &Kind{
		"forming", Down, "clients wait",
		"start the remaining seeds; the cluster opens by itself once range 1 has its voters",
	}
	noQuorum = &Kind{
		"no-quorum", Down, keysFail,
		"bring the missing nodes back, as the other problems say; only if they are gone for good, run `flotilla recover`, which may lose recent writes",
	}
	rangeMissing = &Kind{
		"range-missing", Down, "requests for those keys fail",
		"start the missing nodes; if they are gone for good, so are those keys: restore a backup, or run `flotilla recover` to go on without them, unless they held range 1",
	}
	noSoundReplica = &Kind{
		"no-sound-replica", Down, keysFail,
		"start any node that is down; if no replica can be repaired, stop each node that holds one, copy its data directory and start it again, " +
			"and then run `flotilla recover`, which keeps all but the damaged records",
	}
	lostCommit = &Kind{
		"lost-commit", Down, keysFail,
		"stop the range's leader, so that the replica that has the data can lead; if none has, restore a backup",
	}
	noLeader = &Kind{
		"no-leader", Down, keysFail,
		"wait a few seconds for the election; if it lasts, see the other problems, and the logs of the range's nodes",
	}

	alarmCorrupt = &Kind{
		"alarm-corrupt", ReadOnly, "all writes are refused",
		"run `flotilla verify`, and then `etcdctl alarm disarm`",
	}
	alarmNoSpace = &Kind{
		"alarm-nospace", ReadOnly, "writes that add data are refused",
		"run `etcdctl alarm disarm`",
	}
	noSpace = &Kind{
		"no-space", ReadOnly, "its ranges refuse writes that add data; reads, deletes and compaction work",
		"delete keys and run `etcdctl compact`, or give the node more room; the alarm clears by itself",
	}

	lostKeys = &Kind{
		"lost-keys", Degraded, "requests that need those values fail, and so does a snapshot",
		"start any node that is down and check the disks, since the values are kept and tried again; to do without them, put or delete the keys, which `flotilla status` lists, " +
			"and then run `etcdctl compact` at the current revision",
	}
	lostHistory = &Kind{
		"lost-history", Degraded, "a snapshot fails, and so do reads and watches of those revisions",
		"start any node that is down and check the disks; to do without those values, run `etcdctl compact` at the current revision",
	}
	dispute = &Kind{
		"dispute", Degraded, "nodes may give different answers, and nothing is overwritten",
		"start any voter that is down; if the dispute lasts, read the keys that differ on each node, and run `flotilla recover --keep NODE`",
	}
	foreignSeed = &Kind{
		"foreign-seed", Degraded, "two clusters share one list of seeds, and clients that reach both see different data",
		"decide which cluster has the data that you want; stop the other's nodes and empty their directories, or correct cluster.seeds",
	}
	filesMissing = &Kind{
		"files-missing", Degraded, "the node loses its data when it stops",
		"run `etcdctl snapshot save` now; then stop the node, and start it empty if others hold its data, or else restore that snapshot",
	}
	nodeDown = &Kind{
		"node-down", Degraded, "its replicas do not vote",
		"start it; if its disk is lost, start it empty under the same name; if it is not coming back, run `etcdctl member remove`, which needs a quorum",
	}
	nodeIncompatible = &Kind{
		"node-incompatible", Degraded, "its replicas do not vote here, though it may be serving clients with other nodes",
		"if versions differ, stop all nodes and start them with the newer one; if certificates do, correct them; do not empty it or run `flotilla recover`",
	}
	nodeWaiting = &Kind{
		"node-waiting", Degraded, "its replicas do not vote",
		"run `flotilla status` against that node, which says what it waits for",
	}
	nodeCutOff = &Kind{
		"node-cut-off", Degraded, "requests through either node may fail, and fewer nodes may fail",
		"check the network between them, peer.advertise and their peer certificates; their logs say why they cannot connect",
	}
	nodeStuck = &Kind{
		"node-stuck", Degraded, lessMargin,
		"check its disk and read its log; it goes on by itself once the cause is gone",
	}
	nodeFull = &Kind{
		"node-full", Degraded, "it holds no replica, and is given none",
		"give the node more room",
	}
	repairNeedsRoom = &Kind{
		"repair-needs-room", Degraded, "the node applies nothing until it is repaired",
		"free that much on its disk; or, if the other nodes serve, stop it and start it empty",
	}
	replicaDamaged = &Kind{
		"replica-damaged", Degraded, lessMargin,
		"nothing, while it is being repaired from a sound replica; if it recurs, check the node's disk and memory",
	}
	scrubDue = &Kind{
		"scrub-due", Degraded, "requests may fail on damaged values that have not been found yet",
		"wait for the scrub, which reads the node's whole store at repair.rate, and then run `flotilla status` again",
	}
	replicaCopying = &Kind{
		"replica-copying", Degraded, lessMargin,
		"wait until it has caught up before you stop another node; raise repair.rate if that takes too long",
	}
	nodeReplaced = &Kind{
		"node-replaced", Degraded, lessMargin,
		"wait until the replicas are copied before you stop another node",
	}
	tooFewCopies = &Kind{
		"too-few-copies", Degraded, lessMargin,
		"start empty nodes in place of the missing ones, and see that they have room; if the cluster is meant to be this small, shorten cluster.seeds or lower ranges.replicas",
	}
	badCertificate = &Kind{
		"bad-certificate", Degraded, "the node keeps the certificates that it had; once they expire, or it restarts, nobody may be able to connect",
		"put usable files in place; the node reads them without a restart",
	}
	duplicateName = &Kind{
		"duplicate-name", Degraded, "an empty node with that name may replace the wrong one",
		"if both run, give one another name and restart it; if one is a leftover, run `etcdctl member remove` with its ID",
	}
	settingsDiffer = &Kind{
		"settings-differ", Degraded, "the setting changes whenever that node leads range 1",
		"give every node the same value, and restart them one at a time",
	}
)

// Kinds lists every kind of problem, the most severe first.
var Kinds = []*Kind{
	notJoined, noQuorum, rangeMissing, noSoundReplica, lostCommit, noLeader, forming,
	alarmCorrupt, alarmNoSpace, noSpace,
	lostKeys, lostHistory, dispute, foreignSeed, filesMissing, nodeIncompatible, nodeWaiting, nodeDown, nodeCutOff, nodeStuck, nodeFull, repairNeedsRoom,
	replicaDamaged, scrubDue, replicaCopying, nodeReplaced, tooFewCopies, badCertificate, duplicateName, settingsDiffer,
}
