package health

import (
	"context"
	"log/slog"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A survey costs time for each range, so Run pauses longer when there are more ranges.
	logPause         = 3 * time.Second
	logPausePerRange = 30 * time.Millisecond
	// A lasting problem is logged again after remindOutage while writes fail, and otherwise after remindDegraded.
	remindOutage   = time.Minute
	remindDegraded = 15 * time.Minute

	// Nodes do not report at one instant, so an election or a split can look like an outage.
	// Look surveys again, for up to settleLimit, before it reports an outage.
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
func (m *Monitor) Look(ctx context.Context) *Cluster {
	for began := time.Now(); ; {
		cluster := NewCluster(m.survey(ctx))
		if !mayBeTransient(cluster.Verdict) || time.Since(began) > settleLimit || !wait.Sleep(ctx, settlePause) {
			return cluster
		}
	}
}

func mayBeTransient(v *wire.Verdict) bool {
	return len(v.Problems) > 0 && (v.Problems[0].Kind == noLeader.Name || v.Problems[0].Kind == rangeMissing.Name)
}

// Shared is Look for callers without credentials. Concurrent callers share one survey, which bounds their cost.
func (m *Monitor) Shared() *Cluster {
	cluster, _, _ := m.shared.Do("", func() (any, error) { return m.Look(context.Background()), nil })
	return cluster.(*Cluster)
}

// Run logs each problem when it has lasted for two surveys, repeats it while it lasts, and logs when no problem is left.
func (m *Monitor) Run(ctx context.Context) {
	var history problemLog
	for pause := logPause; wait.Sleep(ctx, pause); {
		cluster := m.Look(ctx)
		if ctx.Err() != nil {
			return
		}
		pause = logPause + time.Duration(len(cluster.Ranges))*logPausePerRange
		verdict := cluster.Verdict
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
	// loggedAt says when each kind of problem in the last verdict was logged, and is zero if it has not been yet.
	loggedAt map[string]time.Time
	// unresolved is true from when a problem is logged until there is none.
	unresolved bool
}

func (l *problemLog) update(v *wire.Verdict, now time.Time) (due []*wire.Problem, recovered bool) {
	remind := remindDegraded
	if !v.GetWrites() {
		remind = remindOutage
	}
	due = slicesx.Filter(v.Problems, func(p *wire.Problem) bool {
		at, lasted := l.loggedAt[p.Kind]
		return lasted && now.Sub(at) >= remind
	})
	next := map[string]time.Time{}
	for _, p := range v.Problems {
		next[p.Kind] = l.loggedAt[p.Kind]
	}
	for _, p := range due {
		next[p.Kind] = now
	}
	recovered = l.unresolved && len(v.Problems) == 0
	l.loggedAt, l.unresolved = next, len(due) > 0 || l.unresolved && !recovered
	return due, recovered
}
