// Package migration moves a store from real etcd to Flotilla and back, with
// the commands that an operator would use.
//
// INTEGRATION_ETCD and INTEGRATION_ETCDUTL name the programs of another etcd
// version. Before 3.5, etcdctl does the job of etcdutl.
package migration
