package storage

import "fmt"

// format is the version of everything in a data directory. Whatever else changes, the page size and the way that this number is stored must
// not. Format 2 adds the stored index, chunk files and some message fields to format 1.
const format = 2

// format returns the version that the commit states, or 0 if that cannot be read.
func (s snapshot) format() (version uint64) {
	_ = guard(func() error {
		key := diskKey(formatPrefix)
		value, err := s.get(raftBucket, key)
		if body, ok := verifyRow(key, value); ok {
			version = le.Uint64(body)
		}
		return err
	})
	return version
}

func checkFormat(found uint64) error {
	if found > format {
		return fmt.Errorf("%w: its format is %d, and this version reads %d", ErrNewerFormat, found, format)
	}
	return nil
}

// upgrade writes the current format version in both of bbolt's commits. An older Flotilla, which
// would silently drop new fields, then refuses the directory even if bbolt falls back one commit.
func (f *file) upgrade() error {
	for {
		outdated := f.salvaged != nil && f.salvaged.format < format
		err := guard(func() error {
			for _, m := range validMetas(f.data) {
				found := snapshot{meta: m, data: f.data}.format()
				outdated = outdated || 0 < found && found < format
			}
			return nil
		})
		if err != nil || !outdated {
			return err
		}
		if err := f.commit(raftBatch{numberRow(formatPrefix, format)}); err != nil {
			return fmt.Errorf("raise the data format to %d: %w", format, err)
		}
	}
}
