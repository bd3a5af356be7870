// Package wire holds the messages that Flotilla stores and sends, and the
// types of its identifiers. It imports nothing else of the project.
//
// A message that has been handed to another package is never changed again.
package wire

import (
	"fmt"
	"log/slog"
)

type (
	// ClusterID names a cluster. It is random, and fixed at founding.
	ClusterID uint64
	// StoreID names a data directory. It is random, and is the member ID that clients see.
	StoreID uint64
	// RangeID names a Raft group. It is never reused.
	RangeID uint64
	// ReplicaID names one membership of one range. It is never reused within the range.
	ReplicaID uint64
)

// FirstRange starts at the empty key and holds the cluster's own records.
const FirstRange RangeID = 1

// A new range starts as if it had applied this index and term, so that a replica with an empty log must be
// initialized by a snapshot.
const (
	InitialIndex uint64 = 10
	InitialTerm  uint64 = 1
)

func (id ClusterID) String() string { return fmt.Sprintf("%x", uint64(id)) }
func (id StoreID) String() string   { return fmt.Sprintf("%x", uint64(id)) }

// LogValue keeps the ID hexadecimal in JSON logs, where many readers would round a number.
func (id ClusterID) LogValue() slog.Value { return slog.StringValue(id.String()) }

// LogValue keeps the ID hexadecimal in JSON logs.
func (id StoreID) LogValue() slog.Value { return slog.StringValue(id.String()) }
