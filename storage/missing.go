package storage

import (
	"errors"
	"io/fs"
	"os"
)

// MissingFile returns the name of a file that was deleted or replaced under the
// running store, or "". What is written to that is lost at the next start.
func (s *Engine) MissingFile() string {
	for i, name := range journalNames {
		if s.dir.lacks(name, s.journalFiles[i]) {
			return name
		}
	}
	// The store's own replacement of the file renames first. One that ended after the first look passes the second.
	if s.fileIsMissing() && !s.file.replacing.Load() && s.fileIsMissing() {
		return storeName
	}
	return ""
}

func (s *Engine) fileIsMissing() bool {
	s.file.mu.RLock()
	open, err := s.file.handle.Stat()
	s.file.mu.RUnlock()
	return err == nil && s.dir.lacks(storeName, open)
}

func (d directory) lacks(name string, open fs.FileInfo) bool {
	found, err := os.Stat(d.path(name))
	return errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(found, open)
}
