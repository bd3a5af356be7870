package health

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A survey costs time for each range, so the log's surveys are spaced by the number of ranges.
	logPause         = 3 * time.Second
	logPausePerRange = 30 * time.Millisecond
	// A problem is logged again after this long: soon if requests fail, and otherwise seldom.
	remindOutage   = time.Minute
	remindDegraded = 15 * time.Minute

	// Nodes do not report at one instant, so an election or a split can look like an outage.
	// Look surveys again, for up to settleLimit, before it calls one that.
	settleLimit = 500 * time.Millisecond
	settlePause = 50 * time.Millisecond
)

// Monitor gathers the facts for one node's verdicts.
type Monitor struct {
	survey func(context.Context) ([]*wire.NodeReport, []*placement.Range)
	log    *slog.Logger
	shared singleflight.Group
}

// NewMonitor takes a function that returns detailed reports within a few seconds, and the ranges that they add up to.
func NewMonitor(survey func(context.Context) ([]*wire.NodeReport, []*placement.Range), log *slog.Logger) *Monitor {
	return &Monitor{survey: survey, log: log}
}

// Look surveys the cluster and judges it. It wakes no range.
func (m *Monitor) Look(ctx context.Context) (*Cluster, *wire.Verdict) {
	for began := time.Now(); ; {
		cluster := NewCluster(m.survey(ctx))
		verdict := Judge(cluster)
		if !mayPass(verdict) || time.Since(began) > settleLimit || !wait.Sleep(ctx, settlePause) {
			return cluster, verdict
		}
	}
}

func mayPass(v *wire.Verdict) bool {
	return len(v.Problems) > 0 && (v.Problems[0].Kind == noLeader.Name || v.Problems[0].Kind == rangeMissing.Name)
}

// Verdict is Look for callers that need no credentials. However many they are, one survey at a time serves them.
func (m *Monitor) Verdict() *wire.Verdict {
	verdict, _, _ := m.shared.Do("", func() (any, error) {
		_, verdict := m.Look(context.Background())
		return verdict, nil
	})
	return verdict.(*wire.Verdict)
}

// Run logs each problem when it has lasted for two surveys, again while it lasts, and the end of the last one.
func (m *Monitor) Run(ctx context.Context) {
	var history problemLog
	for pause := logPause; wait.Sleep(ctx, pause); {
		cluster, verdict := m.Look(ctx)
		if ctx.Err() != nil {
			return
		}
		pause = logPause + time.Duration(len(cluster.Ranges))*logPausePerRange
		due, recovered := history.update(verdict, time.Now())
		if recovered {
			m.log.Info(verdict.State + ": " + Summary(verdict))
		}
		level := slog.LevelWarn
		if !verdict.GetWrites() {
			level = slog.LevelError
		}
		for _, p := range due {
			m.log.Log(ctx, level, verdict.State+": "+Summary(verdict), "problem", p.Kind, "cause", p.Cause, "effect", p.Effect, "remedy", p.Remedy)
		}
	}
}

// problemLog decides when problems are logged.
type problemLog struct {
	// loggedAt has the kinds in the last verdict, with a zero time for those not logged yet.
	loggedAt map[string]time.Time
	// troubled is true from when a problem is logged until there is none.
	troubled bool
}

func (l *problemLog) update(v *wire.Verdict, now time.Time) (due []*wire.Problem, recovered bool) {
	remind := remindDegraded
	if !v.GetWrites() {
		remind = remindOutage
	}
	due = slices.DeleteFunc(slices.Clone(v.Problems), func(p *wire.Problem) bool {
		at, lasted := l.loggedAt[p.Kind]
		return !lasted || now.Sub(at) < remind
	})
	next := map[string]time.Time{}
	for _, p := range v.Problems {
		next[p.Kind] = l.loggedAt[p.Kind]
	}
	for _, p := range due {
		next[p.Kind] = now
	}
	recovered = l.troubled && len(v.Problems) == 0
	l.loggedAt, l.troubled = next, len(due) > 0 || l.troubled && !recovered
	return due, recovered
}
