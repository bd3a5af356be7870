// Package kubernetes runs Kubernetes' own storage suite, the Run functions of k8s.io/apiserver/pkg/storage/testing,
// through kube-apiserver's etcd backend against a three-node cluster, whole and split inside /pods/.
//
// Every test of the suite runs on the whole store. Those marked consecutive in suite_test.go are left out on the
// split one, because they predict a write's revision by adding 1 to the last.
package kubernetes
