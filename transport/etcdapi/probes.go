package etcdapi

import (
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
	store Store
	node  Node
}

type check struct {
	name string
	run  func(context.Context) error
}

func newProbes(store Store, node Node) http.Handler {
	p := probes{store, node}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /version", serveVersion)
	mux.HandleFunc("GET /health", p.serveHealth)
	serializable := check{"serializable_read", func(ctx context.Context) error { return p.read(ctx, false) }}
	for path, checks := range map[string][]check{
		"/livez": {serializable},
		"/readyz": {
			{"data_corruption", p.checkCorruption},
			serializable,
			{"linearizable_read", func(ctx context.Context) error { return p.read(ctx, true) }},
			// Every node serves every key, whatever its replicas' roles.
			{"non_learner", func(context.Context) error { return nil }},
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
	for _, alarm := range localAlarms(ctx, p.store, p.node) {
		if !slices.Contains(excluded, alarm.Alarm.String()) {
			return "ALARM " + alarm.Alarm.String()
		}
	}
	if linearizable && !hasLeader(p.store) {
		return "RAFT NO LEADER"
	}
	if err := p.read(ctx, linearizable); err != nil {
		return "RANGE ERROR:" + statusOf(err).Message()
	}
	return ""
}

func (p probes) read(ctx context.Context, linearizable bool) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if linearizable {
		if err := p.store.WaitOpen(ctx); err != nil {
			return fmt.Errorf("the cluster is still forming: %w", err)
		}
	}
	_, _, err := p.store.Revision(ctx, linearizable)
	return err
}

func (p probes) checkCorruption(ctx context.Context) error {
	for _, alarm := range localAlarms(ctx, p.store, p.node) {
		if alarm.Alarm == pb.AlarmType_CORRUPT {
			return errors.New("alarm activated: CORRUPT")
		}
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
			if err := c.run(r.Context()); err != nil {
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
