package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// damagedPrefix marks a folder in set-aside/ that holds damaged data of a store that is still in use.
const damagedPrefix = "damaged-"

// setAside makes a new folder in set-aside/, has fill put files in it, and makes them durable.
func (d directory) setAside(prefix string, fill func(folder string) error) (folder string, err error) {
	if err := os.MkdirAll(d.path(setAsideName), 0o700); err != nil {
		return "", err
	}
	folder, err = os.MkdirTemp(d.path(setAsideName), prefix+time.Now().UTC().Format("2006-01-02T150405Z-"))
	if err != nil {
		return "", err
	}
	if err := fill(folder); err != nil {
		return "", err
	}
	return folder, errors.Join(syncPath(folder), syncPath(filepath.Dir(folder)), d.handle.Sync())
}

// transfer links or renames into folder those of the named files that exist.
func (d directory) transfer(how func(from, to string) error, folder string, names ...string) error {
	for _, name := range names {
		if err := how(d.path(name), filepath.Join(folder, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// transferStore transfers all of a store's files. After a crash between the first and the last, what is left is unreadable.
// store.db goes last, because a start without it makes a new store, which would purge the chunks.
func (d directory) transferStore(how func(from, to string) error, folder string) error {
	chunks, err := d.chunkFiles()
	if err != nil {
		return err
	}
	return d.transfer(how, folder, slices.Concat(journalNames[:], chunks, []string{storeName})...)
}

// keepDamaged sets aside what a salvage could not read, before the file is
// replaced: the damaged pages, or the whole file if it is not known which they are.
func (d directory) keepDamaged(found *salvageResult) (folder string, err error) {
	return d.setAside(damagedPrefix, func(folder string) error {
		if found.uncertain {
			return d.transfer(linkOrCopy, folder, storeName)
		}
		f, err := os.OpenFile(filepath.Join(folder, storeName+".pages"), os.O_WRONLY|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		for id, pages := range found.damaged { // Each keeps its offset. The holes between take no room.
			if _, err := f.WriteAt(pages, int64(id)*pageSize); err != nil {
				return errors.Join(err, f.Close())
			}
		}
		return errors.Join(f.Sync(), f.Close())
	})
}

// keepFrame sets aside a journal frame that is about to be erased.
func (d directory) keepFrame(data []byte) (folder string, err error) {
	return d.setAside(damagedPrefix, func(folder string) error {
		path := filepath.Join(folder, "journal.frame")
		if err := os.WriteFile(path, data, 0o600); err != nil {
			return errors.Join(err, os.RemoveAll(folder))
		}
		return syncPath(path)
	})
}

// linkOrCopy gives a file that is about to be replaced a second name. That takes no room, and keeps even what cannot be read now. Where the
// file system has no links, it copies the file.
func linkOrCopy(from, to string) error {
	if err := os.Link(from, to); err == nil || errors.Is(err, fs.ErrNotExist) {
		return err
	}
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		_, err = target.ReadFrom(source)
		if err = errors.Join(err, target.Sync(), target.Close()); err != nil {
			err = errors.Join(err, os.Remove(to)) // Part of a copy would use up the room that the next try needs.
		}
	}
	if err := errors.Join(err, source.Close()); err != nil {
		return fmt.Errorf("keep a copy of %s: %w", from, err)
	}
	return nil
}

// SetAside moves the files of a closed store to a new folder inside dir, which it returns, so that the next Open makes a new store. It
// deletes nothing (A8). If it is interrupted, what is left is unreadable.
func SetAside(dir string) (folder string, err error) {
	d, err := lockDirectory(dir)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, d.unlock()) }()
	return d.setAside("", func(folder string) error {
		return d.transferStore(os.Rename, folder)
	})
}

// HasSetAside reports whether dir holds a store that SetAside moved. What a salvage keeps does not count.
func HasSetAside(dir string) bool {
	folders, _ := os.ReadDir(filepath.Join(dir, setAsideName))
	return slices.ContainsFunc(folders, func(f fs.DirEntry) bool { return !strings.HasPrefix(f.Name(), damagedPrefix) })
}
