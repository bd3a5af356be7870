package flotilla

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

func (n *Node) storageOptions(disk storage.Disk) storage.Options {
	return storage.Options{
		Log: n.log, Disk: disk,
		JournalBytes: cmp.Or(n.env.JournalBytes, n.budget.journal), CacheBytes: n.budget.cache, UnflushedBytes: n.budget.unflushed,
	}
}

// openStore opens the data directory. If the store is unreadable but shares no range with another store, it is rebuilt
// from what is left (K1). That is safe because no other replica relies on its votes or its log.
func (n *Node) openStore(opts storage.Options) (*storage.Engine, error) {
	engine, damage := storage.Open(n.cfg.DataDir, opts)
	if !errors.Is(damage, storage.ErrUnreadable) {
		return engine, damage
	}
	rescue := rescueOptions(opts.Disk)
	rescue.OnlyIfAlone = true
	folder, err := storage.Rescue(n.cfg.DataDir, rescue)
	switch {
	case errors.Is(err, storage.ErrUnreadable):
		return nil, damage
	case errors.Is(err, storage.ErrReadable): // The store is readable again, so just reopen it.
	case err != nil:
		return nil, fmt.Errorf("rebuild the damaged store in %s: %w", n.cfg.DataDir, err)
	default:
		n.log.Error("the store was rebuilt from what is left of it; run `flotilla recover` to accept that, or restore a backup",
			"because", damage, "originals", folder)
	}
	return storage.Open(n.cfg.DataDir, opts)
}

func rescueOptions(disk storage.Disk) storage.RescueOptions {
	return storage.RescueOptions{Header: statemachine.RebuildHeader, SkipEntry: raftstore.SkipEntry(), Disk: disk}
}

var errDisqualified = errors.New("this store must not vote again")

// checkMayVote fails if the store is marked on disk as removed or disqualified; see recordFault.
func (n *Node) checkMayVote(id *wire.Identity) error {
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

// recordFault marks the store on disk if fault means that it must not vote again. The mark is needed because the peer
// that reported the fault may be down at the next start. It returns nil if the node can recover by itself.
func (n *Node) recordFault(engine *storage.Engine, fault error) error {
	switch {
	case errors.Is(fault, peer.ErrRemoved):
		return errors.Join(n.errRemoved(), engine.UpdateIdentity(func(id *wire.Identity) { id.Removed = true }))
	case errors.Is(fault, peer.ErrRolledBack), errors.Is(fault, peer.ErrReplaced), errors.Is(fault, raftstore.ErrLostWrites):
		return engine.UpdateIdentity(func(id *wire.Identity) { id.Disqualified = fault.Error() })
	case errors.Is(fault, storage.ErrUnreadable):
		n.log.Error("the store is damaged, and is opened again", "error", fault)
		return nil
	default:
		return fault
	}
}

func (n *Node) setAside(cause error) error {
	folder, err := storage.SetAside(n.cfg.DataDir)
	if err != nil {
		return err
	}
	n.log.Warn("the old files were set aside; delete them when they are no longer wanted", "folder", folder, "because", cause)
	return nil
}
