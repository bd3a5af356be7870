package etcdapi

import (
	"bufio"
	"io"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestGatewayCalls(t *testing.T) {
	w := serve(t, &fakeNode{}, Options{}).web(1)
	w.want("POST", "/v3beta/kv/put", `{"key":"aw==","lease":"5","unknown":1}`, 200, `{"header":{"revision":"2"}}`)
	w.want("POST", "/v3/kv/put", ``, 400, `{"code":3,"message":"etcdserver: key is not provided"}`)
	w.want("POST", "/v3/kv/put", `{"key":`, 400, `"code":3`)
	w.want("POST", "/v3/kv/nothing", `{}`, 404, `{"code":5,"message":"Not Found"}`)
	w.want("GET", "/v3/kv/range", ``, 501, `"code":12`)
	w.want("POST", "/v3/election/resign", `{}`, 500, `field must be provided`)
	w.want("POST", "/v3/lock/unlock", `{}`, 500, `key is not provided`)
	w.want("POST", "/v3/kv/put", `{"key":"`+strings.Repeat("A", maxJSONBytes)+`"}`, 429, "larger than")
	w.header.Set("Origin", "http://example.test")
	w.want("POST", "/v3/kv/put", `{"key":"aw=="}`, 403, "web pages")
}

func TestGatewayRoutesFollowTheSchema(t *testing.T) {
	if got := strings.Join(routesOf("etcdserverpb.Lease", "LeaseRevoke"), " "); got != "lease/revoke kv/lease/revoke" {
		t.Errorf("LeaseRevoke is at %q", got)
	}
	if got := routesOf("etcdserverpb.KV", "RangeStream"); got != nil {
		t.Errorf("RangeStream is at %q", got)
	}
}

func TestGatewayStreams(t *testing.T) {
	p := serve(t, &fakeNode{}, Options{})
	for _, version := range []int{1, 2} {
		w := p.web(version)
		w.want("POST", "/v3/lease/keepalive", `{"ID":1} {"ID":"2"}`, 200, `{"result":{"ID":"1"}}`+"\n"+`{"result":{"ID":"2"}}`+"\n")
		w.want("POST", "/v3/lease/keepalive", `{"ID":`, 400, `{"error":{"code":3`)
		w.want("POST", "/v3/watch", `{"x":"`+strings.Repeat("A", maxJSONBytes), 429, "larger than")

		code, refusal := p.web(version).open("POST", "/v3/watch", io.MultiReader(strings.NewReader(`{"x":"`+strings.Repeat("A", maxJSONBytes-6))))
		if refusal.Close(); code != 429 {
			t.Errorf("HTTP/%d: a long message in a body of unknown length got %d", version, code)
		}

		// Requests and replies take turns, and the watch outlives the body.
		body, requests := io.Pipe()
		go func() { _, _ = io.WriteString(requests, `{"create_request":{"key":"aw==","start_revision":1}}`) }()
		_, replies := w.open("POST", "/v3/watch", body)
		lines := bufio.NewReader(replies)
		wantLine := func(want string) {
			t.Helper()
			if got := squeeze(must.Get(lines.ReadString('\n'))); got != `{"result":{"header":{"revision":"2"},`+want+"}}\n" {
				t.Errorf("HTTP/%d: got %s, want %s", version, got, want)
			}
		}
		wantLine(`"created":true`)
		wantLine(`"events":[{"kv":{"key":"aw==","mod_revision":"2","version":"1"}}]`)
		must.Get(io.WriteString(requests, `{"progress_request":{}}`))
		requests.Close()
		wantLine(`"watch_id":"-1"`)
		replies.Close()
		must.Await(t, "the watch has ended", func() bool { return p.WatchStats().Streams == 0 })
	}
}
