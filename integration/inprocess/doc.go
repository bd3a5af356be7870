// Package inprocess holds the tests that need a whole cluster in one process.
package inprocess
