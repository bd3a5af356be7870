package etcdapi

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// maxRenewals is how many of one stream's renewals are read ahead, and sent on together.
const maxRenewals = 1024

// Leases is the Lease service without its stream. It checks the caller's permissions.
type Leases interface {
	LeaseGrant(context.Context, *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error)
	LeaseRevoke(context.Context, *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error)
	LeaseTimeToLive(context.Context, *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error)
	LeaseLeases(context.Context, *pb.LeaseLeasesRequest) (*pb.LeaseLeasesResponse, error)
	// Renew answers for each lease, in order.
	Renew(ctx context.Context, ids []int64) ([]*pb.LeaseKeepAliveResponse, error)
}

type leaseService struct {
	pb.UnsafeLeaseServer
	Leases
}

// LeaseKeepAlive renews together the requests that arrived during the last renewal.
func (s leaseService) LeaseKeepAlive(client pb.Lease_LeaseKeepAliveServer) error {
	ctx := client.Context()
	asked := make(chan int64, maxRenewals)
	var readErr error
	go func() {
		defer close(asked)
		readErr = readRenewals(client, asked)
	}()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case id, open := <-asked:
			if !open {
				return readErr
			}
			ids := []int64{id}
			for range len(asked) {
				ids = append(ids, <-asked)
			}
			if err := s.renew(client, ids); err != nil {
				return err
			}
		}
	}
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

func (s leaseService) renew(client pb.Lease_LeaseKeepAliveServer, ids []int64) error {
	replies, err := s.Renew(client.Context(), ids)
	if err != nil {
		return err
	}
	for _, reply := range replies {
		if err := client.Send(reply); err != nil {
			return err
		}
	}
	return nil
}
