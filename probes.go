package flotilla

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/singleflight"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/etcdapi"
)

// schedulerTimeout is below the timeout of the liveness probe in deploy/kubernetes.yaml.
const schedulerTimeout = 3 * time.Second

// probeChecks answers the probes' questions from a node's parts (K5).
type probeChecks struct {
	parts *Parts
	// voted keeps a node ready once it has been. Otherwise a raised replica
	// count would make every node of a split store unready at once.
	voted atomic.Bool
	// surveys keeps callers without credentials to one survey at a time.
	surveys singleflight.Group
}

func (p *Parts) checks() etcdapi.Checks {
	c := &probeChecks{parts: p}
	return etcdapi.Checks{Live: c.live, Voting: c.voting, Cluster: c.cluster, WaitingFor: p.node.waitingFor}
}

// live passes on a full disk and during a repair: a restart would only start those over.
func (c *probeChecks) live(ctx context.Context) error {
	if trouble := c.parts.Engine.Trouble(); trouble.Kind == storage.DiskHung {
		return errors.New(trouble.Reason)
	}
	ctx, cancel := context.WithTimeout(ctx, schedulerTimeout)
	defer cancel()
	if _, err := c.parts.RaftStore.Statuses(ctx); err != nil {
		return fmt.Errorf("the replicas do not answer: %w", err)
	}
	return nil
}

func (c *probeChecks) voting(context.Context) error {
	if c.voted.Load() {
		return nil
	}
	_, err, _ := c.surveys.Do("", func() (any, error) {
		return nil, health.NewCluster(c.parts.Controller.Survey(context.Background())).CheckVoting(c.parts.RaftStore.ID())
	})
	if err == nil {
		c.voted.Store(true)
	}
	return err
}

func (c *probeChecks) cluster(ctx context.Context) (alarms []pb.AlarmType, _ error) {
	for _, a := range c.parts.Controller.Alarms(ctx) {
		alarms = append(alarms, a.Alarm)
	}
	return alarms, health.CheckReads(c.parts.Health.Verdict())
}
