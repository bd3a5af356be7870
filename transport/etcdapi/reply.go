package etcdapi

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
)

// runHandler runs a unary handler, and returns with room reserved for the reply.
// cost says what a reply takes until it has been sent.
func runHandler(ctx context.Context, c *clientmem.Call, request any, handler grpc.UnaryHandler, cost func(proto.Message) int64) (reply any, _ error) {
	if metered(request) {
		ctx = statemachine.WithMeter(ctx, c.Charge)
	}
	err := c.Retry(ctx, func() error {
		built, err := handler(ctx, request)
		if err != nil {
			return err
		}
		// A write cannot be repeated, so its reply is kept even without room. If it can be large, it was metered.
		if bytes := cost(built.(proto.Message)); bytes > clientmem.SmallBytes && repeatable(request) {
			if err := c.Need(bytes); err != nil {
				return err
			}
		}
		reply = built
		return nil
	})
	return reply, err
}

// metered reports whether the store may charge for the request's reply. A plain Put or single-key Range needs no meter.
func metered(request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return len(r.RangeEnd) > 0
	case *pb.PutRequest:
		return r.PrevKv
	case *pb.DeleteRangeRequest, *pb.TxnRequest:
		return true
	}
	return false
}

// repeatable reports whether the request is a read whose reply may be large.
func repeatable(request any) bool {
	switch r := request.(type) {
	case *pb.TxnRequest:
		return keyspace.ReadOnly(r)
	case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest, *electionpb.LeaderRequest,
		*pb.AuthUserGetRequest, *pb.AuthUserListRequest, *pb.AuthRoleGetRequest, *pb.AuthRoleListRequest:
		return true
	}
	return false
}
