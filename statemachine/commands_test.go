package statemachine_test

import (
	"bytes"
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

func latest(s *statemachine.State) *statemachine.Reader { return s.At(s.Revision()) }

func putCommand(p *pb.PutRequest) *wire.Command { return &wire.Command{Op: &wire.Command_Put{Put: p}} }
func txnCommand(t *pb.TxnRequest) *wire.Command { return &wire.Command{Op: &wire.Command_Txn{Txn: t}} }

func put(key, value string) *wire.Command {
	return putCommand(&pb.PutRequest{Key: []byte(key), Value: []byte(value)})
}

func putOp(p *pb.PutRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: p}}
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

func compact(revision int64) *wire.Command {
	return &wire.Command{Op: &wire.Command_Compact{Compact: &pb.CompactionRequest{Revision: revision}}}
}

func sweep(target int64) *wire.Command {
	return &wire.Command{Op: &wire.Command_Sweep{Sweep: &wire.Sweep{Target: target}}}
}

func grant(id, ttl int64) *wire.Command {
	return &wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: id, TTL: ttl}}}
}

func renew(ids ...int64) *wire.Command {
	return &wire.Command{Op: &wire.Command_RenewLeases{RenewLeases: &wire.RenewLeases{Ids: ids}}}
}

func revoke(id int64, expiredInTerm uint64) *wire.Command {
	return &wire.Command{Op: &wire.Command_RevokeLease{RevokeLease: &wire.RevokeLease{Id: id, ExpiredInTerm: expiredInTerm}}}
}

// fill puts n times, going round the given number of keys.
func fill(r *machinetest.Range, n, keys int, value string) {
	entry := &wire.Entry{}
	for i := range n {
		entry.Commands = append(entry.Commands, put(fmt.Sprintf("k%06d", i%keys), value))
	}
	r.Apply(1, entry, false)
}

func wantFailure(t *testing.T, got *wire.Result, want wire.Failure) {
	t.Helper()
	if got.Failure != want {
		t.Fatalf("got %v, want %v", got.Failure, want)
	}
}

func wantSameContents(t *testing.T, a, b *statemachine.State) {
	t.Helper()
	if a.View().Tree().Root() != b.View().Tree().Root() || !bytes.Equal(a.View().State().Machine, b.View().State().Machine) {
		t.Fatalf("replicas differ at revision %d", a.Revision())
	}
}
