package main

import (
	"slices"
	"time"
)

// load is one thing to measure.
type load struct {
	name, about  string
	run          func(*trial)
	targets      targets
	ceiling      bool // also run against a server that does nothing
	flotillaOnly bool
	slow         bool // one round by default
	optional     bool
	limit        time.Duration // for one round, if not trialLimit
}

// measure is a kind of figure.
type measure struct {
	name, unit string
}

// Less is better, except for rates.
var (
	rate       = measure{"rate", "/s"}
	median     = measure{"median", "ms"}
	p99        = measure{"p99", "ms"}
	cpuPerOp   = measure{"server CPU", "µs"}
	elapsed    = measure{"time", "s"}
	memory     = measure{"memory", "MiB"}
	readMemory = measure{"after a read", "MiB"}
	traffic    = measure{"peer traffic", "MiB"}
	pause      = measure{"pause", "ms"}
	elections  = measure{"elections", ""}
	healFlips  = measure{"flipped bits", "s"}
	healWipe   = measure{"wiped node", "s"}
	idleCPU    = measure{"CPU per node", "%"}
	busiestCPU = measure{"6 nodes to 3", "%"}
	choreTime  = measure{"chore", "s"}
	saving     = measure{"save", "s"}
	restoring  = measure{"restore", "s"}
	importing  = measure{"import", "s"}

	savingMemory    = measure{"save growth", "MiB"}
	restoringMemory = measure{"restore RAM", "MiB"}
	importingMemory = measure{"import RAM", "MiB"}
)

// target is a least ratio against etcd or, where that is 0, a figure to stay below.
type target struct {
	Ratio float64 `json:"ratio,omitempty"`
	Below float64 `json:"below,omitempty"`
}

type targets map[measure]target

var noWorse = target{Ratio: 1}

var loads = slices.Concat(mainLoads, pauseLoads, diskLoads, largeLoads, wideLoads())

var mainLoads = []load{
	{
		name: "put", about: "256 clients put 256-byte values at random keys",
		run: puts(256, 256, 1), ceiling: true,
		targets: targets{rate: {Ratio: 3}, p99: noWorse, cpuPerOp: {Ratio: 4}},
	}, {
		name: "put-4k", about: "64 clients put 4 KiB values",
		run:     puts(64, 4096, 1),
		targets: targets{rate: {Ratio: 2}, p99: noWorse},
	}, {
		name: "put-one", about: "one client puts, at each node in turn",
		run:     onePut,
		targets: targets{median: {Ratio: 1.3}, p99: noWorse},
	}, {
		name: "get", about: "256 clients make linearizable reads among 100,000 keys",
		run: gets(100_000, 1), ceiling: true,
		targets: targets{rate: {Ratio: 2}, p99: noWorse},
	}, {
		name: "put-16", about: "put, over 16 ranges",
		run:     puts(256, 256, 16),
		targets: targets{rate: {Ratio: 2}, p99: noWorse},
	}, {
		name: "get-16", about: "get, over 16 ranges",
		run:     gets(100_000, 16),
		targets: targets{rate: {Ratio: 2}, p99: noWorse},
	}, {
		name: "cas", about: "128 clients compare and swap 1 KiB values",
		run:     compareAndSwap,
		targets: targets{rate: {Ratio: 2.5}, p99: noWorse},
	}, {
		name: "list", about: "200,000 keys in pages of 500 at a past revision",
		run: pagedList, slow: true,
		targets: targets{elapsed: {Ratio: 20}, p99: noWorse},
	}, {
		name: "watch", about: "16 clients put and 300 watchers hear of it; rate and CPU are per event",
		run:     watches(16, 300),
		targets: targets{rate: noWorse, p99: noWorse, cpuPerOp: {Ratio: 2}},
	}, {
		name: "watch-one", about: "from one client's put to its event at another node",
		run:     watchLatency,
		targets: targets{median: noWorse, p99: noWorse},
	}, {
		name: "lease", about: "256 streams renew 5,000 leases",
		run:     renewals,
		targets: targets{rate: noWorse, p99: noWorse},
	}, {
		name: "gateway", about: "64 clients put and get as JSON",
		run:     gateway,
		targets: targets{rate: noWorse, p99: noWorse},
	}, {
		name: "restart", about: "from kill -9 of all nodes to serving 500,000 keys; anonymous memory per node, then and after a read of them all",
		run: restart, slow: true,
		targets: targets{elapsed: {Ratio: 2}, memory: {Ratio: 3}, readMemory: {Ratio: 4}},
	}, {
		name: "failover", about: "from kill -9 of the leader to the next write",
		run:     failover,
		targets: targets{pause: {Ratio: 5}},
	}, {
		name: "catch-up", about: "a follower missed 60,000 writes, since compacted, to 1% of 300,000 keys",
		run: catchUp, slow: true,
		targets: targets{traffic: {Ratio: 34}},
	}, {
		name: "heal", about: "from the start of a damaged node with 50,000 keys until verify passes",
		run: heal, slow: true, flotillaOnly: true,
		targets: targets{healFlips: {Below: 10}, healWipe: {Below: 10}},
	}, {
		name: "saturated", about: "put, while four busy loops a core compete for the machine",
		run: saturated, slow: true,
		targets: targets{elections: {Below: 1}},
	}, {
		name: "split", about: "the slowest write while a range of 100,000 keys is split 15 times",
		run: splitPause, slow: true, flotillaOnly: true,
		targets: targets{pause: {Below: 100}},
	}, {
		name: "idle", about: "1,000 idle ranges; the busiest node's share of a core",
		run: idleRanges, slow: true, flotillaOnly: true, optional: true,
		targets: targets{idleCPU: {Below: 2}},
	}, {
		name: "grow", about: "put-16: the busiest node's CPU per put on 6 nodes, as a share of that on 3",
		run: grow, slow: true, flotillaOnly: true, optional: true,
		targets: targets{busiestCPU: {Below: 100}},
	}, {
		name: "backup", about: "saves, restores and imports -backup-mib; etcd imports by Txns of 128 puts",
		run: backup, slow: true,
		targets: targets{importing: {Ratio: 3}},
	}, {
		name: "1gib", about: "put, and a cold restart after kill -9 under load, with 1 GiB stored in 4 KiB values",
		run: stored(1), slow: true, flotillaOnly: true, optional: true,
	},
}
