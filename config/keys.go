package config

import (
	"log/slog"
	"strings"
)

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
