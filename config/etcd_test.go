package config

import (
	"strings"
	"testing"
)

// TestEtcdVariablesStopTheStart guards K6.
func TestEtcdVariablesStopTheStart(t *testing.T) {
	for environment, refused := range map[string]bool{
		"ETCD_DATA_DIR=/d":                                        true,
		"ETCD_QUOTA_BACKEND_BYTES=1":                              true,
		"ETCD_INITIAL_CLUSTER=a FLOTILLA_DATA_DIR=/d":             true,
		"ETCD_DATA_DIR=/d ETCD_LOG_LEVEL=x FLOTILLA_DATA_DIR=/e":  false,
		"ETCDCTL_ENDPOINTS=a ETCD_ENDPOINTS=a ETCD_VERSION=3":     false,
		"ETCD_SERVICE_HOST=a ETCD_PORT=tcp://a ETCD_DATA_DIR=":    false,
		"ETCD_PEER_SERVICE_PORT=1 ETCD_PEER_PORT_2380_TCP_ADDR=a": false,
	} {
		if err := checkEtcdVariables(strings.Fields(environment)); (err != nil) != refused {
			t.Errorf("%s: got %v", environment, err)
		}
	}
	t.Setenv("ETCD_DATA_DIR", "/d")
	if _, err := Load(""); err == nil || !strings.Contains(err.Error(), "ETCD_DATA_DIR (here FLOTILLA_DATA_DIR)") {
		t.Errorf("with no file: got %v", err)
	}
	mustLoad(t, writeFile(t, "name: n1"))
}
