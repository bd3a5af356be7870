package etcdapi

import (
	"bufio"
	"encoding/binary"

	"golang.org/x/net/http2"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

const (
	frameHeaderBytes = 9
	readBufferBytes  = 32 << 10
)

// frameReader follows the HTTP/2 frames that a gRPC client sends. gRPC buffers up to a whole
// request for each stream without calling the handler, so only the frames show that memory.
type frameReader struct {
	conn *clientmem.Connection
	in   *bufio.Reader
	// left is what remains of the current frame, or of the preface.
	left int
	// opening is the stream of the last HEADERS frame. No Read goes past a frame's
	// end, so this is the stream of gRPC's next admitCall, which runs on the same goroutine.
	opening uint64
}

func (f *frameReader) Read(p []byte) (int, error) {
	if f.left == 0 {
		header, err := f.in.Peek(frameHeaderBytes)
		if err != nil {
			return 0, err
		}
		length := int(binary.BigEndian.Uint32(header) >> 8)
		f.left = frameHeaderBytes + length
		f.note(http2.FrameType(header[3]), http2.Flags(header[4]), uint64(binary.BigEndian.Uint32(header[5:])&^(1<<31)), length)
	}
	n, err := f.in.Read(p[:min(len(p), f.left)])
	f.left -= n
	return n, err
}

func (f *frameReader) note(kind http2.FrameType, flags http2.Flags, stream uint64, length int) {
	switch {
	case kind == http2.FrameHeaders:
		f.opening = stream
	case kind == http2.FrameRSTStream:
		if call := f.conn.Find(stream); call != nil {
			call.Drop()
		}
	case kind == http2.FrameData && (length > clientmem.SmallBytes || !flags.Has(http2.FlagDataEndStream)):
		if call := f.conn.Find(stream); call != nil {
			_ = call.Receive(length) // A refusal has been sent, or will be when the handler starts.
		}
	}
}
