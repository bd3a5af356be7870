package soak

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// gauges must not grow. The slack covers what a node's share of ranges and leaders varies by.
var gauges = [...]struct {
	name  string
	slack float64
}{
	{"go_goroutines", 20},
	{"process_open_fds", 5},
	{"go_memstats_next_gc_bytes", 32 << 20}, // It follows the live heap, and leaves out garbage.
}

type usage [len(gauges)]float64

func (u usage) String() string {
	return fmt.Sprintf("%.0f goroutines, %.0f files, next collection at %.0f MiB", u[0], u[1], u[2]/(1<<20))
}

func measure(t *testing.T, n *cluster.Node) (u usage) {
	resp, err := http.Get(n.URL("/metrics"))
	must.Succeed(t, err)
	text, err := io.ReadAll(resp.Body)
	must.Succeed(t, errors.Join(err, resp.Body.Close()))
	for i, gauge := range gauges {
		_, rest, _ := strings.Cut(string(text), "\n"+gauge.name+" ")
		_, err := fmt.Sscan(rest, &u[i])
		must.Succeed(t, err)
	}
	return u
}

// growth compares the lowest sample of the last third with the highest of the first.
func growth(samples []usage) (err error) {
	third := (len(samples) + 2) / 3
	for i, gauge := range gauges {
		before, after := 0.0, math.Inf(1)
		for j := range third {
			before, after = max(before, samples[j][i]), min(after, samples[len(samples)-1-j][i])
		}
		if after > before+gauge.slack {
			err = errors.Join(err, fmt.Errorf("%s grew from at most %.0f to at least %.0f", gauge.name, before, after))
		}
	}
	return err
}

func TestGrowthTellsLeaksFromNoise(t *testing.T) {
	var leak, noise []usage
	for round := range 30 {
		leak = append(leak, usage{100, float64(20 + round), 1 << 28})
		noise = append(noise, usage{float64(100 + round%3*50), 20, 1 << 28})
	}
	if growth(leak) == nil {
		t.Error("a file lost in every round went unnoticed")
	}
	must.Succeed(t, growth(noise))
}
