package metrics

import (
	"context"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// statusTimeout lets a scrape report the rest of a node whose Raft loop is stuck.
const statusTimeout = 2 * time.Second

// Node is what a scrape reads. Reading wakes no range, and only Verdict calls other nodes.
type Node struct {
	Disk         *storage.Engine
	Replicas     *raftstore.Store
	Peers        *peer.Network
	HasLeader    func() bool
	Watches      func() watch.Stats
	Alarms       func() []pb.AlarmType
	Repairs      func() *wire.RepairReport
	Certificates func() map[string]time.Time // expiry by port
	Verdict      func() *wire.Verdict
}

// Describe implements prometheus.Collector. It is empty because the set of
// metrics varies: a node with no replica of range 1 reports fewer.
func (Node) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (n Node) Collect(metrics chan<- prometheus.Metric) {
	out := scrape(metrics)
	n.collectStorage(out)
	n.collectContents(out)
	n.collectMembership(out)
	n.collectWatches(out)
	collectRepairs(out, n.Repairs())
	collectVerdict(out, n.Verdict())

	ctx, cancel := context.WithTimeout(context.Background(), statusTimeout)
	defer cancel()
	if statuses, err := n.Replicas.Statuses(ctx); err == nil {
		collectReplicas(out, statuses)
	}
	alarms := n.Alarms()
	for _, alarm := range []pb.AlarmType{pb.AlarmType_NOSPACE, pb.AlarmType_CORRUPT} {
		out.labelled("flotilla_alarm", "1 while this node raises the alarm.", "alarm", alarm.String(), oneIf(slices.Contains(alarms, alarm)))
	}
	for port, expiry := range n.Certificates() {
		out.labelled("flotilla_certificate_expiry_timestamp_seconds", "When the port's certificate expires.", "port", port, expiry.Unix())
	}
}

func (n Node) collectStorage(out scrape) {
	usage := n.Disk.Usage()
	out.gauge("etcd_mvcc_db_total_size_in_bytes", "Size of store.db.", usage.FileSize)
	out.gauge("etcd_mvcc_db_total_size_in_use_in_bytes", "The part of store.db that defragmenting would keep.", usage.InUse)
	out.gauge("flotilla_disk_free_bytes", "Free space on the data directory's file system.", usage.DiskFree)
	out.gauge("flotilla_index_bytes", "Memory taken by index pages, cached or changed.", usage.IndexBytes)
	out.gauge("flotilla_index_cache_bytes", "Memory taken by the cache of index pages.", usage.Cache.Size)
	out.gauge("flotilla_index_cache_limit_bytes", "The most that the cache of index pages may take.", usage.Cache.Budget)
	out.counter("flotilla_index_page_reads_total", "Index pages read from store.db because they were not in the cache.", uint64(usage.Cache.Reads))
	out.send("flotilla_disk_stalled_seconds", "Age of the journal write in progress.", prometheus.GaugeValue, n.Disk.Stalled().Seconds(), nil)
}

func (n Node) collectContents(out scrape) {
	var keys, lost, bytes, revision, compacted int64
	complete := true
	start, end := storage.Span(&wire.Descriptor{})
	for _, replica := range n.Replicas.Replicas() {
		state, err := replica.State()
		if err != nil {
			continue // collectReplicas reports replicas that do not serve
		}
		totals, err := state.View().Tree().Impatient().SpanTotals(start, end)
		complete = complete && err == nil
		keys, lost, bytes = keys+totals.Live, lost+totals.Lost, bytes+totals.Bytes
		revision, compacted = max(revision, state.Revision()), max(compacted, state.Compacted())
		if replica.RangeID() == wire.FirstRange {
			out.gauge("flotilla_leases", "Leases in the cluster.", int64(state.LeaseCount()))
		}
	}
	out.gauge("etcd_debugging_mvcc_current_revision", "The highest revision that this node has applied.", revision)
	out.gauge("etcd_debugging_mvcc_compact_revision", "The highest compaction point that this node has applied.", compacted)
	if !complete { // An index could not be read. A gap in a graph misleads less than a drop.
		return
	}
	out.gauge("etcd_debugging_mvcc_keys_total", "Live keys in this node's replicas.", keys)
	out.gauge("flotilla_data_bytes", "Keys and values in this node's replicas, with their history.", bytes)
	out.gauge("flotilla_lost_keys", "Keys in this node's replicas whose value no replica holds.", lost)
}

func (n Node) collectMembership(out scrape) {
	first := n.Replicas.Replica(wire.FirstRange)
	out.gauge("etcd_server_has_leader", "1 if this node knows a leader of range 1.", oneIf(n.HasLeader()))
	out.gauge("etcd_server_is_leader", "1 if this node leads range 1.", oneIf(first != nil && first.Leadership().Leader == n.Replicas.ID()))

	peers := n.Peers.Stores()
	out.gauge("flotilla_peers", "Other members that this node knows.", int64(len(peers)))
	out.gauge("flotilla_peers_unreachable", "Other members that this node cannot reach.", int64(len(peers)-slicesx.Count(peers, n.Peers.Up)))
}

func (n Node) collectWatches(out scrape) {
	watches := n.Watches()
	out.gauge("etcd_debugging_mvcc_watch_stream_total", "Open watch streams.", int64(watches.Streams))
	out.gauge("etcd_debugging_mvcc_watcher_total", "Watchers.", int64(watches.Watchers))
	out.gauge("etcd_debugging_mvcc_slow_watcher_total", "Watchers that are reading history.", int64(watches.Watchers-watches.Synced))
}

func collectVerdict(out scrape, verdict *wire.Verdict) {
	for _, state := range health.States {
		out.labelled("flotilla_health_state", "1 for the state of the cluster, as this node judges it.", "state", string(state), oneIf(verdict.State == string(state)))
	}
	out.gauge("flotilla_health_nodes_may_fail", "How many more nodes may fail before some range stops.", int64(verdict.GetMayFail()))
	for _, kind := range health.Kinds {
		found := slices.ContainsFunc(verdict.Problems, func(p *wire.Problem) bool { return p.Kind == kind.Name })
		out.labelled("flotilla_health_problem", "1 while the cluster has a problem of this kind.", "kind", kind.Name, oneIf(found))
	}
}

func collectRepairs(out scrape, report *wire.RepairReport) {
	out.counter("flotilla_repair_records_mended_total", "Damaged records fetched again from other replicas.", report.RepairedRecords)
	out.counter("flotilla_repair_replicas_replaced_total", "Quarantined replicas replaced by a healthy state.", report.ReplacedReplicas)
	out.gauge("flotilla_repair_scrubbed_timestamp_seconds", "When every record was last reread; 0 if not since the start.", report.ScrubbedAt)
}

func collectReplicas(out scrape, statuses []*wire.ReplicaStatus) {
	count := func(name, help string, is func(*wire.ReplicaStatus) bool) {
		out.gauge(name, help, int64(slicesx.Count(statuses, is)))
	}
	type status = *wire.ReplicaStatus
	out.gauge("flotilla_replicas", "Replicas on this node.", int64(len(statuses)))
	count("flotilla_replicas_leading", "Replicas that lead their range.", func(s status) bool { return s.Serving })
	count("flotilla_replicas_asleep", "Idle replicas that do not tick.", func(s status) bool { return s.Quiescent })
	count("flotilla_replicas_pulling", "Replicas that are pulling another's state.", func(s status) bool { return s.Pulling })
	count("flotilla_replicas_wrong", "Quarantined replicas, which serve nothing until repaired.", func(s status) bool { return s.QuarantineCause != "" })
	count("flotilla_replicas_leaderless", "Replicas that know no leader of their range.", func(s status) bool {
		return s.Desc != nil && s.LeaderStore == 0 && !s.Quiescent
	})
	count("flotilla_ranges_degraded", "Ranges led here with a voter that is down or behind.", func(s status) bool {
		return s.Serving && slices.ContainsFunc(s.Desc.Voters(), func(r *wire.Replica) bool {
			return !slices.Contains(s.CaughtUpStores, r.StoreId)
		})
	})

	var unapplied uint64
	for _, s := range statuses {
		unapplied += s.CommitIndex - s.AppliedIndex
	}
	out.gauge("flotilla_entries_unapplied", "Committed log entries that this node has yet to apply.", int64(unapplied))
}

// scrape receives the values of one scrape.
type scrape chan<- prometheus.Metric

func (s scrape) send(name, help string, kind prometheus.ValueType, value float64, labels prometheus.Labels) {
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, labels), kind, value)
}

func (s scrape) gauge(name, help string, value int64) {
	s.send(name, help, prometheus.GaugeValue, float64(value), nil)
}

func (s scrape) counter(name, help string, value uint64) {
	s.send(name, help, prometheus.CounterValue, float64(value), nil)
}

func (s scrape) labelled(name, help, label, text string, value int64) {
	s.send(name, help, prometheus.GaugeValue, float64(value), prometheus.Labels{label: text})
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}
