package main

import (
	"encoding/xml"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

func TestVerdicts(t *testing.T) {
	l := load{targets: targets{rate: {Ratio: 3}, p99: noWorse, pause: {Below: 100}}}
	var rows []row
	for _, flotillaRate := range []float64{400, 100, 300} {
		rows = addFigures(rows, l, cluster.Etcd, []figure{{rate, 100}, {p99, 10}, {pause, 1}})
		rows = addFigures(rows, l, cluster.Flotilla, []figure{{rate, flotillaRate}, {p99, 20}, {pause, flotillaRate / 4}})
	}
	got := []string{rows[0].verdict(), rows[1].verdict(), rows[2].verdict()}
	if want := []string{"met", "MISSED", "MISSED"}; !slices.Equal(got, want) {
		t.Errorf("verdicts %q, want %q, for %+v", got, want, rows)
	}
}

func TestFiguresAreMatchedByMeasure(t *testing.T) {
	rows := addFigures(nil, load{}, cluster.Etcd, []figure{{importing, 6}})
	rows = addFigures(rows, load{}, cluster.Flotilla, []figure{{importingMemory, 50}, {importing, 2}})
	if len(rows) != 2 || !slices.Equal(rows[0].Ratios, []float64{3}) || rows[1].Ratios != nil {
		t.Errorf("got %+v, want a ratio of 3 for the import and none for its memory", rows)
	}
}

func TestChartShowsTheHeadlinesThatHaveRatios(t *testing.T) {
	rows := addFigures(nil, load{name: "put"}, cluster.Etcd, []figure{{rate, 100}, {p99, 10}})
	rows = addFigures(rows, load{name: "put"}, cluster.Flotilla, []figure{{rate, 350}, {p99, 5}})
	rows = append(rows, addFigures(nil, load{name: "get"}, cluster.Flotilla, []figure{{rate, 1}})...)
	var svg struct {
		Figures []string `xml:"text>tspan"`
	}
	if err := xml.Unmarshal(chart(rows), &svg); err != nil {
		t.Fatal(err)
	}
	if want := []string{"3.5x", "350 /s against 100 /s"}; !slices.Equal(svg.Figures, want) {
		t.Errorf("the chart says %q, want %q", svg.Figures, want)
	}
}

func TestDatasetIsNumberedInKeyOrder(t *testing.T) {
	for _, d := range []dataset{{keys: 1000}, {keys: 50_000_000}} {
		for i := d.keys - 999; i < d.keys; i++ {
			if before, key := d.key(i-1), d.key(i); before >= key || len(key) != keySize {
				t.Fatalf("key %d of %d is %s, after %s", i, d.keys, key, before)
			}
		}
	}
}
