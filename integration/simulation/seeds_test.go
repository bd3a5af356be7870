package simulation

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

var (
	seed  = flag.Uint64("seed", 0, "the seed of TestSeed, and the one before the first of TestSeeds")
	seeds = flag.Uint64("seeds", 30, "how many seeds TestSeeds runs")
)

// TestSeed guards R1 to R6, S3, S4, L1, A4 to A8, K1, K3, K6 and H1.
func TestSeed(t *testing.T) {
	dir := cluster.Dir(t, fmt.Sprint("seed-", *seed))
	log, err := os.Create(filepath.Join(dir, "nodes.log"))
	must.Succeed(t, err)
	defer func() { must.Succeed(t, log.Close()) }()
	t.Logf("seed %d logs to %s", *seed, log.Name())
	testcluster.Simulate(t, func(t *testing.T) { simulate(t, *seed, dir, log) })
}

// TestSeeds gives each seed a process, so that a panic or a hang names its seed and spares the rest.
func TestSeeds(t *testing.T) {
	for i := range *seeds {
		name := fmt.Sprint(*seed + 1 + i)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestSeed$", "-test.v", "-test.timeout=6m", "-seed="+name)
			// Threads with nothing to do would spin whenever the simulated clock steps.
			cmd.Env = append([]string{"GOMAXPROCS=1", "GOGC=400"}, os.Environ()...)
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Errorf("seed %s: %v\n%s", name, err, out)
			}
		})
	}
}
