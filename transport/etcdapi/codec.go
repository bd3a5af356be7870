package etcdapi

import (
	"runtime"

	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
)

// codec is gRPC's protobuf codec, except that it copies watch events that are
// already encoded, and counts large replies until they have been sent.
type codec struct {
	encoding.CodecV2
	memory *replyMemory
}

func newCodec(memory *replyMemory) *codec {
	return &codec{CodecV2: encoding.GetCodecV2(protocodec.Name), memory: memory}
}

// encoder is a reply that writes its own protobuf form.
type encoder interface {
	size() int
	// appendTo may rely on size having been called.
	appendTo([]byte) ([]byte, error)
}

type generated struct{ proto.Message }

func (m generated) size() int { return proto.Size(m.Message) }

func (m generated) appendTo(b []byte) ([]byte, error) {
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(b, m.Message)
}

func (c *codec) Marshal(reply any) (mem.BufferSlice, error) {
	if message, ok := reply.(proto.Message); ok {
		return encode(c, generated{message})
	}
	return encode(c, reply.(*watchReply))
}

func encode[E encoder](c *codec, reply E) (mem.BufferSlice, error) {
	size := reply.size()
	if mem.IsBelowBufferPoolingThreshold(size) {
		encoded, err := reply.appendTo(make([]byte, 0, size))
		return mem.BufferSlice{mem.SliceBuffer(encoded)}, err
	}
	pool := mem.DefaultBufferPool()
	if size >= largeReplyBytes {
		pool = countedBuffer(c.memory.hold(size))
	}
	buffer := pool.Get(size)
	if _, err := reply.appendTo((*buffer)[:0]); err != nil {
		pool.Put(buffer)
		return nil, err
	}
	return mem.BufferSlice{mem.NewBuffer(buffer, pool)}, nil
}

// countedBuffer is a pool of one buffer, which calls the function when gRPC has done with it.
type countedBuffer func()

func (release countedBuffer) Get(size int) *[]byte {
	buffer := new(make([]byte, size))
	// When a connection breaks, gRPC leaves its unsent buffers to the collector.
	runtime.AddCleanup(buffer, func(release countedBuffer) { release() }, release)
	return buffer
}

func (release countedBuffer) Put(*[]byte) { release() }
