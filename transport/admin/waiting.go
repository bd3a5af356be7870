package admin

import (
	"net/http"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/flotilla-kv/flotilla/wire"
)

// WaitingPath serves the ClusterStatus, as JSON, of a node that takes no gRPC connections. On other nodes it is not found.
const WaitingPath = "/status/waiting"

// RegisterWaiting adds the status of a node that has not joined (K5). Such a node has no
// permissions to check a caller against, so the status holds nothing but its verdict.
func RegisterWaiting(pages *http.ServeMux, verdict func() *wire.Verdict) {
	status := func() *wire.ClusterStatus {
		v := verdict()
		return &wire.ClusterStatus{Verdict: v, Problems: []string{v.Problems[0].Cause}}
	}
	pages.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		setSecurityHeaders(w.Header())
		writePage(w, status())
	})
	pages.HandleFunc("GET "+WaitingPath, func(w http.ResponseWriter, _ *http.Request) {
		text, err := protojson.Marshal(status())
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		setSecurityHeaders(w.Header())
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(text) // It fails only if the caller has gone.
	})
}
