package etcdapi

import (
	"io"
	"slices"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

const (
	// jsonFactor is how many copies of a JSON request are in memory while it is read.
	jsonFactor = 2
	// writeBytes is how much is written between two signs of progress.
	writeBytes = 32 << 10
)

// countedBody is a request's body, which is charged to its call as it arrives.
type countedBody struct {
	io.ReadCloser
	call *clientmem.Call
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if n > 0 {
		if err := b.call.Receive(jsonFactor * n); err != nil {
			return 0, err
		}
	}
	return n, err
}

// progressWriter records that a call's client is still reading.
type progressWriter struct {
	out  io.Writer
	call *clientmem.Call
}

func (w progressWriter) Write(text []byte) (written int, _ error) {
	for part := range slices.Chunk(text, writeBytes) {
		n, err := w.out.Write(part)
		if written += n; err != nil {
			return written, err
		}
		w.call.Touch()
	}
	return written, nil
}
