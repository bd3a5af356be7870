package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

func restoreCommand() *cobra.Command {
	var options backup.RestoreOptions
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Build a new cluster from a snapshot file",
		Long: "Fill a node's empty data directory from a snapshot of Flotilla, or of etcd 3.4 to 3.7.\n" +
			"Do this on one seed, or on several with the same file and flags. The other nodes start empty.\n" +
			"The new cluster serves once most of the seeds run.",
		Example: "  flotilla restore backup.db --config /etc/flotilla/flotilla.yaml --bump-revision 1000000000",
		Args:    cobra.ExactArgs(1),
	}
	path := cmd.Flags().StringP("config", "c", "", "the node's YAML `file`, as for serve")
	cmd.Flags().Int64Var(&options.Bump, "bump-revision", 0, "add this `amount` to the revision and compact to it, for clients that have seen newer ones")
	cmd.Flags().BoolVar(&options.SkipDigest, "skip-hash-check", false, "take a file with no digest, such as member/snap/db of a stopped etcd")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := loadConfig(cmd, *path)
		if err != nil {
			return err
		}
		if cfg.DataDir, err = filepath.Abs(cfg.DataDir); err != nil {
			return err
		}
		restored, err := restore(cmd.Context(), args[0], cfg.DataDir, options)
		if err != nil {
			return err
		}
		printRestored(cmd.OutOrStdout(), restored, cfg, *path)
		return nil
	}
	return cmd
}

func restore(ctx context.Context, name, dir string, options backup.RestoreOptions) (r backup.Restored, _ error) {
	file, err := os.Open(name)
	if err != nil {
		return r, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return r, err
	}
	if !info.Mode().IsRegular() {
		return r, fmt.Errorf("%s: expected a regular file", name)
	}
	r, err = backup.Restore(ctx, io.NewSectionReader(file, 0, info.Size()), dir, options)
	switch {
	case errors.Is(err, storage.ErrNotEmpty) || errors.Is(err, storage.ErrLocked):
		err = fmt.Errorf("%w; stop the node and move the directory away first", err)
	case errors.Is(err, fs.ErrPermission):
		err = fmt.Errorf("%w; restore as root, or as the user that the node runs as", err)
	case errors.Is(err, backup.ErrNoDigest):
		err = fmt.Errorf("%s: %w (a copy of etcd's member/snap/db needs --skip-hash-check)", name, err)
	case errors.Is(err, boltfile.ErrDamaged):
		err = fmt.Errorf("%s: %w", name, err)
	}
	return r, err
}

// printRestored says where the data went, and what to do next.
func printRestored(w io.Writer, r backup.Restored, cfg config.Config, configPath string) {
	auth := "off"
	if r.AuthEnabled {
		auth = "on"
	}
	fmt.Fprintf(w, "Restored revision %d into %s. Versions of keys: %s. Leases: %s. Users: %d. Auth: %s.\n",
		r.Revision, cfg.DataDir, humanize.Comma(r.Versions), humanize.Comma(int64(len(r.Leases))), len(r.Users), auth)
	owner := strconv.Itoa(r.Owner)
	if account, err := user.LookupId(owner); err == nil {
		owner = account.Username
	}
	fmt.Fprintf(w, "The files belong to user %s. If the node runs as another, run `chown -R USER %s`.\n", owner, cfg.DataDir)
	if configPath == "" {
		fmt.Fprintf(w, "No --config was given, so a node finds this data only if its data_dir is that directory.\n"+
			"Next, start it with `FLOTILLA_DATA_DIR=%s flotilla serve`, or move the directory to the data_dir in the node's config.\n", cfg.DataDir)
	} else {
		fmt.Fprintf(w, "Next, start this node with `flotilla serve --config %s`.\n", configPath)
	}
	if seeds := len(cfg.Cluster.Seeds); seeds > 1 {
		fmt.Fprintf(w, "Start the other seeds with empty directories, or restored from the same file with the same flags.\n"+
			"The cluster serves once %d of its %d seeds run.\n", seeds/2+1, seeds)
	}
}
