package etcdapi

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// The version of etcd whose API this is. Clients turn features on by it, and
// some parse it as three plain numbers.
const (
	etcdVersion      = "3.7.4"
	etcdMinorVersion = "3.7.0"
)

const probeTimeout = 7 * time.Second

// probes answer load balancers and orchestrators. They need no credentials, and show no data.
type probes struct {
	store  Keyspace
	node   Node
	checks Checks
	state  func() JoinState
	// refusal says why a CutOff node does not serve.
	refusal func() error
}

// Checks are what the probes test besides a read. A nil check passes.
type Checks struct {
	// Live fails if the node is stuck, so that a restart may help.
	Live func(context.Context) error
	// Voting fails until the replicas that the node is meant to hold are voters (K5).
	Voting func(context.Context) error
	// Cluster returns the alarms that nodes have raised by themselves, and fails if a range does not serve.
	Cluster func(context.Context) ([]pb.AlarmType, error)
	// WaitingFor says why the node is in the state Waiting.
	WaitingFor func() string
}

// WaitingPages returns the probes of a node in the state Waiting, which need no store.
func WaitingPages(checks Checks) *http.ServeMux {
	return probes{checks: checks, state: func() JoinState { return Waiting }}.routes()
}

type check struct {
	name string
	run  func(context.Context) error
}

func (p probes) routes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /version", serveVersion)
	mux.HandleFunc("GET /health", p.serveHealth)
	for path, checks := range map[string][]check{
		// The name is etcd's, but this check makes no read, which would fail on a live node that is waiting to join.
		"/livez": {{"serializable_read", p.checks.Live}},
		"/readyz": {
			{"data_corruption", p.checkCorruption},
			{"serializable_read", func(ctx context.Context) error { return p.read(ctx, false) }},
			{"linearizable_read", func(ctx context.Context) error { return p.read(ctx, true) }},
			{"non_learner", p.checkVoting},
		},
	} {
		mux.Handle("GET "+path, serveChecks(checks))
		for _, c := range checks {
			mux.Handle("GET "+path+"/"+c.name, serveChecks([]check{c}))
		}
	}
	return mux
}

func serveVersion(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"etcdserver":%q,"etcdcluster":%q,"storage":%q}`, etcdVersion, etcdMinorVersion, etcdMinorVersion)
}

func (p probes) serveHealth(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	reason := p.whyUnhealthy(r.Context(), query["exclude"], query.Get("serializable") != "true")
	w.Header().Set("Content-Type", "application/json")
	if reason != "" {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	// Strings always encode, and a client that has left cannot be told.
	text, _ := json.Marshal(map[string]string{"health": fmt.Sprint(reason == ""), "reason": reason})
	_, _ = w.Write(text)
}

func (p probes) whyUnhealthy(ctx context.Context, excluded []string, linearizable bool) string {
	if err := p.checkWaiting(); err != nil {
		return err.Error()
	}
	var alarms []pb.AlarmType
	var unserved error
	if linearizable && p.checks.Cluster != nil {
		alarms, unserved = p.checks.Cluster(ctx)
	}
	for _, alarm := range localAlarms(ctx, p.store, p.node) {
		alarms = append(alarms, alarm.Alarm)
	}
	for _, alarm := range alarms {
		if !slices.Contains(excluded, alarm.String()) {
			return "ALARM " + alarm.String()
		}
	}
	if linearizable && !p.store.HasLeader() {
		return "RAFT NO LEADER"
	}
	if err := cmp.Or(p.read(ctx, linearizable), unserved); err != nil {
		return "RANGE ERROR:" + statusOf(err).Message()
	}
	return ""
}

func (p probes) checkWaiting() error {
	if p.state() == Waiting {
		return errors.New("waiting to join: " + p.checks.WaitingFor())
	}
	return nil
}

func (p probes) checkVoting(ctx context.Context) error {
	if err := p.checkWaiting(); err != nil || p.checks.Voting == nil {
		return err
	}
	return p.checks.Voting(ctx)
}

func (p probes) read(ctx context.Context, linearizable bool) error {
	if err := p.checkWaiting(); err != nil {
		return err
	}
	if linearizable && p.state() == CutOff {
		return p.refusal()
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	_, _, err := p.store.Revision(ctx, linearizable)
	return err
}

func (p probes) checkCorruption(ctx context.Context) error {
	corrupt := func(alarm *pb.AlarmMember) bool { return alarm.Alarm == pb.AlarmType_CORRUPT }
	if p.state() != Waiting && slices.ContainsFunc(localAlarms(ctx, p.store, p.node), corrupt) {
		return errors.New("alarm activated: CORRUPT")
	}
	return nil
}

func serveChecks(checks []check) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		var report strings.Builder
		failed := false
		for _, c := range checks {
			if slices.Contains(query["exclude"], c.name) {
				continue
			}
			var err error
			if c.run != nil {
				err = c.run(r.Context())
			}
			if err != nil {
				failed = true
				fmt.Fprintf(&report, "[-]%s failed: %s\n", c.name, statusOf(err).Message())
			} else {
				fmt.Fprintf(&report, "[+]%s ok\n", c.name)
			}
		}
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		switch {
		case failed:
			http.Error(w, report.String(), http.StatusServiceUnavailable)
		case query.Has("verbose"):
			fmt.Fprint(w, report.String(), "ok\n")
		default:
			fmt.Fprint(w, "ok\n")
		}
	}
}
