package etcdapi

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"sync"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
)

type protocol int

const (
	protocolHTTP protocol = iota
	protocolGRPC
)

const (
	// maxSniffed covers the largest header list and one full window of body.
	maxSniffed = maxHeaderBytes + 128<<10
	// These are HTTP/2's values until a SETTINGS frame says otherwise.
	initialFrameSize   = 16 << 10
	initialHeaderTable = 4 << 10
)

// sniff reads the start of a connection to learn which server it is for, and
// returns the bytes that this server must be given again.
//
// HTTP/2 carries both gRPC and JSON, and only the first request tells them
// apart. gRPC clients send none until they have seen SETTINGS, so sniff sends
// an empty one. A client that pings first, or says nothing until the read
// deadline, is a gRPC channel waiting for its first call.
//
// sniff sends no SETTINGS until hold ends. Until then a gRPC client does not count
// the connection as usable (K5).
func sniff(hold context.Context, conn io.ReadWriter) (protocol, []byte, error) {
	var seen bytes.Buffer
	in := io.TeeReader(io.LimitReader(conn, maxSniffed), &seen)
	preface := make([]byte, len(http2.ClientPreface))
	const method = "PRI "
	if _, err := io.ReadFull(in, preface[:len(method)]); err != nil || string(preface[:len(method)]) != method {
		return protocolHTTP, seen.Bytes(), err
	}
	if _, err := io.ReadFull(in, preface[len(method):]); err != nil {
		return 0, nil, err
	}
	framer := http2.NewFramer(conn, in)
	framer.SetMaxReadFrameSize(initialFrameSize)
	framer.MaxHeaderListSize = maxHeaderBytes
	framer.ReadMetaHeaders = hpack.NewDecoder(initialHeaderTable, nil)
	// The error is ignored: a connection that cannot be written fails the next read too.
	sendSettings := sync.OnceFunc(func() { _ = framer.WriteSettings() })
	stop := context.AfterFunc(hold, sendSettings)
	defer func() {
		if !stop() {
			sendSettings() // Waits for the write in progress, which must precede the real server's.
		}
	}()
	var isHTTP, acknowledged bool
	for !isHTTP || !acknowledged {
		frameStart := seen.Len()
		frame, err := framer.ReadFrame()
		if errors.Is(err, os.ErrDeadlineExceeded) && !isHTTP {
			return protocolGRPC, seen.Bytes(), nil
		}
		if err != nil {
			return 0, nil, err
		}
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			// Hide the acknowledgement of sniff's SETTINGS: net/http hangs up on one for a frame that it never
			// sent. gRPC ignores it, so a gRPC connection is handed over without waiting for it.
			if frame.IsAck() {
				acknowledged = true
				seen.Truncate(frameStart)
			}
		case *http2.PingFrame:
			if !isHTTP {
				return protocolGRPC, seen.Bytes(), nil
			}
		case *http2.MetaHeadersFrame:
			if !isHTTP && isGRPC(frame) {
				return protocolGRPC, seen.Bytes(), nil
			}
			isHTTP = true
			sendSettings()
		}
	}
	return protocolHTTP, seen.Bytes(), nil
}

func isGRPC(request *http2.MetaHeadersFrame) bool {
	contentType := slicesx.Find(request.RegularFields(), func(f hpack.HeaderField) bool { return f.Name == "content-type" })
	return strings.HasPrefix(contentType.Value, "application/grpc")
}
