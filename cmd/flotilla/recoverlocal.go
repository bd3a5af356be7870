package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/placement/controller"
)

// recoverStopped recovers through the stopped node that a config describes, and so needs no login.
func (r *recovery) recoverStopped(cmd *cobra.Command, path string) error {
	cfg, err := loadConfig(cmd, path)
	if err != nil {
		return err
	}
	if err := becomeOwner(cfg.DataDir); err != nil {
		return err
	}
	cfg.Log.Level = max(cfg.Log.Level, slog.LevelError)
	usedDamaged := false
	err = flotilla.Environment{}.Recover(cmd.Context(), cfg, newLogger(cmd.ErrOrStderr(), cfg.Log), flotilla.Recovery{
		UseDamaged: func(damage error) bool {
			fmt.Fprintf(cmd.ErrOrStderr(), "This node cannot use its data: %s\n"+
				"It will go on from what is left, and refuse all its former peers: whatever only they hold is lost.\n", printable(damage.Error()))
			usedDamaged = r.confirmed(cmd)
			return usedDamaged
		},
		Run: func(ctx context.Context, s *controller.Controller) error {
			plan, err := s.PlanRecovery(ctx)
			if err != nil {
				return plainError(err)
			}
			if err := r.run(cmd, plan, func() error { return s.Recover(ctx, plan) }); err != nil || r.rootPassword == nil {
				return plainError(err)
			}
			if err := s.SetRootPassword(ctx, r.rootPassword); err != nil {
				return fmt.Errorf("--root-password: %w", plainError(err))
			}
			fmt.Fprintln(cmd.ErrOrStderr(), "Root has the new password.")
			return nil
		},
	})
	if usedDamaged && errors.Is(err, errDeclined) {
		return errors.New("this node now refuses its former peers, and no range was revived; run this command again to finish")
	} else if err == nil {
		fmt.Fprintln(cmd.ErrOrStderr(), "This node is stopped. Start it again.")
	}
	return err
}

// becomeOwner switches a root process to the user who owns dir, so that it leaves no files that the node cannot read.
func becomeOwner(dir string) error {
	info, err := os.Stat(dir)
	if err != nil || os.Geteuid() != 0 {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	if owner.Uid == 0 {
		return nil
	}
	// The user changes last, because only root may change groups.
	if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(int(owner.Gid))); err != nil {
		return fmt.Errorf("take the group of %s: %w", dir, err)
	}
	return syscall.Setuid(int(owner.Uid))
}
