package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/backup/boltfile"
	"github.com/flotilla-kv/flotilla/raftstore/storage"
)

func restoreCommand() *cobra.Command {
	var (
		path    string
		options backup.RestoreOptions
	)
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Build a new cluster from a snapshot file",
		Long: "Fill one node's empty data directory from a snapshot of Flotilla, or of etcd 3.4 to 3.7.\n" +
			"Do this on one node only. The others start empty, and join it.",
		Example: "  flotilla restore backup.db --config /etc/flotilla/flotilla.yaml --bump-revision 1000000000",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cfg, err := loadConfig(cmd, path)
			if err != nil {
				return err
			}
			return restore(cmd, args[0], cfg.DataDir, options)
		},
	}
	cmd.Flags().StringVarP(&path, "config", "c", "", "the node's YAML `file`, as for serve")
	cmd.Flags().Int64Var(&options.Bump, "bump-revision", 0, "add this `amount` to the revision and compact to it, for clients that have seen newer ones")
	cmd.Flags().BoolVar(&options.SkipDigest, "skip-hash-check", false, "take a file with no digest, such as member/snap/db of a stopped etcd")
	return cmd
}

func restore(cmd *cobra.Command, name, dir string, options backup.RestoreOptions) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s: expected a regular file", name)
	}
	r, err := backup.Restore(cmd.Context(), io.NewSectionReader(file, 0, info.Size()), dir, options)
	switch {
	case errors.Is(err, storage.ErrNotEmpty) || errors.Is(err, storage.ErrLocked):
		return fmt.Errorf("%w; stop the node and move the directory away first", err)
	case errors.Is(err, backup.ErrNoDigest):
		return fmt.Errorf("%s: %w (a copy of etcd's member/snap/db needs --skip-hash-check)", name, err)
	case errors.Is(err, boltfile.ErrDamaged):
		return fmt.Errorf("%s: %w", name, err)
	case err != nil:
		return err
	}
	auth := "off"
	if r.AuthEnabled {
		auth = "on"
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Restored revision %d into %s. Versions of keys: %s. Leases: %s. Users: %d. Auth: %s.\n"+
		"Start this node, and the others with empty directories. Do not restore on them too.\n",
		r.Revision, dir, humanize.Comma(r.Versions), humanize.Comma(int64(len(r.Leases))), len(r.Users), auth)
	return nil
}
