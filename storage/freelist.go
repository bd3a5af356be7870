package storage

import (
	"errors"
	"os"
)

// bbolt's freelist has no checksum, and a wrong ID in it would make a commit overwrite a page in use. So each commit is followed by a
// checksum of its freelist, in the unused half of its meta page. A start that finds none, as after a crash between the two writes, checks
// every page instead (I1).

func (f *file) freelistSumAt() int64 { return int64(f.txid%2)*pageSize + pageSize/2 }

func (f *file) freelistProof() []byte {
	return le.AppendUint64(le.AppendUint64(nil, f.txid), f.freelistSum)
}

func (f *file) storeFreelistSum() error {
	handle, err := os.OpenFile(f.path, os.O_WRONLY, 0)
	if err != nil {
		return nil // The file is deleted, or descriptors have run out. Without the checksum the next start is only slower.
	}
	if open, err := f.handle.Stat(); err != nil || !sameFile(handle, open) {
		return handle.Close()
	}
	if _, err = handle.WriteAt(f.freelistProof(), f.freelistSumAt()); err == nil {
		err = dataFile{handle}.Sync()
	} else if isFull(err) {
		err = nil
	}
	return errors.Join(err, handle.Close())
}

func sameFile(f *os.File, other os.FileInfo) bool {
	info, err := f.Stat()
	return err == nil && os.SameFile(info, other)
}

// provedWhole reports whether the newest commit is complete, and its freelist is as bbolt wrote it.
func (f *file) provedWhole() (proved bool) {
	_ = guard(func() error { // A page that cannot be read proves nothing.
		// With one meta page damaged, a later commit may have overwritten pages of this one.
		whole := len(validMetas(f.data)) == 2 && uint64(len(f.data)) == f.pages*pageSize
		proof := f.freelistProof()
		proved = whole && string(f.data[f.freelistSumAt():][:len(proof)]) == string(proof)
		return nil
	})
	return proved
}
