package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
)

// outputFormat is the value of --output.
type outputFormat string

const (
	outputText outputFormat = "text"
	outputJSON outputFormat = "json"
)

func (o *outputFormat) String() string { return string(*o) }
func (*outputFormat) Type() string     { return "format" }

func (o *outputFormat) Set(text string) error {
	*o = outputFormat(strings.ToLower(text))
	if *o != outputText && *o != outputJSON {
		return errors.New("expected text or json")
	}
	return nil
}

func printJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// printTable aligns rows under a heading.
func printTable(w io.Writer, heading []string, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range append([][]string{heading}, rows...) {
		for i, cell := range row {
			row[i] = printable(cell)
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return table.Flush()
}

// printable replaces whatever a terminal might take for a command.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}

const progressInterval = time.Second

// withProgress runs job, and prints describe now and then while it takes long.
// It does not wait for job once ctx has ended, since a read of a pipe cannot be interrupted.
func withProgress(ctx context.Context, w io.Writer, describe func() string, job func() error) error {
	done := make(chan error, 1)
	go func() { done <- job() }()
	for start, ticks := time.Now(), time.Tick(progressInterval); ; {
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			return errors.New("interrupted")
		case <-ticks:
			fmt.Fprintf(w, "%v: %s\n", time.Since(start).Round(time.Second), describe())
		}
	}
}
