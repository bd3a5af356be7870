// Package faults holds what the simulation and the soak both do to a cluster:
// an operator who keeps reshaping it, damage to its files, and the test of
// whether it is whole again.
package faults
