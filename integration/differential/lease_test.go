package differential

import (
	"context"
	"errors"
	"math"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// longTTL, in seconds, outlasts any run.
const longTTL = 3600

var leaseIDs = []int64{1, 2, 3, 0x7a11, math.MaxInt64, -5}

func (p *pair) leaseRequest() proto.Message {
	id := pick(p, p.leases...)
	switch p.IntN(10) {
	case 0, 1, 2, 3:
		return &pb.LeaseGrantRequest{ID: id, TTL: pick[int64](p, longTTL, 2*longTTL, 9_000_000_000, 9_000_000_001)}
	case 4:
		return &pb.LeaseRevokeRequest{ID: id}
	case 5, 6:
		return &pb.LeaseKeepAliveRequest{ID: id}
	case 7, 8:
		return &pb.LeaseTimeToLiveRequest{ID: id, Keys: !p.oneIn(4)}
	}
	return &pb.LeaseLeasesRequest{}
}

func (p *pair) kvOrLeaseRequest() proto.Message {
	if p.oneIn(3) {
		return p.leaseRequest()
	}
	return p.kvRequest()
}

func TestLeases(t *testing.T) {
	scenario(t, func(p *pair) {
		p.leases = leaseIDs
		p.repeat(500, func() { p.do(p.kvOrLeaseRequest()) })
		p.compareContents()

		p.do(&pb.LeaseRevokeRequest{}, &pb.LeaseKeepAliveRequest{}, &pb.LeaseTimeToLiveRequest{})
		p.do(&pb.LeaseGrantRequest{TTL: longTTL}, &pb.LeaseGrantRequest{ID: 10}, &pb.LeaseGrantRequest{ID: 11, TTL: -1})
		expiry(p)
	})
}

// expiry wants a lease's keys to go together, at one revision.
func expiry(p *pair) {
	const id = 12
	p.do(&pb.LeaseGrantRequest{ID: id, TTL: 1}, txn(put("a/0", "a", id), put("c/7", "c", id)))
	ask := &pb.LeaseTimeToLiveRequest{ID: id}
	routes := p.routes()
	for _, r := range []route{routes.want, routes.got} {
		cluster.Eventually(p, "the lease to expire", func(context.Context) error {
			if reply, ok := p.call(r, methodFor(ask), ask).reply.(*pb.LeaseTimeToLiveResponse); !ok || reply.GrantedTTL != 0 {
				return errors.New("it lives")
			}
			return nil
		})
	}
	p.compareContents()
	p.do(ask, &pb.LeaseKeepAliveRequest{ID: id}, put("a/0", "late", id))
}
