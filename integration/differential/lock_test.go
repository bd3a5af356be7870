package differential

import (
	"context"
	"fmt"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	election "go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	lock "go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// The leases of those who lock and campaign. On the split store, their keys under b/ lie in different ranges.
const first, second, third = 0x1a, 0x9b, 0x2c

func TestLockAndElection(t *testing.T) {
	scenario(t, func(p *pair) {
		p.split()
		locks(p)
		elections(p)
	})
}

func grantContenders(p *pair) {
	for _, id := range []int64{first, second, third} {
		p.do(&pb.LeaseGrantRequest{ID: id, TTL: longTTL})
	}
}

func contenderKey(lease int64) []byte { return fmt.Appendf(nil, "b/%x", lease) }

// queue sends a call that must wait, and returns once its key exists. The result waits for the call and compares it.
func (p *pair) queue(request proto.Message, lease int64) (finish func()) {
	p.Helper()
	what, wait := p.begin(methodFor(request), request)
	read, routes := &pb.RangeRequest{Key: contenderKey(lease)}, p.routes()
	for _, r := range []route{routes.want, routes.got} {
		cluster.Eventually(p, what+" to queue", func(context.Context) error {
			found := p.call(r, methodFor(read), read)
			if reply, ok := found.reply.(*pb.RangeResponse); !ok || reply.Count == 0 {
				return fmt.Errorf("%s is missing: %v", read.Key, found.err)
			}
			return nil
		})
	}
	p.compareContents()
	return func() { p.compare(what, request, wait()) }
}

func locks(p *pair) {
	grantContenders(p)
	acquire := func(lease int64) *lock.LockRequest { return &lock.LockRequest{Name: []byte("b"), Lease: lease} }
	p.do(acquire(404), acquire(first), acquire(first), &lock.UnlockRequest{Key: []byte("missing")}, &lock.UnlockRequest{})

	secondHolds := p.queue(acquire(second), second)
	thirdFails := p.queue(acquire(third), third)
	p.do(&lock.UnlockRequest{Key: contenderKey(first)})
	secondHolds()
	p.do(&pb.LeaseRevokeRequest{ID: third}, &pb.LeaseRevokeRequest{ID: second})
	thirdFails()
	p.compareContents()
}

func elections(p *pair) {
	grantContenders(p)
	name := []byte("b")
	campaign := func(lease int64) *election.CampaignRequest {
		return &election.CampaignRequest{Name: name, Lease: lease, Value: p.value(nil)}
	}
	leaderKey := func(lease int64) *election.LeaderKey {
		key := contenderKey(lease)
		return &election.LeaderKey{Name: name, Key: key, Lease: lease, Rev: p.peek(key).GetCreateRevision()}
	}
	who := &election.LeaderRequest{Name: name}

	p.do(who, campaign(404), &election.ProclaimRequest{}, &election.ResignRequest{})
	p.do(campaign(first), who, campaign(first), who)
	leader := leaderKey(first)
	p.do(&election.ProclaimRequest{Leader: leader, Value: []byte("news")}, who)
	p.doMethod(sibling(who, "Observe"), who)

	secondLeads := p.queue(campaign(second), second)
	p.do(who, &election.ResignRequest{Leader: leader})
	secondLeads()
	p.do(who, &election.ProclaimRequest{Leader: leader, Value: []byte("stale")}, &election.ResignRequest{Leader: leader})
	p.do(&election.ResignRequest{Leader: leaderKey(second)}, who)
	p.compareContents()
}
