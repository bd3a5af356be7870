package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// etcdCounterparts maps the variables of etcd's server to the keys that take their place.
var etcdCounterparts = map[string]string{
	"ETCD_NAME":                        "name",
	"ETCD_DATA_DIR":                    "data_dir",
	"ETCD_LISTEN_CLIENT_URLS":          "client.listen",
	"ETCD_ADVERTISE_CLIENT_URLS":       "client.advertise",
	"ETCD_CERT_FILE":                   "client.tls.cert",
	"ETCD_KEY_FILE":                    "client.tls.key",
	"ETCD_TRUSTED_CA_FILE":             "client.tls.ca",
	"ETCD_CLIENT_CERT_AUTH":            "client.tls.ca",
	"ETCD_LISTEN_PEER_URLS":            "peer.listen",
	"ETCD_INITIAL_ADVERTISE_PEER_URLS": "peer.advertise",
	"ETCD_PEER_CERT_FILE":              "peer.tls.cert",
	"ETCD_PEER_KEY_FILE":               "peer.tls.key",
	"ETCD_PEER_TRUSTED_CA_FILE":        "peer.tls.ca",
	"ETCD_INITIAL_CLUSTER":             "cluster.seeds",
	"ETCD_LISTEN_METRICS_URLS":         "metrics.listen",
}

// etcdSetting matches the variables of etcd's server that are not in etcdCounterparts. It leaves out those that
// scripts and clients use to find etcd, such as ETCD_ENDPOINTS or ETCD_VERSION.
var etcdSetting = regexp.MustCompile(`^ETCD_(CONFIG_FILE|WAL_DIR|ROOT_PASSWORD|FORCE_NEW_CLUSTER|HEARTBEAT_INTERVAL|ELECTION_TIMEOUT|` +
	`(INITIAL|DISCOVERY|LISTEN|PEER|AUTO|AUTH|QUOTA|SNAPSHOT|MAX|LOG|ENABLE|EXPERIMENTAL)(_\w+)?)$`)

// checkEtcdVariables fails if the environment configures an etcd server (K6). A node with no config file
// would otherwise ignore those variables, and silently serve an empty store.
func checkEtcdVariables(environment []string) error {
	var set, ignored []string
	for _, assignment := range environment {
		if name, value, _ := strings.Cut(assignment, "="); value != "" && !serviceLink.MatchString(assignment) {
			set = append(set, name)
		}
	}
	configured := slices.ContainsFunc(set, func(name string) bool { return strings.HasPrefix(name, envPrefix) })
	for _, name := range slices.Sorted(slices.Values(set)) {
		if counterpart, ok := etcdCounterparts[name]; ok {
			if variable := (key{name: counterpart}).variable(); !slices.Contains(set, variable) {
				ignored = append(ignored, fmt.Sprintf("%s (here %s)", name, variable))
			}
		} else if !configured && etcdSetting.MatchString(name) {
			ignored = append(ignored, name)
		}
	}
	if len(ignored) == 0 {
		return nil
	}
	return fmt.Errorf("the environment has etcd's settings, which Flotilla does not read: %s; unset them, or give Flotilla's own "+
		"with --config (`flotilla init` writes one) or FLOTILLA_ variables; to bring etcd's data along, run `etcdctl snapshot save` and `flotilla restore`",
		strings.Join(ignored, ", "))
}
