package flotilla

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/peer"
)

// A phase is a period in which the node either serves from its store, or waits to replace the store.
// The node's ports are open before the function is called. It returns nil to start the next phase.
type phase func(ctx context.Context) error

// runPhases runs phases until the node is stopped or cannot go on.
func (n *Node) runPhases(ctx context.Context, next phase) error {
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
	_, isFileError := errors.AsType[*fs.PathError](err)
	switch {
	case errors.Is(err, storage.ErrUnreadable) || errors.Is(err, errDisqualified):
		return n.awaitRejoin(err)
	case errors.Is(err, fs.ErrPermission) && isFileError:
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
		fatal := n.recordFault(parts.Engine, fault)
		if err := parts.Engine.Close(); fault == nil {
			return err
		} else if errors.Is(fault, peer.ErrOtherFounder) {
			return n.setAside(fault)
		}
		return fatal
	}, nil
}

// awaitRejoin returns the phase of a node whose store must not vote (A8). Once a seed confirms that every range
// works without that store, its files are set aside, and the next phase joins under a new store ID.
func (n *Node) awaitRejoin(cause error) (phase, error) {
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
