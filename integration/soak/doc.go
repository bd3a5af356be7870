// Package soak runs the workload on real processes, round after round, while a
// seed kills, pauses and isolates them and damages their directories. One node
// is never killed, so that a leak has time to show.
//
// With the build tag root, it also cuts the power under a real file system.
package soak
