package api_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/wire"
)

func getPage(t *testing.T, c *testcluster.Cluster, user, password string) (code int, body string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+c.Nodes[0].Config.Client.Listen+"/status", nil)
	must.Succeed(t, err)
	if user != "" {
		request.SetBasicAuth(user, password)
	}
	response, err := c.HTTPClient().Do(request)
	must.Succeed(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	must.Succeed(t, err)
	return response.StatusCode, string(page)
}

// callEverything returns the error of each method, by name.
func callEverything(ctx context.Context, client *clientv3.Client) map[string]error {
	service, errs := wire.NewAdminClient(client.ActiveConnection()), map[string]error{}
	_, errs["Status"] = service.Status(ctx, &wire.ClusterStatusRequest{})
	_, errs["Split"] = service.Split(ctx, &wire.BoundaryRequest{Key: []byte("k")})
	_, errs["Merge"] = service.Merge(ctx, &wire.BoundaryRequest{Key: []byte("k")})
	_, errs["Move"] = service.Move(ctx, &wire.MoveRequest{RangeId: 1, From: "n1", To: "n2"})
	_, errs["PlanRecovery"] = service.PlanRecovery(ctx, &wire.ClusterStatusRequest{})
	_, errs["Recover"] = service.Recover(ctx, &wire.RecoveryPlan{})
	stream, err := service.Verify(ctx, &wire.VerifyRequest{})
	if err == nil {
		_, err = stream.Recv()
	}
	errs["Verify"] = err
	return errs
}

func TestEverythingNeedsRoot(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 2, Configure: func(c *config.Config) { c.Ranges.Replicas = 1 }})
		ctx, anonymous := t.Context(), c.Client()
		if code, _ := getPage(t, c, "somebody", "anything"); code != http.StatusOK {
			t.Errorf("page with auth off: %d", code)
		}
		must.Get(anonymous.UserAdd(ctx, "root", "secret"))
		must.Get(anonymous.UserGrantRole(ctx, "root", "root"))
		must.Get(anonymous.UserAdd(ctx, "guest", "secret"))
		must.Get(anonymous.AuthEnable(ctx))
		as := func(user string) *clientv3.Client {
			cfg := c.ClientConfig()
			cfg.Username, cfg.Password = user, "secret"
			return c.Connect(cfg)
		}

		for client, want := range map[*clientv3.Client]string{anonymous: "user name is empty", as("guest"): "permission denied"} {
			errs := callEverything(ctx, client)
			if methods := len(wire.Admin_ServiceDesc.Methods) + len(wire.Admin_ServiceDesc.Streams); len(errs) != methods {
				t.Fatalf("%d of %d methods are tested", len(errs), methods)
			}
			for method, err := range errs {
				if err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("%s: got %v, want %q", method, err, want)
				}
			}
		}
		for method, err := range callEverything(ctx, as("root")) {
			// The move may be from the wrong node, and there is nothing to recover.
			if err != nil && status.Code(err) != codes.FailedPrecondition {
				t.Errorf("%s as root: %v", method, err)
			}
		}

		for _, login := range [][2]string{{}, {"guest", "secret"}, {"root", "wrong"}} {
			if code, body := getPage(t, c, login[0], login[1]); code != http.StatusUnauthorized || strings.Contains(body, "n1") {
				t.Errorf("page as %q: %d %s", login, code, body)
			}
		}
		if code, body := getPage(t, c, "root", "secret"); code != http.StatusOK || !strings.Contains(body, "</html>") {
			t.Errorf("page as root: %d %s", code, body)
		}
	})
}

func TestBoundariesAreCheckedAndShownAsText(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		service := wire.NewAdminClient(c.Client().ActiveConnection())
		for _, size := range []int{0, 4097} {
			if _, err := service.Split(t.Context(), &wire.BoundaryRequest{Key: make([]byte, size)}); err == nil {
				t.Errorf("split at a key of %d bytes", size)
			}
		}
		must.Get(service.Split(t.Context(), &wire.BoundaryRequest{Key: []byte("<b>\x00")}))
		if _, body := getPage(t, c, "", ""); !strings.Contains(body, `&lt;b&gt;\x00`) {
			t.Errorf("the key is not shown as text in %s", body)
		}
	})
}

func TestQuoteKey(t *testing.T) {
	for key, want := range map[string]string{
		"":                      `""`,
		"/café/1":               `"/café/1"`,
		"\x1b[2J\n\xff\u202e":   `"\x1b[2J\n\xff\u202e"`,
		strings.Repeat("k", 65): `"` + strings.Repeat("k", 64) + `"…`,
	} {
		if got := admin.QuoteKey([]byte(key)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
