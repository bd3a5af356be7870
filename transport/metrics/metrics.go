// Package metrics shows a node to Prometheus, and serves the optional port for
// probes.
//
// A metric has etcd's name only where it means the same, so a panel of an
// etcd dashboard is either correct or empty. No label holds a key, a user or a range,
// so the number of series does not grow with the data, and a scrape reveals none of it.
package metrics

import (
	"context"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const maxScrapes = 8

// Metrics counts what a node does. It is safe for concurrent use.
type Metrics struct {
	registry      *prometheus.Registry
	calls         *prometheus.CounterVec
	callDurations *prometheus.HistogramVec
	journalSyncs  prometheus.Histogram
	storeCommits  prometheus.Histogram
	leaderChanges prometheus.Counter
	// methods caches the series of each method, so that a call need not hash its labels.
	methods sync.Map // full name to *method
}

// New returns metrics with nothing counted.
func New() *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(registry)
	return &Metrics{
		registry: registry,
		calls: with.NewCounterVec(prometheus.CounterOpts{
			Name: "grpc_server_handled_total",
			Help: "Client calls that have ended, over gRPC or JSON.",
		}, []string{"grpc_type", "grpc_service", "grpc_method", "grpc_code"}),
		callDurations: with.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "grpc_server_handling_seconds",
			Help:    "Time from a client call's arrival to its end.",
			Buckets: latencyBuckets(),
		}, []string{"grpc_type", "grpc_service", "grpc_method"}),
		journalSyncs: with.NewHistogram(prometheus.HistogramOpts{
			Name:    "etcd_disk_wal_fsync_duration_seconds",
			Help:    "Time to sync the journal. Every write waits for this.",
			Buckets: latencyBuckets(),
		}),
		storeCommits: with.NewHistogram(prometheus.HistogramOpts{
			Name:    "etcd_disk_backend_commit_duration_seconds",
			Help:    "Time to commit to store.db, in the background.",
			Buckets: latencyBuckets(),
		}),
		leaderChanges: with.NewCounter(prometheus.CounterOpts{
			Name: "etcd_server_leader_changes_seen_total",
			Help: "New leaders of range 1 that this node's replica has seen.",
		}),
	}
}

// latencyBuckets run from 125 µs to 8 s, and include all the buckets of etcd's fsync histogram.
func latencyBuckets() []float64 { return prometheus.ExponentialBuckets(0.000125, 2, 17) }

// Handler serves what has been counted, and the state of node at each scrape.
// Call it once.
func (m *Metrics) Handler(node Node) http.Handler {
	m.registry.MustRegister(node)
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes})
}

// CountLeaderChanges counts each new leader of range 1 that the local replica sees, until ctx ends.
func (m *Metrics) CountLeaderChanges(ctx context.Context, replicas *raftstore.Store) {
	var countedTerm uint64
	for {
		changed := replicas.LeaderChanges()
		if first := replicas.Replica(wire.FirstRange); first != nil {
			if now := first.Leadership(); now.Leader != 0 && now.Term > countedTerm {
				countedTerm = now.Term
				m.leaderChanges.Inc()
			}
		}
		if !wait.For(ctx, changed) {
			return
		}
	}
}

// TimeDisk returns a disk that times the syncs and commits of the given one.
func (m *Metrics) TimeDisk(disk storage.Disk) storage.Disk { return timedDisk{disk, m} }

type timedDisk struct {
	storage.Disk
	metrics *Metrics
}

func (d timedDisk) Commit(commit func() error) error {
	defer prometheus.NewTimer(d.metrics.storeCommits).ObserveDuration()
	return d.Disk.Commit(commit)
}

func (d timedDisk) Open(path string) (storage.File, error) {
	file, err := d.Disk.Open(path)
	if err != nil {
		return nil, err
	}
	return timedFile{file, d.metrics.journalSyncs}, nil
}

type timedFile struct {
	storage.File
	syncs prometheus.Observer
}

func (f timedFile) Sync() error {
	defer prometheus.NewTimer(f.syncs).ObserveDuration()
	return f.File.Sync()
}
