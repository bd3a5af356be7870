package etcdapi

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

const (
	// maxRenewals is how many of one stream's renewals are read ahead, and submitted as one command.
	maxRenewals = 1024
	// maxPostponed is how many of one stream's renewals may wait for their leases' revocations to finish. They are retried with backoff.
	maxPostponed                        = 64 * maxRenewals
	firstRenewalPause, lastRenewalPause = 5 * time.Millisecond, 500 * time.Millisecond
)

// Leases is the Lease service without its stream. It checks the caller's permissions.
type Leases interface {
	LeaseGrant(context.Context, *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error)
	LeaseRevoke(context.Context, *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error)
	LeaseTimeToLive(context.Context, *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error)
	LeaseLeases(context.Context, *pb.LeaseLeasesRequest) (*pb.LeaseLeasesResponse, error)
	// Renew returns a reply for each lease, in order. It is nil for a lease that is being revoked.
	Renew(ctx context.Context, ids []int64) ([]*pb.LeaseKeepAliveResponse, error)
}

type leaseService struct {
	pb.UnsafeLeaseServer
	Leases
}

// LeaseKeepAlive submits as one batch the requests that arrived while the previous batch was in flight. A
// request for a lease that is being revoked is answered after the revocation, without delaying later ones.
func (s leaseService) LeaseKeepAlive(client pb.Lease_LeaseKeepAliveServer) error {
	ctx := client.Context()
	asked := make(chan int64, maxRenewals)
	var readErr error
	go func() {
		defer close(asked)
		readErr = readRenewals(client, asked)
	}()
	var later postponed
	for incoming := asked; incoming != nil || len(later.ids) > 0; {
		var ids []int64
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-later.due():
			ids = later.take()
		case id, open := <-incoming:
			if !open && readErr != nil {
				return readErr
			} else if !open {
				incoming = nil
				continue
			}
			ids = append(ids, id)
			for range len(asked) {
				ids = append(ids, <-asked)
			}
		}
		if err := s.renew(client, ids, &later); err != nil {
			return err
		}
	}
	return nil
}

func readRenewals(client pb.Lease_LeaseKeepAliveServer, asked chan<- int64) error {
	for {
		request, err := client.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case asked <- request.ID:
		case <-client.Context().Done():
			return client.Context().Err()
		}
	}
}

func (s leaseService) renew(client pb.Lease_LeaseKeepAliveServer, ids []int64, later *postponed) error {
	replies, err := s.Renew(client.Context(), ids)
	if err != nil {
		return err
	}
	for i, reply := range replies {
		if reply == nil {
			later.ids = append(later.ids, ids[i])
		} else if err := client.Send(reply); err != nil {
			return err
		}
	}
	if len(later.ids) > maxPostponed {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	return nil
}

// postponed is a stream's renewals that are still to be answered, oldest first.
type postponed struct {
	ids   []int64
	pause time.Duration
	timer <-chan time.Time
}

// due returns a channel that says when to call take. It is nil if nothing waits.
func (p *postponed) due() <-chan time.Time {
	if len(p.ids) == 0 {
		*p = postponed{}
	} else if p.timer == nil {
		p.pause = min(max(2*p.pause, firstRenewalPause), lastRenewalPause)
		p.timer = time.After(p.pause)
	}
	return p.timer
}

func (p *postponed) take() (ids []int64) {
	n := min(len(p.ids), maxRenewals)
	ids, p.ids, p.timer = p.ids[:n], p.ids[n:], nil
	return ids
}
