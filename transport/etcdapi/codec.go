package etcdapi

import (
	"sync/atomic"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

// pieceOverhead is roughly what gRPC keeps for a message besides its bytes.
const pieceOverhead = 256

// buffers is a pool with a size for every power of two. gRPC's own pool has none between 32 KiB and 1
// MiB, so a stalled client would hold a whole MiB for each reply in between.
var buffers = func() mem.BufferPool {
	pool, err := mem.NewBinaryTieredBufferPool(11, 12, 13, 14, 15, 16, 17, 18, 19, 20)
	if err != nil {
		panic(err) // only for a size that overflows
	}
	return pool
}()

// codec decodes requests as gRPC's protobuf codec does, and passes on replies that encode has already encoded.
type codec struct{ encoding.CodecV2 }

func (codec) Marshal(reply any) (mem.BufferSlice, error) { return reply.(encoded).pieces(), nil }

// encoded is a reply in protobuf form. It is a *piece, or parts if the reply was encoded in several.
type encoded interface{ pieces() mem.BufferSlice }

type parts mem.BufferSlice

func (p parts) pieces() mem.BufferSlice { return mem.BufferSlice(p) }

// encoder is a reply that writes its own protobuf form.
type encoder interface {
	size() int
	// appendTo may rely on size having been called.
	appendTo([]byte) ([]byte, error)
}

type generated struct{ proto.Message }

func (m generated) size() int { return proto.Size(m.Message) }

// cachedSize returns the size that an earlier proto.Size has cached in the message.
func (m generated) cachedSize() int { return proto.MarshalOptions{UseCachedSize: true}.Size(m.Message) }

func (m generated) appendTo(b []byte) ([]byte, error) {
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(b, m.Message)
}

func protobufCost(reply proto.Message) int64 { return int64(proto.Size(reply) + pieceOverhead) }

// encode returns a reply in protobuf form. Its memory is charged to c until gRPC has sent it.
func encode[E encoder](c *clientmem.Call, reply E, size int) (encoded, error) {
	if message, ok := any(reply).(generated); ok && inParts(message.Message, size) {
		return encodeInParts(c, message.Message, size)
	}
	p := &piece{call: c}
	var buffer []byte
	if mem.IsBelowBufferPoolingThreshold(size) || size > largeReplyBytes {
		buffer = make([]byte, 0, size)
	} else {
		p.pooled = buffers.Get(size)
		buffer = (*p.pooled)[:0]
	}
	var err error
	if p.SliceBuffer, err = reply.appendTo(buffer); err != nil {
		return nil, err
	}
	c.Queue(p.cost())
	return p, nil
}

// piece is a gRPC buffer that tells its call when it is being sent, and when it has been.
type piece struct {
	mem.SliceBuffer
	call   *clientmem.Call
	pooled *[]byte
	// alone backs the slice that pieces returns, which saves an allocation.
	alone [1]mem.Buffer
	// extraRefs counts the references beyond the first.
	extraRefs atomic.Int32
}

func (p *piece) pieces() mem.BufferSlice {
	p.alone[0] = p
	return p.alone[:]
}

func (p *piece) cost() int64 { return int64(cap(p.SliceBuffer) + pieceOverhead) }

// ReadOnlyData also records that the client is reading, since gRPC calls it for each frame that it writes.
func (p *piece) ReadOnlyData() []byte {
	if len(p.SliceBuffer) > initialFrameSize {
		p.call.Touch()
	}
	return p.SliceBuffer
}

func (p *piece) Ref() { p.extraRefs.Add(1) }

func (p *piece) Free() {
	if p.extraRefs.Add(-1) >= 0 {
		return
	}
	p.call.Sent(p.cost())
	if p.SliceBuffer = nil; p.pooled != nil {
		buffers.Put(p.pooled)
	}
}
