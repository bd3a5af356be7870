package statemachine_test

import (
	"fmt"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// K4: a write whose reply is too large changes nothing, on replicas that build the reply and on those that skip it.
func TestWriteIsRefusedForItsReplyOnEveryReplica(t *testing.T) {
	const valueBytes = 10_000
	all := func(r *pb.RangeRequest) *pb.RequestOp {
		r.Key, r.RangeEnd = []byte("k"), []byte("l")
		return rangeOp(r)
	}
	after := func(ops ...*pb.RequestOp) *wire.Command {
		return txnCommand(&pb.TxnRequest{Success: append([]*pb.RequestOp{putOp(&pb.PutRequest{Key: []byte("new"), Value: make([]byte, valueBytes)})}, ops...)})
	}
	for name, test := range map[string]struct {
		command *wire.Command
		values  int64
	}{
		"put":       {putCommand(&pb.PutRequest{Key: []byte("k0"), PrevKv: true}), 1},
		"delete":    {&wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), PrevKv: true}}}, 8},
		"two reads": {after(all(&pb.RangeRequest{}), all(&pb.RangeRequest{})), 16},
		"limit":     {after(all(&pb.RangeRequest{Limit: 3})), 3},
		"sorted":    {after(all(&pb.RangeRequest{Limit: 2, SortTarget: pb.RangeRequest_MOD, SortOrder: pb.RangeRequest_DESCEND})), 2},
		"by value":  {after(all(&pb.RangeRequest{Limit: 2, SortTarget: pb.RangeRequest_VALUE, SortOrder: pb.RangeRequest_ASCEND})), 2},
		"keys only": {after(all(&pb.RangeRequest{KeysOnly: true})), 0},
		"history":   {after(all(&pb.RangeRequest{Revision: 5})), 4},
		"own write": {after(rangeOp(&pb.RangeRequest{Key: []byte("new")})), 1},
		"nested":    {after(&pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Success: []*pb.RequestOp{all(&pb.RangeRequest{})}}}}), 8},
	} {
		t.Run(name, func(t *testing.T) {
			leader, follower := machinetest.New(t), machinetest.New(t)
			apply := func(c *wire.Command, maxReplyBytes int64) *wire.Result {
				entry := &wire.Entry{Commands: []*wire.Command{{Op: c.Op, MaxReplyBytes: maxReplyBytes}}}
				follower.Apply(1, entry, false)
				result := leader.Apply(1, entry, true).Results[0]
				wantSameContents(t, leader.State(), follower.State())
				return result
			}
			for i := range 8 {
				apply(put(fmt.Sprint("k", i), strings.Repeat("v", valueBytes)), 0)
			}
			if !statemachine.ReadsForReply(test.command) {
				t.Error("the reply would not be metered")
			}
			needed := apply(test.command, 1).ReplyBytes
			if needed/valueBytes != test.values {
				t.Errorf("the reply needs %d bytes, want those of %d values", needed, test.values)
			}
			wantFailure(t, apply(test.command, needed-1), wire.Failure_LARGE_REPLY)
			if revision := leader.State().Revision(); revision != 9 {
				t.Errorf("the refused write left revision %d", revision)
			}
			if result := apply(test.command, needed); result.Failure != wire.Failure_NO_FAILURE || result.Revision != 10 {
				t.Errorf("with room for its reply, the write got %v at revision %d", result.Failure, result.Revision)
			}
		})
	}
}
