// Package lease serves etcd's Lease calls, and ends the leases that expire.
//
// Deadlines are replicated, in the time of range 1's lease clock. That clock
// advances only between two log entries of one leader, by what that leader's
// monotonic clock measured.
//
// Invariants:
//   - A lease never ends before its TTL: the lease clock is never faster than
//     real time, and a renewal is answered only once it is in the log.
//   - An election extends a lease only by the time that no leader logged.
//   - An expiry names its term, and is refused in any other (F6).
//   - No call says that a lease is gone while its keys can be read (R1).
package lease

import (
	"context"
	"math"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Keyspace is what the service needs of the store. Its reads are linearizable, and check no permissions.
type Keyspace interface {
	Gate() *auth.Gate
	// Lease returns a lease, or nil, and the lease clock.
	Lease(ctx context.Context, id int64) (_ *wire.Lease, now int64, _ error)
	Leases(context.Context) ([]int64, error)
	LeaseKeys(ctx context.Context, id int64) ([][]byte, error)
	// Header returns a reply header for revision, or for the newest one known if that is zero.
	Header(revision int64) *pb.ResponseHeader
	// Leading returns range 1's state and term, if this node serves as its leader.
	Leading() (_ *statemachine.State, term uint64, ok bool)
	// SubmitAll applies commands. A command that fails says so in its result, not in the error.
	SubmitAll(context.Context, []*wire.Command) ([]*wire.Result, error)
}

// Service serves the Lease calls on one node, and expires leases while that node leads range 1.
type Service struct {
	keyspace Keyspace
	gate     *auth.Gate
}

// New returns the service. Leases expire only while Run runs on range 1's leader.
func New(keyspace Keyspace) *Service { return &Service{keyspace: keyspace, gate: keyspace.Gate()} }

// LeaseGrant makes a lease, with a random ID unless r names one.
func (s *Service) LeaseGrant(ctx context.Context, r *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	if r.ID == 0 {
		r = &pb.LeaseGrantRequest{ID: 1 + rand.Int64N(math.MaxInt64), TTL: r.TTL}
	}
	res, err := s.gate.Submit(ctx, auth.ToGrantLease, &wire.Command{Op: &wire.Command_GrantLease{GrantLease: r}})
	if err != nil {
		return nil, err
	}
	return &pb.LeaseGrantResponse{Header: s.keyspace.Header(0), ID: r.ID, TTL: res.Ttls[0]}, nil
}

// LeaseRevoke ends a lease, and deletes its keys at one revision.
func (s *Service) LeaseRevoke(ctx context.Context, r *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error) {
	res, err := s.gate.RevokeLease(ctx, r.ID)
	if err != nil {
		return nil, err
	}
	return &pb.LeaseRevokeResponse{Header: s.keyspace.Header(res.Revision)}, nil
}

// Renew restarts the leases' TTLs in one command, and answers for each in
// order. A lease that is gone has a TTL of zero. One that is being revoked has a
// nil answer, since it is not gone until its keys are (R1): ask again.
func (s *Service) Renew(ctx context.Context, ids []int64) ([]*pb.LeaseKeepAliveResponse, error) {
	res, err := s.gate.Submit(ctx, auth.ToRenewLeases(ids), renew(ids))
	if err != nil {
		return nil, err
	}
	// Use the renewal's revision: at the newest one known, the lease may already be revoked.
	header := s.keyspace.Header(res.Revision)
	replies := make([]*pb.LeaseKeepAliveResponse, len(ids))
	for i, id := range ids {
		if ttl := res.Ttls[i]; ttl != statemachine.RevokingTTL {
			replies[i] = &pb.LeaseKeepAliveResponse{Header: header, ID: id, TTL: ttl}
		}
	}
	return replies, nil
}

// LeaseTimeToLive says how long a lease has left, or -1 if it is gone. It writes nothing to the log.
func (s *Service) LeaseTimeToLive(ctx context.Context, r *pb.LeaseTimeToLiveRequest) (_ *pb.LeaseTimeToLiveResponse, err error) {
	// Read the keys before the lease. In the other order, a revocation in between would show a live lease without its keys.
	var keys [][]byte
	if r.Keys {
		if keys, err = s.keyspace.LeaseKeys(ctx, r.ID); err != nil {
			return nil, err
		}
	}
	lease, now, err := s.keyspace.Lease(ctx, r.ID)
	if err != nil {
		return nil, err
	}
	resp := &pb.LeaseTimeToLiveResponse{ID: r.ID, TTL: -1}
	if lease != nil {
		// Subtract a tick, by which the lease clock may be behind, so that the TTL is never overstated.
		resp.TTL, resp.GrantedTTL = min(max(0, lease.Deadline-now-tick.Milliseconds())/1000, lease.Ttl), lease.Ttl
		resp.Keys = keys
	}
	if err := s.gate.Check(ctx, auth.ToReadKeys(resp.Keys)); err != nil {
		return nil, err
	}
	resp.Header = s.keyspace.Header(0)
	return resp, nil
}

// LeaseLeases lists the leases, the one that ends soonest first.
func (s *Service) LeaseLeases(ctx context.Context, _ *pb.LeaseLeasesRequest) (*pb.LeaseLeasesResponse, error) {
	if err := s.gate.Check(ctx, auth.AnyUser); err != nil {
		return nil, err
	}
	ids, err := s.keyspace.Leases(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.gate.Check(ctx, auth.ToListLeases(ids)); err != nil {
		return nil, err
	}
	leases := slicesx.Map(ids, func(id int64) *pb.LeaseStatus { return &pb.LeaseStatus{ID: id} })
	return &pb.LeaseLeasesResponse{Header: s.keyspace.Header(0), Leases: leases}, nil
}

func renew(ids []int64) *wire.Command {
	return &wire.Command{Op: &wire.Command_RenewLeases{RenewLeases: &wire.RenewLeases{Ids: ids}}}
}

func expire(id int64, term uint64) *wire.Command {
	return &wire.Command{Op: &wire.Command_RevokeLease{RevokeLease: &wire.RevokeLease{Id: id, ExpiredInTerm: term}}}
}
