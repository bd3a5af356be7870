// Package simulation runs the workload on real nodes in one process, on a
// simulated clock, while a seed chooses network and disk faults.
//
// A seed fixes the faults and not the order of goroutines, so a failure may
// need several runs to come back:
//
//	go test ./simulation -run 'TestSeed$' -seed 7 -count 20
//
// The faults stay within what the store promises to survive: at most one node
// at a time has lost or damaged data, and the peers can detect a rollback. A
// disaster beyond that follows between two rounds, with an operator's remedy.
package simulation
