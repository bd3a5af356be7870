package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/flotilla-kv/flotilla/storage"
)

// TimeDisk returns a disk that times the syncs and commits of the given one.
func (m *Metrics) TimeDisk(disk storage.Disk) storage.Disk { return timedDisk{disk, m} }

type timedDisk struct {
	storage.Disk
	metrics *Metrics
}

func (d timedDisk) Commit(commit func() error) error {
	defer prometheus.NewTimer(d.metrics.storeCommits).ObserveDuration()
	return d.Disk.Commit(commit)
}

func (d timedDisk) Open(path string) (storage.File, error) {
	file, err := d.Disk.Open(path)
	if err != nil {
		return nil, err
	}
	return timedFile{file, d.metrics.journalSyncs}, nil
}

type timedFile struct {
	storage.File
	syncs prometheus.Observer
}

func (f timedFile) Sync() error {
	defer prometheus.NewTimer(f.syncs).ObserveDuration()
	return f.File.Sync()
}
