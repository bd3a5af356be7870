//go:build clients

package clients

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

const installKubernetes = "micromamba create -p DIR -c conda-forge kubernetes-server kubernetes-client, and add DIR/bin to PATH"

func TestKubernetes(t *testing.T) {
	apiserver, kubectlPath := need(t, "kube-apiserver", installKubernetes), need(t, "kubectl", installKubernetes)
	boundaries := []string{"/registry/configmaps/shop/item-10", "/registry/namespaces/l", "/registry/secrets/", "compact_rev_key"}
	onBothStores(t, boundaries, func(t *testing.T, c *cluster.Cluster) {
		server, kubectl := startAPIServer(t, c, apiserver, kubectlPath)
		kubectl.want("created", "create", "namespace", "shop")
		kubectl.feed(configMaps(0, 20, "old"), "item-19 created", "create", "-f", "-")
		watch := kubectl.background("get", "configmaps", "--watch", "--output-watch-events",
			"-o", `jsonpath={.type} {.object.metadata.name} {.object.data.state}{"\n"}`)
		watch.prints("ADDED item-19 old")
		kubectl.feed(widgetDefinition, "created", "create", "-f", "-")
		kubectl.feed(shortLivedEvent, "created", "create", "-f", "-")

		failOver(c)
		kubectl.eventually("ok", "get", "--raw", "/readyz")
		kubectl.feed(configMaps(9, 11, "new"), "item-10 replaced", "replace", "-f", "-")
		kubectl.want("deleted", "delete", "configmap", "item-00")
		watch.prints("ADDED item-19 old MODIFIED item-09 new MODIFIED item-10 new DELETED item-00 old")
		list := []string{"get", "configmaps", "--chunk-size=3", "-o", "jsonpath=[{.items[*].data.state}]"}
		states := "[" + strings.Repeat("old ", 8) + "new new" + strings.Repeat(" old", 9) + "]"
		kubectl.want(states, list...)
		kubectl.eventually("[]", "get", "events", "-o", "jsonpath=[{.items[*].metadata.name}]")
		kubectl.want("condition met", "wait", "--for=condition=Established", "crd/widgets.example.com")
		kubectl.feed(widget, "created", "create", "-f", "-")
		waitForCompaction(t, c)

		watch.Kill()
		server.Kill()
		_, kubectl = startAPIServer(t, c, apiserver, kubectlPath)
		kubectl.want(states, list...)
		kubectl.eventually("sprocket", "get", "widgets")
	})
}

func waitForCompaction(t *testing.T, c *cluster.Cluster) {
	client := c.Client(c.Running()...)
	cluster.Eventually(t, "kube-apiserver to compact", func(ctx context.Context) error {
		if _, err := client.Get(ctx, "any", clientv3.WithRev(1)); !errors.Is(err, rpctypes.ErrCompacted) {
			return fmt.Errorf("a read at revision 1 gave %v", err)
		}
		return nil
	})
}

func startAPIServer(t *testing.T, c *cluster.Cluster, apiserver, kubectlPath string) (*cluster.Process, program) {
	dir, addr, token := cluster.Dir(t, "kubernetes"), cluster.FreeAddr(t), rand.Text()
	write := func(name string, content []byte) string {
		path := filepath.Join(dir, name)
		must.Succeed(t, os.WriteFile(path, content, 0o600))
		return path
	}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	must.Succeed(t, err)
	keyFile := write("accounts.key", pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}))
	host, port, err := net.SplitHostPort(addr)
	must.Succeed(t, err)

	server := cluster.StartProcess(t, exec.Command(apiserver,
		"--etcd-servers", strings.Join(urls(c), ","),
		"--etcd-compaction-interval=2s",
		"--event-ttl=3s",
		"--bind-address", host, "--advertise-address", host, "--secure-port", port,
		"--endpoint-reconciler-type=none", // the others refuse a loopback address
		"--service-cluster-ip-range=10.0.0.0/24",
		"--cert-dir", dir,
		"--token-auth-file", write("tokens.csv", []byte(token+",admin,admin,system:masters\n")),
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://"+addr, "--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile,
	), filepath.Join(dir, "log"))
	kubectl := program{t, []string{kubectlPath,
		"--kubeconfig", write("kubeconfig", nil), "--cache-dir", dir,
		"--server=https://" + addr, "--certificate-authority", filepath.Join(dir, "apiserver.crt"), "--token", token,
		"--namespace=shop",
	}}
	kubectl.eventually("ok", "get", "--raw", "/readyz")
	return server, kubectl
}

func configMaps(from, to int, state string) string {
	var documents strings.Builder
	for i := from; i < to; i++ {
		fmt.Fprintf(&documents, "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: item-%02d}\ndata: {state: %s}\n", i, state)
	}
	return documents.String()
}

// An event is stored under a lease.
const shortLivedEvent = `
apiVersion: v1
kind: Event
metadata: {name: opened}
involvedObject: {namespace: shop}
`

const widgetDefinition = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: widgets, kind: Widget}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`

const widget = `
apiVersion: example.com/v1
kind: Widget
metadata: {name: sprocket}
`
