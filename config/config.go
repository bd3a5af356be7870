// Package config reads a node's settings from a YAML file and the environment.
//
// Every key has a default and a FLOTILLA_ variable, which wins over the file.
// Nothing is guessed: an unknown key or variable, or a value that is not what
// its key expects, is an error that says where it was set.
package config

import (
	"log/slog"
	"strings"
	"time"
)

// Config is everything one node is told at start-up.
type Config struct {
	Name     string // unique in the cluster; defaults to Peer.Advertise
	DataDir  string
	Zone     string
	Insecure bool // allows unprotected listeners off loopback
	Client   Listener
	Peer     Listener
	Cluster  Cluster
	Storage  Storage
	Ranges   Ranges
	History  History
	Watch    Watch
	Repair   Repair
	Metrics  Metrics
	Log      Log
}

// Listener is one of a node's two ports. Addresses are host:port.
type Listener struct {
	Listen    string
	Advertise string // what others dial; defaults to Listen
	TLS       TLS
}

// URL is the advertised address in the form etcd's member list uses.
func (l Listener) URL() string {
	if l.TLS.Enabled() {
		return "https://" + l.Advertise
	}
	return "http://" + l.Advertise
}

// TLS names PEM files. With CA set, callers must present a certificate from it.
type TLS struct {
	Cert string
	Key  string
	CA   string
}

// Enabled reports whether the port speaks TLS.
func (t TLS) Enabled() bool { return t.Cert != "" }

// Cluster says how a node with an empty directory finds the others.
type Cluster struct {
	Seeds []string // peer addresses; without any, the node runs alone
}

// Storage tunes the node's store.
type Storage struct {
	CacheSize int64 // bytes of memory for index pages; zero takes a share of the node's memory
}

// Ranges configures placement. The values on range 1's leader apply to the whole cluster (J3).
type Ranges struct {
	Replicas  int           // zero adapts to the number of members (K7)
	SplitSize int64         // bytes; zero adapts to the store's size and the number of members (K8)
	DeadAfter time.Duration // replace the replicas of a node dead this long
}

// History says how long old revisions are kept.
type History struct {
	Retention time.Duration // zero keeps them until a client compacts
}

// Watch tunes the watch service.
type Watch struct {
	ProgressInterval time.Duration // between progress notices to idle watchers that asked for them
}

// Repair paces the search for damage.
type Repair struct {
	ScrubInterval time.Duration // between rereads of every record
	CheckInterval time.Duration // between comparisons of a busy range's replicas
	Rate          int64         // bytes a second
}

// Metrics is an optional plain-HTTP port for probes and scrapers.
type Metrics struct {
	Listen string // empty for none
	Pprof  bool
}

// Log says what is written to standard error, and how.
type Log struct {
	Level  slog.Level
	Format LogFormat
}

// LogFormat is the encoding of log lines.
type LogFormat string

// The log formats.
const (
	LogText LogFormat = "text"
	LogJSON LogFormat = "json"
)

// Default returns the settings of a lone node on loopback. Those that are derived
// from others are left empty; call Resolve once the rest are final.
func Default() Config {
	return Config{
		DataDir: "flotilla-data",
		Client:  Listener{Listen: "127.0.0.1:2379"},
		Peer:    Listener{Listen: "127.0.0.1:2380"},
		Ranges:  Ranges{DeadAfter: 5 * time.Minute},
		Watch:   Watch{ProgressInterval: 10 * time.Minute},
		Repair:  Repair{ScrubInterval: 6 * time.Hour, CheckInterval: 30 * time.Second, Rate: 32 << 20},
		Log:     Log{Level: slog.LevelInfo, Format: LogText},
	}
}

const envPrefix = "FLOTILLA_"

// key is one setting as users spell it.
type key struct {
	name string
	value
}

func (k key) variable() string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(k.name, ".", "_"))
}

// keys lists every setting, each bound to its field of c.
func (c *Config) keys() []key {
	return []key{
		{"name", optional(label(&c.Name))},
		{"data_dir", filePath(&c.DataDir)},
		{"zone", optional(label(&c.Zone))},
		{"insecure", boolean(&c.Insecure)},
		{"client.listen", listenAddress(&c.Client.Listen)},
		{"client.advertise", optional(dialAddress(&c.Client.Advertise))},
		{"client.tls.cert", optional(filePath(&c.Client.TLS.Cert))},
		{"client.tls.key", optional(filePath(&c.Client.TLS.Key))},
		{"client.tls.ca", optional(filePath(&c.Client.TLS.CA))},
		{"peer.listen", listenAddress(&c.Peer.Listen)},
		{"peer.advertise", optional(dialAddress(&c.Peer.Advertise))},
		{"peer.tls.cert", optional(filePath(&c.Peer.TLS.Cert))},
		{"peer.tls.key", optional(filePath(&c.Peer.TLS.Key))},
		{"peer.tls.ca", optional(filePath(&c.Peer.TLS.CA))},
		{"cluster.seeds", optional(dialAddresses(&c.Cluster.Seeds))},
		{"storage.cache_size", optional(size(&c.Storage.CacheSize))},
		{"ranges.replicas", optional(count(&c.Ranges.Replicas, 1, 9))},
		{"ranges.split_size", optional(size(&c.Ranges.SplitSize))},
		{"ranges.dead_after", interval(&c.Ranges.DeadAfter)},
		{"history.retention", optional(intervalOrZero(&c.History.Retention))},
		{"watch.progress_interval", interval(&c.Watch.ProgressInterval)},
		{"repair.scrub_interval", interval(&c.Repair.ScrubInterval)},
		{"repair.check_interval", interval(&c.Repair.CheckInterval)},
		{"repair.rate", size(&c.Repair.Rate)},
		{"metrics.listen", optional(listenAddress(&c.Metrics.Listen))},
		{"metrics.pprof", boolean(&c.Metrics.Pprof)},
		{"log.level", choice(&c.Log.Level, "debug, info, warn or error", map[string]slog.Level{
			"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError,
		})},
		{"log.format", choice(&c.Log.Format, "text or json", map[string]LogFormat{"text": LogText, "json": LogJSON})},
	}
}
