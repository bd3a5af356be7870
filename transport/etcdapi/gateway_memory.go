package etcdapi

import (
	"io"
	"net/http"
	"slices"
)

const (
	// jsonFactor is how many copies of a JSON request are in memory while it is read.
	jsonFactor = 2
	// writeBytes is how much is written between two signs of progress.
	writeBytes = 32 << 10
)

// countedBody is a request's body, which its call pays for as it arrives.
type countedBody struct {
	io.ReadCloser
	call *call
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if n > 0 {
		if err := b.call.receive(jsonFactor * n); err != nil {
			return 0, err
		}
	}
	return n, err
}

// progressWriter shows that a call's client is still reading.
type progressWriter struct {
	out  io.Writer
	call *call
}

func (w progressWriter) Write(text []byte) (written int, _ error) {
	for part := range slices.Chunk(text, writeBytes) {
		n, err := w.out.Write(part)
		if written += n; err != nil {
			return written, err
		}
		w.call.touch()
	}
	return written, nil
}

// countPage makes a request pay for a page that is built whole before it is sent.
func countPage(page http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := callOf(r.Context()).receive(pageBytes); err != nil {
			writeError(w, err)
			return
		}
		page.ServeHTTP(w, r)
	})
}
