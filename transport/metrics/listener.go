package metrics

import (
	"log/slog"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"time"
)

// NewProbeServer returns the server for metrics.listen, which asks for no
// credentials. Profiles show a process's insides and slow it down, so with
// profiling on they still go to loopback callers only.
func NewProbeServer(probes, metrics http.Handler, profiling bool, log *slog.Logger) *http.Server {
	mux := http.NewServeMux()
	mux.Handle("/", probes)
	mux.Handle("GET /metrics", metrics)
	if profiling {
		mux.Handle("/debug/pprof/", loopbackOnly(pprof.Index))
		mux.Handle("/debug/pprof/profile", loopbackOnly(pprof.Profile))
		mux.Handle("/debug/pprof/trace", loopbackOnly(pprof.Trace))
	}
	return &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}

func loopbackOnly(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if caller, err := netip.ParseAddrPort(r.RemoteAddr); err != nil || !caller.Addr().IsLoopback() {
			http.Error(w, "profiles are served to loopback callers only", http.StatusForbidden)
			return
		}
		serve(w, r)
	}
}
