package controller

import (
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// reportTimeout is for a node whose link is up but whose replicas are stuck.
	reportTimeout = 2 * time.Second
	// alarmTimeout is shorter, because health checks ask for alarms.
	alarmTimeout = 300 * time.Millisecond
	// accessTimeout leaves time for a login within the 2 s that etcdctl allows.
	accessTimeout = 600 * time.Millisecond
)

// survey returns the reports of those stores that answer, in the order given.
func (s *Controller) survey(ctx context.Context, stores []wire.StoreID, req *wire.ReportRequest) []*wire.NodeReport {
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	reports := make([]*wire.NodeReport, len(stores))
	var calls sync.WaitGroup
	for i, store := range stores {
		calls.Go(func() {
			if report, err := s.reportOf(ctx, store, req); err == nil {
				reports[i] = report
			}
		})
	}
	calls.Wait()
	return slices.DeleteFunc(reports, func(r *wire.NodeReport) bool { return r == nil })
}

// surveyInDetail asks every node for all that it can report.
func (s *Controller) surveyInDetail(ctx context.Context) []*wire.NodeReport {
	return s.survey(ctx, s.everyone(), &wire.ReportRequest{AllRanges: true, Detail: true})
}

// everyone lists this store and all that it knows.
func (s *Controller) everyone() []wire.StoreID { return append(s.opts.Peers.Stores(), s.id) }

// inspect returns one range as these stores see it, or nil, with their reports.
func (s *Controller) inspect(ctx context.Context, id wire.RangeID, stores []wire.StoreID) (*placement.Range, []*wire.NodeReport) {
	reports := s.survey(ctx, stores, &wire.ReportRequest{RangeId: uint64(id)})
	if ranges := placement.Ranges(reports, nil); len(ranges) > 0 {
		return ranges[0], reports
	}
	return nil, reports
}

func (s *Controller) reportOf(ctx context.Context, store wire.StoreID, req *wire.ReportRequest) (*wire.NodeReport, error) {
	if store == s.id {
		return s.Report(ctx, req)
	}
	client, err := s.opts.Peers.Placement(store)
	if err != nil {
		return nil, err
	}
	report, err := client.Report(ctx, req)
	// This node refuses writes until its link too has told it that the store has room (H1).
	if full, _ := s.opts.Peers.Room(store); full && err == nil && req.Detail && !slices.Contains(report.Alarms, pb.AlarmType_NOSPACE) {
		report.Alarms = append(report.Alarms, pb.AlarmType_NOSPACE)
	}
	return report, err
}

func (s *Controller) order(ctx context.Context, store wire.StoreID, order *wire.PlacementOrder) error {
	if store == s.id {
		return s.HandleOrder(ctx, order)
	}
	client, err := s.opts.Peers.Placement(store)
	if err != nil {
		return err
	}
	_, err = client.Order(ctx, order)
	return err
}

// Alarms returns the alarms that nodes have raised by themselves, from those that answer promptly.
func (s *Controller) Alarms(ctx context.Context) []*pb.AlarmMember {
	ctx, cancel := context.WithTimeout(ctx, alarmTimeout)
	defer cancel()
	var alarms []*pb.AlarmMember
	for _, report := range s.survey(ctx, s.everyone(), &wire.ReportRequest{}) {
		for _, alarm := range report.Alarms {
			alarms = append(alarms, &pb.AlarmMember{MemberID: report.StoreId, Alarm: alarm})
		}
	}
	return alarms
}

// NewestAccess returns the newest copy of the users and roles among the nodes that answer promptly, or nil (K3).
func (s *Controller) NewestAccess(ctx context.Context) (newest *wire.Access) {
	ctx, cancel := context.WithTimeout(ctx, accessTimeout)
	defer cancel()
	for _, report := range s.survey(ctx, s.everyone(), &wire.ReportRequest{Access: true}) {
		newest = newerAccess(newest, report.Access)
	}
	return newest
}

// NodeAhead names a node that answers and has a newer copy of the whole store than this one, or returns "".
func (s *Controller) NodeAhead(ctx context.Context) string {
	reports := s.surveyInDetail(ctx)
	return placement.Ahead(reports, s.id).GetDetail().GetMember().GetName()
}

// newerAccess takes records that may be nil.
func newerAccess(a, b *wire.Access) *wire.Access {
	if b.GetEpoch() > a.GetEpoch() {
		return b
	}
	return a
}

// Survey returns the full report of every node that answers, and the ranges that
// they add up to. It needs no quorum.
func (s *Controller) Survey(ctx context.Context) ([]*wire.NodeReport, []*placement.Range) {
	reports := s.surveyInDetail(ctx)
	ranges := placement.Ranges(reports, nil)
	if !placement.Whole(ranges) {
		ctx, cancel := context.WithTimeout(ctx, reportTimeout)
		defer cancel()
		if directory, err := s.opts.Keyspace.Directory(ctx); err == nil {
			ranges = placement.Ranges(reports, directory)
		}
	}
	return reports, ranges
}
