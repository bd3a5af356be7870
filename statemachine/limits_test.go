package statemachine_test

import (
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// A1: an entry of data format 1 has no MaxReplyBytes. A replica that drops its huge reply must end with the same
// state as one that built no reply.
func TestWriteGivesUpAHugeReply(t *testing.T) {
	read := rangeOp(&pb.RangeRequest{Key: []byte("large")})
	ops := append(slices.Repeat([]*pb.RequestOp{read}, 300), putOp(&pb.PutRequest{Key: []byte("small"), PrevKv: true}))
	entry := &wire.Entry{Commands: []*wire.Command{put("large", strings.Repeat("v", 1<<20)), txnCommand(&pb.TxnRequest{Success: ops})}}
	leader, follower := machinetest.New(t), machinetest.New(t)
	wantFailure(t, leader.Apply(1, entry, true).Results[1], wire.Failure_REPLY_TOO_LARGE)
	follower.Apply(1, entry, false)
	wantSameContents(t, leader.State(), follower.State())
	if revision := leader.State().Revision(); revision != 3 {
		t.Errorf("the store is at revision %d", revision)
	}
}

// R1: nodes keep the record with the highest epoch, so a change made after a recovery must outrank the lost ones.
func TestAccessOfALaterTermOutranksLostChanges(t *testing.T) {
	addRoles := func(term uint64, names ...string) (epoch uint64) {
		r, entry := machinetest.New(t), &wire.Entry{}
		for _, name := range names {
			change := &wire.AuthChange{Change: &wire.AuthChange_AddRole{AddRole: &pb.AuthRoleAddRequest{Name: name}}}
			entry.Commands = append(entry.Commands, &wire.Command{Op: &wire.Command_Auth{Auth: change}})
		}
		r.Apply(term, entry, false)
		return r.State().Access().Epoch
	}
	if lost, next := addRoles(1, "a", "b", "c"), addRoles(2, "d"); next <= lost {
		t.Errorf("epoch %d follows %d", next, lost)
	}
}
