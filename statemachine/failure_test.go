package statemachine_test

import (
	"context"
	"errors"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

type failingSource struct {
	statemachine.Source
	err error
}

func (s failingSource) Part(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error) {
	return nil, s.err
}

// TestStatusCodeDecidesNoOutcome guards A1: one node's error must not become a command's outcome, whatever it looks like.
func TestStatusCodeDecidesNoOutcome(t *testing.T) {
	reader := latest(machinetest.New(t).State())
	for _, want := range []error{status.Error(codes.DataLoss, "a bad disk"), rpctypes.ErrGRPCCompacted} {
		var res wire.Result
		_, err := statemachine.Evaluation{Source: failingSource{reader, want}, Next: 2}.Run(t.Context(), put("a", "1"), &res)
		if !errors.Is(err, want) || res.Failure != wire.Failure_NO_FAILURE {
			t.Errorf("reading failed with %v: got %v, %v", want, res.Failure, err)
		}
	}
}

// The commit coordinator reads from other nodes, which report a lost value as a status.
func TestValueLostOnAnotherNodeFailsItsCommand(t *testing.T) {
	lost := status.Error(codes.DataLoss, "the value is lost")
	series := statemachine.NewSeries(failingSource{latest(machinetest.New(t).State()), lost})
	var res wire.Result
	_, err := statemachine.Evaluation{Source: series, Next: 2}.Run(t.Context(), putCommand(&pb.PutRequest{Key: []byte("a"), IgnoreValue: true}), &res)
	if err != nil || res.Failure != wire.Failure_VALUE_LOST || !errors.Is(statemachine.Err(&res), lost) {
		t.Errorf("got %v, %v", &res, err)
	}
}

// Clients match etcd's errors by their code and exact text.
func TestFailedReadHasEtcdsStatus(t *testing.T) {
	_, err := statemachine.Range(t.Context(), latest(machinetest.New(t).State()), &pb.RangeRequest{Key: []byte("a"), Revision: 9})
	want := rpctypes.ErrGRPCFutureRev
	if !errors.Is(err, want) || err.Error() != want.Error() || !proto.Equal(status.Convert(err).Proto(), status.Convert(want).Proto()) {
		t.Errorf("got %v, want %v", err, want)
	}
}
