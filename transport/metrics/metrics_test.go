package metrics

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/codes"
)

func get(handler http.Handler, path, caller string) *httptest.ResponseRecorder {
	request, reply := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
	request.RemoteAddr = caller
	handler.ServeHTTP(reply, request)
	return reply
}

func TestCallsHaveEtcdsLabels(t *testing.T) {
	m := New()
	m.ObserveCall("/etcdserverpb.KV/Range", time.Second, codes.OK)
	m.ObserveCall("/etcdserverpb.KV/Range", time.Second, codes.OK)
	m.ObserveCall("/etcdserverpb.KV/Range", time.Second, codes.OutOfRange)
	m.ObserveCall("/etcdserverpb.Watch/Watch", time.Second, codes.Canceled)
	page := get(promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}), "/", "127.0.0.1:1").Body.String()
	for _, want := range []string{
		`grpc_server_handled_total{grpc_code="OK",grpc_method="Range",grpc_service="etcdserverpb.KV",grpc_type="unary"} 2`,
		`grpc_server_handled_total{grpc_code="OutOfRange",grpc_method="Range",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`,
		`grpc_server_handled_total{grpc_code="Canceled",grpc_method="Watch",grpc_service="etcdserverpb.Watch",grpc_type="bidi_stream"} 1`,
		`grpc_server_handling_seconds_sum{grpc_method="Range",grpc_service="etcdserverpb.KV",grpc_type="unary"} 3`,
	} {
		if !strings.Contains(page, want+"\n") {
			t.Errorf("missing %s", want)
		}
	}
}

func TestCountingASuccessfulCallAllocatesNothing(t *testing.T) {
	m := New()
	if n := testing.AllocsPerRun(100, func() { m.ObserveCall("/etcdserverpb.KV/Put", time.Millisecond, codes.OK) }); n != 0 {
		t.Errorf("%v allocations a call", n)
	}
}

func TestProfilesAreOptInAndForLoopback(t *testing.T) {
	for _, c := range []struct {
		profiling bool
		caller    string
		want      int
	}{
		{false, "127.0.0.1:1", http.StatusNotFound},
		{true, "127.0.0.1:1", http.StatusOK},
		{true, "[::1]:1", http.StatusOK},
		{true, "192.0.2.1:1", http.StatusForbidden},
	} {
		server := NewProbeServer(http.NotFoundHandler(), http.NotFoundHandler(), c.profiling, slog.New(slog.DiscardHandler))
		if got := get(server.Handler, "/debug/pprof/goroutine", c.caller).Code; got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
