package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/transport/wire"
)

// callAdmin runs call against the cluster, and words its error for a terminal.
func (f *clusterFlags) callAdmin(cmd *cobra.Command, call func(context.Context, wire.AdminClient) error) error {
	conn, err := f.dial(cmd.Context())
	if err != nil {
		return err
	}
	defer conn.Close()
	err = call(cmd.Context(), wire.NewAdminClient(conn))
	reply, fromServer := status.FromError(err)
	switch message := printable(reply.Message()); {
	case err == nil || !fromServer:
		return err
	case reply.Code() == codes.Unimplemented:
		return fmt.Errorf("the server is not a Flotilla node of this version: %s", message)
	case reply.Code() == codes.PermissionDenied || strings.HasSuffix(message, "user name is empty"):
		return fmt.Errorf("%s (this needs the root role: give --user, or --cert and --key)", message)
	default:
		return errors.New(message)
	}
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
