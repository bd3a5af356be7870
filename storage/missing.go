package storage

import (
	"errors"
	"io/fs"
	"os"
)

// MissingFile returns the name of a file that was deleted or replaced under the running store, or "". Writes to such a file are lost at the
// next start.
func (e *Engine) MissingFile() string {
	for i, name := range journalNames {
		if e.dir.lacks(name, e.journalFiles[i]) {
			return name
		}
	}
	// Defragment and salvage rename their copy before they switch to it, which looks like a missing file. The second check covers a switch
	// that ended between the first check and the read of replacing.
	if e.fileIsMissing() && !e.file.replacing.Load() && e.fileIsMissing() {
		return storeName
	}
	return ""
}

func (e *Engine) fileIsMissing() bool {
	e.file.mu.RLock()
	open, err := e.file.handle.Stat()
	e.file.mu.RUnlock()
	return err == nil && e.dir.lacks(storeName, open)
}

func (d directory) lacks(name string, open fs.FileInfo) bool {
	found, err := os.Stat(d.path(name))
	return errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(found, open)
}
