//go:build clients

package clients

import (
	"flag"
	"fmt"
	"html"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

var screenshot = flag.String("screenshot", "", "save a picture of the status page as this PNG `file`")

func TestStatusPageInChromium(t *testing.T) {
	chromium := need(t, "chromium", "apt-get install chromium")
	c := cluster.Start(t, cluster.Options{Nodes: 4})
	c.Split("/registry/events/", "/registry/leases/", "/registry/pods/", "/registry/secrets/")
	client, ctx := c.Client(), t.Context()
	for kind, keys := range map[string]int{"configmaps": 30, "events": 80, "leases": 20, "pods": 120, "secrets": 50} {
		for i := range keys {
			_, err := client.Put(ctx, fmt.Sprintf("/registry/%s/%d", kind, i), strings.Repeat("v", 8<<10))
			must.Succeed(t, err)
		}
	}
	browser := program{t, []string{
		chromium, "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--disable-component-update",
		"--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--user-data-dir=" + cluster.Dir(t, "chromium"),
	}}
	url := c.Nodes[0].URL("/status")
	browser.eventually("<title>Flotilla: serving</title>", "--dump-dom", url)
	if *screenshot != "" {
		browser.want("", "--screenshot="+*screenshot, "--window-size=1180,1000", "--hide-scrollbars", url)
	}

	const markup = `<img src=x onerror="document.title='ran'">`
	c.Split(markup)
	c.Nodes[3].Kill()
	c.WaitReady()
	dom, err := cluster.Output(browser.command(ctx, "--dump-dom", url))
	must.Succeed(t, err)
	for _, want := range []string{"<title>Flotilla: degraded</title>", "node n4 does not answer", "/registry/pods/", "★"} {
		must.Succeed(t, wantText("the page", dom, want))
	}
	must.Succeed(t, wantText("the page", html.UnescapeString(dom), fmt.Sprintf("%q", markup)))
	if strings.Contains(dom, "<img") || strings.Contains(dom, "<script") {
		t.Errorf("a key became markup:\n%s", dom)
	}

	_, err = client.UserAdd(ctx, "root", "secret")
	must.Succeed(t, err)
	_, err = client.UserGrantRole(ctx, "root", "root")
	must.Succeed(t, err)
	_, err = client.AuthEnable(ctx)
	must.Succeed(t, err)
	if dom, _ := cluster.Output(browser.command(ctx, "--timeout=3000", "--dump-dom", url)); strings.Contains(dom, "/registry/") {
		t.Errorf("with auth on, the page is shown without a login:\n%s", dom)
	}
	browser.want("/registry/pods/", "--dump-dom", strings.Replace(url, "://", "://root:secret@", 1))
}
