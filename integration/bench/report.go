package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// row is one measure of one load.
type row struct {
	Load    string                       `json:"load"`
	Measure string                       `json:"measure"`
	Unit    string                       `json:"unit"`
	Rounds  map[cluster.System][]float64 `json:"rounds"`
	Ratios  []float64                    `json:"ratios,omitempty"` // by round; above 1 favours Flotilla
	Target  target                       `json:"target,omitzero"`
}

// addFigures adds one round of one system to a load's rows. The systems need not record the same measures.
func addFigures(rows []row, l load, system cluster.System, figures []figure) []row {
	for _, f := range figures {
		i := slices.IndexFunc(rows, func(r row) bool { return r.Measure == f.name })
		if i < 0 {
			i = len(rows)
			rows = append(rows, row{Load: l.name, Measure: f.name, Unit: f.unit, Target: l.targets[f.measure], Rounds: map[cluster.System][]float64{}})
		}
		r := &rows[i]
		r.Rounds[system] = append(r.Rounds[system], f.value)
		etcd, flotilla := r.Rounds[cluster.Etcd], r.Rounds[cluster.Flotilla]
		if round := len(r.Ratios); round < min(len(etcd), len(flotilla)) && f.measure != elections {
			ratio := etcd[round] / flotilla[round]
			if f.unit == rate.unit {
				ratio = 1 / ratio
			}
			r.Ratios = append(r.Ratios, ratio)
		}
	}
	return rows
}

func printLine(cells ...any) {
	fmt.Printf("| %-12s | %-13s | %10s | %10s | %9s | %-20s | %-8s | %-7s |\n", cells...)
}

func printHeading() {
	printLine("load", "measure", "etcd", "flotilla", "no-op", "ratio (spread)", "target", "verdict")
	printLine("---", "---", "--:", "--:", "--:", "---", "---", "---")
}

// figure is a system's median, or empty if it did not run.
func (r row) figure(system cluster.System) string {
	if len(r.Rounds[system]) == 0 {
		return ""
	}
	return format(middle(r.Rounds[system]), r.Unit)
}

func (r row) print() {
	var ratio, goal string
	if len(r.Ratios) > 0 {
		ratio = fmt.Sprintf("%.2fx", middle(r.Ratios))
	}
	if len(r.Ratios) > 1 {
		ratio += fmt.Sprintf(" (%.2f-%.2f)", slices.Min(r.Ratios), slices.Max(r.Ratios))
	}
	if r.Target.Ratio > 0 {
		goal = fmt.Sprintf("%gx", r.Target.Ratio)
	} else if r.Target.Below > 0 {
		goal = "< " + format(r.Target.Below, r.Unit)
	}
	printLine(r.Load, r.Measure, r.figure(cluster.Etcd), r.figure(cluster.Flotilla), r.figure(noop), ratio, goal, r.verdict())
}

// verdict judges a ratio by its median, and a limit by the worst round.
func (r row) verdict() string {
	var met bool
	switch flotilla := r.Rounds[cluster.Flotilla]; {
	case r.Target.Ratio > 0 && len(r.Ratios) > 0:
		met = middle(r.Ratios) >= r.Target.Ratio
	case r.Target.Below > 0 && len(flotilla) > 0:
		met = slices.Max(flotilla) < r.Target.Below
	default:
		return ""
	}
	if met {
		return "met"
	}
	return "MISSED"
}

func middle(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func format(value float64, unit string) string {
	number := fmt.Sprintf("%.3g", value)
	if value >= 100 {
		number = fmt.Sprintf("%.0f", value)
	}
	return strings.TrimSpace(number + " " + unit)
}
