// Package clustertest holds the tests that need a whole cluster in one process.
package clustertest
