package storage

// Usage is a store's use of space, in bytes.
type Usage struct {
	FileSize   int64 // of store.db
	InUse      int64 // the part of that which Defragment would keep
	DiskFree   int64 // 0 if the file system does not say
	IndexBytes int64 // an estimate of the memory that the key indexes take
}

// Usage takes time in proportion to the number of replicas.
func (s *Store) Usage() Usage {
	const perKey, perVersion = 128, 56
	var u Usage
	u.FileSize, u.InUse = s.file.sizes()
	u.DiskFree = s.dir.free(s.disk)
	for _, r := range s.Replicas() {
		if v := r.View(); v != nil {
			t := v.tree.Totals()
			// A key that is only a tombstone at the compaction point is left out: no client can
			// remove it without a later write, which a full node would refuse.
			u.IndexBytes += min(t.Keys, t.Live+t.Versions-t.Keys)*perKey + t.KeyBytes + t.Versions*perVersion
		}
	}
	return u
}
