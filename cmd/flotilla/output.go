package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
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

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// printText calls text, and returns the first error of its writes.
func printText(w io.Writer, text func(io.Writer)) error {
	buffer := bufio.NewWriter(w)
	text(buffer)
	return buffer.Flush()
}

// printResult prints value if --output asks for JSON, and otherwise calls text.
func (f *clusterFlags) printResult(cmd *cobra.Command, value any, text func(io.Writer)) error {
	if f.output == outputJSON {
		return printJSON(cmd.OutOrStdout(), value)
	}
	return printText(cmd.OutOrStdout(), text)
}

// printTable aligns rows under a heading.
func printTable(w io.Writer, heading []string, rows [][]string) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range append([][]string{heading}, rows...) {
		fmt.Fprintln(table, strings.Join(slicesx.Map(row, printable), "\t"))
	}
	_ = table.Flush() // printText reports a failed write.
}

// printable replaces unprintable characters, so that text from a server cannot send escape sequences to the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}

const progressInterval = time.Second

// withProgress runs job, and prints the result of describe every progressInterval until job ends.
// job must end soon after ctx does.
func withProgress(ctx context.Context, w io.Writer, describe func() string, job func() error) error {
	done := make(chan error, 1)
	go func() { done <- job() }()
	for start, ticks := time.Now(), time.Tick(progressInterval); ; {
		select {
		case err := <-done:
			if err != nil && ctx.Err() != nil {
				return errors.New("interrupted")
			}
			return err
		case <-ticks:
			fmt.Fprintf(w, "%v: %s\n", time.Since(start).Round(time.Second), describe())
		}
	}
}
