package controller

import (
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// reportTimeout bounds the wait for a node that is connected but stuck.
	reportTimeout = 2 * time.Second
	// alarmTimeout is short, because health checks wait for the alarms.
	alarmTimeout = 300 * time.Millisecond
	// accessTimeout leaves time for a login within the 2 s that etcdctl allows.
	accessTimeout = 600 * time.Millisecond
)

// Surveyor calls the agents of all nodes, this one included. None of its methods needs a quorum.
type Surveyor struct {
	self     wire.StoreID
	agent    *Agent
	peers    Peers
	keyspace *keyspace.Keyspace
}

// reports returns the reports of those stores that answer in time, in the order given.
func (s *Surveyor) reports(ctx context.Context, timeout time.Duration, stores []wire.StoreID, req *wire.ReportRequest) []*wire.NodeReport {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reports := make([]*wire.NodeReport, len(stores))
	var calls sync.WaitGroup
	for i, store := range stores {
		calls.Go(func() { reports[i], _ = s.reportOf(ctx, store, req) }) // A failure leaves nil.
	}
	calls.Wait()
	return slices.DeleteFunc(reports, func(r *wire.NodeReport) bool { return r == nil })
}

func (s *Surveyor) detailedReports(ctx context.Context) []*wire.NodeReport {
	return s.reports(ctx, reportTimeout, s.allStores(), &wire.ReportRequest{AllRanges: true, Detail: true})
}

// allStores lists this store and all its known peers, reachable or not.
func (s *Surveyor) allStores() []wire.StoreID { return append(s.peers.Stores(), s.self) }

// inspectRange returns one range as these stores see it, or nil, with their reports.
func (s *Surveyor) inspectRange(ctx context.Context, id wire.RangeID, stores []wire.StoreID) (*placement.Range, []*wire.NodeReport) {
	reports := s.reports(ctx, reportTimeout, stores, &wire.ReportRequest{RangeId: uint64(id)})
	if ranges := placement.Ranges(reports, nil); len(ranges) > 0 {
		return ranges[0], reports
	}
	return nil, reports
}

func (s *Surveyor) reportOf(ctx context.Context, store wire.StoreID, req *wire.ReportRequest) (*wire.NodeReport, error) {
	if store == s.self {
		return s.agent.Report(ctx, req)
	}
	client, err := s.peers.Placement(store)
	if err != nil {
		return nil, err
	}
	report, err := client.Report(ctx, req)
	// This node refuses writes until the peer's link, which may lag the report, says that the peer has room again.
	// Keep the alarm until then, so that the verdict matches what clients see (H1).
	if full, _ := s.peers.Room(store); full && err == nil && req.Detail && !slices.Contains(report.Alarms, pb.AlarmType_NOSPACE) {
		report.Alarms = append(report.Alarms, pb.AlarmType_NOSPACE)
	}
	return report, err
}

func (s *Surveyor) sendOrder(ctx context.Context, store wire.StoreID, order *wire.PlacementOrder) error {
	if store == s.self {
		_, err := s.agent.Order(ctx, order)
		return err
	}
	client, err := s.peers.Placement(store)
	if err != nil {
		return err
	}
	_, err = client.Order(ctx, order)
	return err
}

// Alarms returns the alarms raised by the nodes that answer promptly.
func (s *Surveyor) Alarms(ctx context.Context) (alarms []*pb.AlarmMember) {
	for _, report := range s.reports(ctx, alarmTimeout, s.allStores(), &wire.ReportRequest{}) {
		for _, alarm := range report.Alarms {
			alarms = append(alarms, &pb.AlarmMember{MemberID: report.StoreId, Alarm: alarm})
		}
	}
	return alarms
}

// NewestAccess returns the newest copy of the users and roles among the nodes that answer promptly, or nil (K3).
func (s *Surveyor) NewestAccess(ctx context.Context) (newest *wire.Access) {
	for _, report := range s.reports(ctx, accessTimeout, s.allStores(), &wire.ReportRequest{Access: true}) {
		newest = newerAccess(newest, report.Access)
	}
	return newest
}

// NodeAhead names a node that answers and has a newer copy of the whole store than this one, or returns "".
func (s *Surveyor) NodeAhead(ctx context.Context) string {
	return placement.Ahead(s.detailedReports(ctx), s.self).GetDetail().GetMember().GetName()
}

// newerAccess returns the newer of two records. Either may be nil.
func newerAccess(a, b *wire.Access) *wire.Access {
	if b.GetEpoch() > a.GetEpoch() {
		return b
	}
	return a
}

// Survey returns the full report of every node that answers, and the ranges that they describe.
func (s *Surveyor) Survey(ctx context.Context) ([]*wire.NodeReport, []*placement.Range) {
	reports := s.detailedReports(ctx)
	ranges := placement.Ranges(reports, nil)
	if !placement.Whole(ranges) {
		ctx, cancel := context.WithTimeout(ctx, reportTimeout)
		defer cancel()
		if directory, err := s.keyspace.Directory(ctx); err == nil {
			ranges = placement.Ranges(reports, directory)
		}
	}
	return reports, ranges
}
