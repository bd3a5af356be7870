//go:build clients

package clients

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestPython connects to a follower, since the library knows only one address.
func TestPython(t *testing.T) {
	python := pythonWithEtcd3(t)
	onBothStores(t, []string{"py/m"}, func(t *testing.T, c *cluster.Cluster) {
		cmd := exec.Command(python, "testdata/client.py", c.Followers()[0].ClientAddr)
		input, err := cmd.StdinPipe()
		must.Succeed(t, err)
		script := startJob(t, cmd)
		script.prints("ready for the failover")
		failOver(c)
		must.Succeed(t, input.Close())
		must.Succeed(t, script.Wait())
	})
}

// pythonWithEtcd3 looks along the whole PATH, where a version manager's Python often hides the system's.
func pythonWithEtcd3(t *testing.T) string {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		python := filepath.Join(dir, "python3")
		if exec.Command(python, "-c", "import etcd3").Run() == nil {
			return python
		}
	}
	t.Fatal("no python3 on PATH can import etcd3; install it with: apt-get install python3-etcd3")
	return ""
}
