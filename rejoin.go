package flotilla

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// A phase is one stretch of a node's life on one data directory. It has its
// listeners already, and runs until ctx ends or the next phase must begin,
// which it signals by returning nil.
type phase func(ctx context.Context) error

// live runs phases until the node is stopped or cannot go on.
func (n *Node) live(ctx context.Context, next phase) error {
	for {
		err := next(ctx)
		if ctx.Err() != nil && (err == nil || errors.Is(err, context.Canceled)) {
			return nil
		}
		if err != nil {
			return err
		}
		if next, err = n.nextPhase(); err != nil {
			return err
		}
	}
}

// nextPhase opens the data directory, and decides whether the node may serve from it.
func (n *Node) nextPhase() (phase, error) {
	n.waiting.Store(&starting)
	parts, err := n.open()
	switch {
	case errors.Is(err, storage.ErrUnreadable) || errors.Is(err, errDisqualified):
		return n.standBy(err)
	case errors.Is(err, fs.ErrPermission) && isFileError(err):
		return nil, fmt.Errorf("%w; this node runs as user %d and must own its data: run `chown -R %[2]d %s` as root, or start it as the owner",
			err, os.Geteuid(), n.cfg.DataDir)
	case errors.Is(err, syscall.ENOTDIR):
		return nil, fmt.Errorf("%w; data_dir must name a directory, and a snapshot file is for `flotilla restore`", err)
	case errors.Is(err, syscall.EROFS):
		return nil, fmt.Errorf("%w; mount it for writing, or under systemd add %s to ReadWritePaths=", err, n.cfg.DataDir)
	case err != nil:
		return nil, err
	}
	return func(ctx context.Context) error {
		fault := parts.run(ctx)
		verdict := n.judge(parts.Engine, fault)
		if err := parts.Engine.Close(); fault == nil {
			return err
		} else if errors.Is(fault, peer.ErrOtherFounder) {
			return n.setAside(fault)
		}
		return verdict
	}, nil
}

func isFileError(err error) bool {
	_, ok := errors.AsType[*fs.PathError](err)
	return ok
}

var errDisqualified = errors.New("this store must not vote again")

// checkStanding refuses a store that an earlier phase has judged.
func (n *Node) checkStanding(id *wire.Identity) error {
	switch {
	case id.Removed:
		return n.errRemoved()
	case id.Disqualified != "":
		return fmt.Errorf("%w: %s", errDisqualified, id.Disqualified)
	default:
		return nil
	}
}

func (n *Node) errRemoved() error {
	return fmt.Errorf("%w; move %s away to let it join again. If `flotilla recover` removed it, it may hold writes that the cluster lacks: "+
		"to read them, run `flotilla recover --config FILE` with no cluster.seeds, and start it by itself", peer.ErrRemoved, n.cfg.DataDir)
}

// judge records what a fault means for the store, since its witness may be down
// at the next start. It returns nil if the node can recover by itself.
func (n *Node) judge(disk *storage.Engine, fault error) error {
	switch {
	case errors.Is(fault, peer.ErrRemoved):
		return errors.Join(n.errRemoved(), disk.UpdateIdentity(func(id *wire.Identity) { id.Removed = true }))
	case errors.Is(fault, peer.ErrRolledBack), errors.Is(fault, peer.ErrReplaced), errors.Is(fault, raftstore.ErrLostWrites):
		return disk.UpdateIdentity(func(id *wire.Identity) { id.Disqualified = fault.Error() })
	case errors.Is(fault, storage.ErrUnreadable):
		n.log.Error("the store is damaged, and is opened again", "error", fault)
		return nil
	default:
		return fault
	}
}

// standBy is the phase of a node whose store must not vote (A8). Once every
// range is seen to work without it, its files are set aside, and the next
// phase joins under a new store ID.
func (n *Node) standBy(cause error) (phase, error) {
	var ports listeners
	if err := ports.open(n); err != nil {
		ports.close()
		return nil, err
	}
	n.log.Error("this node cannot use its data, and will join again as a new member", "because", cause)
	options := n.peerOptions()
	options.Waiting = func(w peer.Wait) {
		w.Cause = fmt.Sprintf("this node cannot use its data (%v), and %s", cause, w.Cause)
		n.waiting.Store(&w)
	}
	return func(ctx context.Context) error {
		defer n.serveWithoutStore(ports)()
		if err := peer.AwaitRejoin(ctx, ports.peer, options); err != nil {
			return err
		}
		return n.setAside(cause)
	}, nil
}

func (n *Node) setAside(cause error) error {
	folder, err := storage.SetAside(n.cfg.DataDir)
	if err != nil {
		return err
	}
	n.log.Warn("the old files were set aside; delete them when they are no longer wanted", "folder", folder, "because", cause)
	return nil
}

// whole answers another node that stands by. That node gives no report, so
// recovery has nothing to do just when no range needs it.
func (p *Parts) canSpareAbsent(ctx context.Context) bool {
	plan, err := p.Controller.PlanRecovery(ctx)
	return err == nil && len(plan.Ranges) == 0
}
