package storage

import (
	"log/slog"
	"time"
)

// progressLog reports how far a long read of the whole file has come, every two seconds.
type progressLog struct {
	log                  *slog.Logger
	task                 string
	read, checked, total int64
	logged               time.Time
}

func newProgressLog(log *slog.Logger, task string, f *file) *progressLog {
	_, used := f.sizes()
	return &progressLog{log: log, task: task, total: max(used, 1), logged: time.Now()}
}

// add counts bytes that have been read.
func (p *progressLog) add(bytes int) {
	// Reading the clock for every row would cost more than checking the row.
	if p.read += int64(bytes); p.read-p.checked < scanPartBytes {
		return
	}
	if p.checked = p.read; time.Since(p.logged) >= 2*time.Second {
		p.log.Info(p.task, "percent", min(100*p.read/p.total, 99))
		p.logged = time.Now()
	}
}
