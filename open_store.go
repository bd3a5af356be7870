package flotilla

import (
	"errors"
	"fmt"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
)

// openStore opens the data directory. An unreadable store that shares no range
// with another has no consensus to protect, and opens with what is left of it (K1).
func (n *Node) openStore(opts storage.Options) (*storage.Engine, error) {
	store, damage := storage.Open(n.cfg.DataDir, opts)
	if !errors.Is(damage, storage.ErrUnreadable) {
		return store, damage
	}
	folder, err := storage.Rescue(n.cfg.DataDir, storage.RescueOptions{
		Header: statemachine.RebuildHeader, SkipEntry: raftstore.SkipEntry(), OnlyIfAlone: true, Disk: opts.Disk,
	})
	switch {
	case errors.Is(err, storage.ErrUnreadable):
		return nil, damage
	case errors.Is(err, storage.ErrReadable): // The fault has passed.
	case err != nil:
		return nil, fmt.Errorf("rebuild the damaged store in %s: %w", n.cfg.DataDir, err)
	default:
		n.log.Error("the store was rebuilt from what is left of it; run `flotilla recover` to accept that, or restore a backup",
			"because", damage, "originals", folder)
	}
	return storage.Open(n.cfg.DataDir, opts)
}
