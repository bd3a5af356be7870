package differential

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestGateway(t *testing.T) {
	scenario(t, func(p *pair) {
		p.gateway, p.leases = true, leaseIDs
		p.repeat(200, func() { p.do(p.kvOrLeaseRequest()) })
		deleteAtCompactionPoint(p)
		p.replay(&pb.WatchCreateRequest{Key: []byte("a"), StartRevision: 1}, 1)
		p.attempt(&pb.StatusRequest{}, &pb.MemberListRequest{}, &pb.AlarmRequest{}, &pb.HashKVRequest{})
		p.do(del("\x00", "\x00"))
		locks(p)
		elections(p)

		p.enableAuth()
		p.logIn("root", "wrong")
		p.tokens["forger"] = both[string]{"forged.1", "forged.1"}
		for _, user := range []string{"root", "", "forger"} {
			p.as(user, func() {
				p.do(put("a/1", user, 0), get("a/1", ""), &pb.AuthUserListRequest{}, &pb.LeaseKeepAliveRequest{ID: first})
				p.replay(&pb.WatchCreateRequest{Key: []byte("a")}, 0)
			})
		}
	})
}

// TestHTTP sends what people and scripts type, and compares the text that comes back.
func TestHTTP(t *testing.T) {
	t.Parallel()
	p := newPair(t, false)
	for _, line := range []string{
		`GET /health`,
		`GET /health?serializable=true`,
		`GET /health?exclude=NOSPACE`,
		`GET /livez`,
		`GET /livez?verbose`,
		`GET /livez/serializable_read`,
		`GET /readyz`,
		`GET /readyz?verbose`,
		`GET /readyz?verbose&exclude=non_learner`,
		`GET /readyz/linearizable_read`,
		`GET /version`,
		`POST /v3/kv/put {"key":"YQ==","value":"MQ==","unknown":1}`,
		`POST /v3beta/kv/put {"key":"YQ==","value":"Mg==","prevKv":true}`,
		`POST /v3/kv/range {"key":"YQ==","revision":2,"limit":"1","sort_order":"DESCEND","sort_target":3}`,
		`POST /v3/kv/range {"key":"YQ","range_end":null}`,
		`POST /v3/kv/range`,
		`POST /v3/kv/txn {"compare":[{"key":"YQ==","target":"MOD","mod_revision":3}],"success":[{"request_delete_range":{"key":"YQ=="}}]}`,
		`POST /v3/lease/grant {"ID":7,"TTL":3600}`,
		`POST /v3/lease/keepalive {"ID":"7"}`,
		`POST /v3/lease/keepalive {"ID":"8"}`,
		`POST /v3/kv/lease/leases {}`,
		`POST /v3/kv/lease/revoke {"ID":7}`,
		`POST /v3/kv/lease/revoke {"ID":7}`,
		`POST /v3/kv/lease/timetolive {"ID":7}`,
	} {
		routes := p.routes()
		p.catchUp(routes.got.node)
		p.wantSame(line, p.fetch(routes.want, line), p.fetch(routes.got, line))
	}

	// The wording of these refusals is a library's, so only the status counts.
	for _, line := range []string{
		`POST /health`,
		`POST /version`,
		`GET /nowhere`,
		`GET /readyz/nothing`,
		`GET /v3/kv/range`,
		`POST /v3/kv/nothing {}`,
		`POST /v3/kv/put {"key":`,
		`POST /v3/kv/put {"key":"not base64!"}`,
		`POST /v3/kv/range {"key":"YQ==","limit":"many"}`,
	} {
		routes := p.routes()
		p.wantSame(line, p.fetch(routes.want, line)[:len("200")], p.fetch(routes.got, line)[:len("200")])
	}
}

var (
	identities   = regexp.MustCompile(`("(cluster_id|member_id|raft_term)":)"\d+"`)
	patchVersion = regexp.MustCompile(`("\d+\.\d+\.)\d+"`)
	jsonSpacing  = regexp.MustCompile(`([,:]) +`)
)

// fetch sends "VERB PATH BODY" and returns the status, the content type and the sorted lines of the reply.
func (p *pair) fetch(r route, line string) string {
	p.Helper()
	ctx, cancel := context.WithTimeout(p.Context(), must.Timeout)
	defer cancel()
	verb, rest, _ := strings.Cut(line, " ")
	path, body, _ := strings.Cut(rest, " ")
	response, err := r.http(ctx, verb, path, []byte(body))
	if err != nil {
		p.Fatalf("%s: %v", line, err)
	}
	defer func() { _ = response.Body.Close() }()
	reply, err := io.ReadAll(response.Body)
	if err != nil {
		p.Fatalf("%s: %v", line, err)
	}
	text := jsonSpacing.ReplaceAllString(string(reply), "$1")
	text = identities.ReplaceAllString(text, `$1"ID"`)
	text = patchVersion.ReplaceAllString(text, `${1}N"`)
	contentType := ""
	if verb == http.MethodPost {
		contentType = response.Header.Get("Content-Type")
	}
	lines := slices.Sorted(strings.Lines(text)) // checks are listed in no fixed order
	return fmt.Sprintf("%d %s\n%s", response.StatusCode, contentType, strings.Join(lines, ""))
}
