// Bench runs each load on three etcd processes and on three of Flotilla, in turn, at their default settings,
// and prints the ratios as a Markdown table. A ratio above 1 favours Flotilla.
//
//	go run ./bench                                  # the default loads
//	go run ./bench -systems flotilla -rounds 1 put  # one load on one system
//	go run ./bench -from run.json -chart run.svg    # the table and chart of a run saved with -json
//	go run ./bench -scale 0.01 large                # the large loads, at a hundredth of their size
//	go run ./bench -h                               # every flag and load
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

type settings struct {
	systems     []cluster.System
	rounds      int
	duration    time.Duration
	connections int
	backupMiB   int
	scale       float64
	config      map[string]any
	verbose     bool
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	// The client shares the machine with the servers, so it trades memory for processor time.
	debug.SetGCPercent(800)
	if addr := os.Getenv(noopVariable); addr != "" {
		return serveNoop(addr)
	}

	s := settings{systems: []cluster.System{cluster.Etcd, cluster.Flotilla, noop}, config: map[string]any{}}
	flag.Func("systems", "which of etcd, flotilla and noop to run, with commas between (default all)", s.setSystems)
	flag.IntVar(&s.rounds, "rounds", 0, "rounds of each load (default 3, and 1 for slow ones)")
	flag.DurationVar(&s.duration, "duration", 3*time.Second, "measured time of a timed load, after a warm-up a third as long")
	flag.IntVar(&s.connections, "connections", 1, "connections to each node, which the clients share")
	flag.IntVar(&s.backupMiB, "backup-mib", 256, "MiB of values in the backup load")
	flag.Float64Var(&s.scale, "scale", 1, "multiplies the sizes of the large, pause and disk loads, to try them small; the targets are for 1")
	flag.Func("set", "a Flotilla setting, as `key=value`; may be repeated", s.setConfig)
	flag.BoolVar(&s.verbose, "v", false, "show each round's processes and figures")
	jsonFile := flag.String("json", "", "also write every round's figures to this `file`")
	chartFile := flag.String("chart", "", "also draw the headline ratios in this SVG `file`")
	var rows []row
	flag.Func("from", "start from the figures in this JSON `file`, and run only the loads named; may be repeated", func(file string) (err error) {
		rows, err = readRows(rows, file)
		return err
	})
	flag.Usage = usage
	flag.Parse()
	if s.rounds < 0 || s.duration <= 0 || s.connections <= 0 || s.backupMiB <= 0 || !(s.scale > 0) {
		return errors.New("-rounds, -duration, -connections, -backup-mib and -scale must be positive")
	}
	chosen, err := choose(flag.Args())
	if err != nil {
		return err
	}
	if len(rows) > 0 && flag.NArg() == 0 {
		chosen = nil
	}

	var failures error
	printHeading()
	for _, r := range rows {
		r.print()
	}
	for _, l := range chosen {
		measured, err := s.measure(l)
		for _, r := range measured {
			r.print()
		}
		rows, failures = append(rows, measured...), errors.Join(failures, err)
	}
	if *jsonFile != "" {
		text, err := json.MarshalIndent(rows, "", "  ")
		failures = errors.Join(failures, err, os.WriteFile(*jsonFile, text, 0o644))
	}
	if *chartFile != "" {
		failures = errors.Join(failures, os.WriteFile(*chartFile, chart(rows), 0o644))
	}
	return failures
}

// readRows adds a file's rows to the earlier ones.
func readRows(earlier []row, file string) ([]row, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var rows []row
	err = json.Unmarshal(text, &rows)
	return append(earlier, rows...), err
}

func (s *settings) setSystems(list string) error {
	s.systems = nil
	for name := range strings.SplitSeq(list, ",") {
		system := cluster.System(name)
		if system != cluster.Etcd && system != cluster.Flotilla && system != noop {
			return fmt.Errorf("no system is named %q", name)
		}
		s.systems = append(s.systems, system)
	}
	return nil
}

func (s *settings) setConfig(setting string) error {
	key, value, ok := strings.Cut(setting, "=")
	if !ok {
		return errors.New("want key=value")
	}
	s.config[key] = value
	return nil
}

func usage() {
	fmt.Fprintln(os.Stderr, "usage: bench [flags] [loads]")
	flag.PrintDefaults()
	fmt.Fprintln(os.Stderr, "\nloads (* runs only when named; `large` names all that begin so):")
	for _, l := range loads {
		name := l.name
		if l.optional {
			name += "*"
		}
		fmt.Fprintf(os.Stderr, "  %-14s %s\n", name, l.about)
	}
}

func choose(names []string) ([]load, error) {
	if len(names) == 0 {
		return slices.DeleteFunc(slices.Clone(loads), func(l load) bool { return l.optional }), nil
	}
	var chosen []load
	for _, name := range names {
		if name == "large" {
			chosen = append(chosen, largeLoads...)
			continue
		}
		i := slices.IndexFunc(loads, func(l load) bool { return l.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no load is named %q; -h lists them, and flags come first", name)
		}
		chosen = append(chosen, loads[i])
	}
	return chosen, nil
}

// measure alternates the systems within each round, so that a change in the machine's speed hits both.
func (s settings) measure(l load) ([]row, error) {
	rounds := s.rounds
	switch {
	case rounds > 0:
	case l.slow:
		rounds = 1
	default:
		rounds = 3
	}
	var rows []row
	for round := range rounds {
		for _, system := range s.systems {
			if system == noop && !l.ceiling || system == cluster.Etcd && l.flotillaOnly {
				continue
			}
			t := &trial{settings: s, system: system, limit: cmp.Or(l.limit, trialLimit)}
			if !t.run(l.run) {
				return nil, fmt.Errorf("%s failed on %s", l.name, system)
			}
			t.verbosef("%s, round %d: %v", l.name, round+1, t.figures)
			rows = addFigures(rows, l, system, t.figures)
		}
	}
	return rows, nil
}
