package etcdapi

import (
	"bufio"
	"bytes"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

const (
	// A list of keys of more than largeReplyBytes is encoded key by key, so that it is never in memory twice.
	largeReplyBytes = 1 << 20
	pieceBytes      = 256 << 10
	// fieldHeaderBytes is room for a field's tag and length.
	fieldHeaderBytes = 16
)

// inParts reports whether m is a large list of keys, to be encoded in parts. That destroys m, which is safe: no other call shares it.
func inParts(m proto.Message, size int) bool {
	switch m.(type) {
	case *pb.RangeResponse, *pb.RangeStreamResponse, *pb.DeleteRangeResponse, *pb.TxnResponse, *pb.ResponseOp:
		return size > largeReplyBytes
	}
	return false
}

// nested is a field that holds a message, or a list of them.
type nested struct {
	field    protoreflect.FieldDescriptor
	messages []proto.Message
}

// takeNested removes the messages that m holds, and returns them.
func takeNested(m proto.Message) (fields []nested) {
	parent := m.ProtoReflect()
	parent.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil:
			return true
		case field.IsList():
			messages := make([]proto.Message, value.List().Len())
			for i := range messages {
				messages[i] = value.List().Get(i).Message().Interface()
			}
			fields = append(fields, nested{field, messages})
		default:
			fields = append(fields, nested{field, []proto.Message{value.Message().Interface()}})
		}
		parent.Clear(field)
		return true
	})
	return fields
}

// encodeInParts encodes m into many buffers, each of which is freed as soon as the client has read it. It destroys m.
func encodeInParts(c *clientmem.Call, m proto.Message, size int) (encoded, error) {
	var w pieceWriter
	if err := w.message(m, size); err != nil {
		return nil, err
	}
	pieces, cost := make(parts, len(w.buffers)), int64(0)
	for i, buffer := range w.buffers {
		p := &piece{SliceBuffer: buffer, call: c}
		pieces[i], cost = p, cost+p.cost()
	}
	c.Queue(cost)
	return pieces, nil
}

type pieceWriter struct{ buffers [][]byte }

// room returns a buffer that n more bytes fit in. A large value gets one of its own, so that little is wasted.
func (w *pieceWriter) room(n int) *[]byte {
	if last := len(w.buffers) - 1; last < 0 || cap(w.buffers[last])-len(w.buffers[last]) < n {
		if n < pieceBytes/16 {
			n = pieceBytes
		}
		w.buffers = append(w.buffers, make([]byte, 0, n))
	}
	return &w.buffers[len(w.buffers)-1]
}

func (w *pieceWriter) message(m proto.Message, size int) (err error) {
	var fields []nested
	if inParts(m, size) {
		fields = takeNested(m)
		size = proto.Size(m)
	}
	buffer := w.room(size)
	if *buffer, err = (generated{m}).appendTo(*buffer); err != nil {
		return err
	}
	if kv, ok := m.(*mvccpb.KeyValue); ok {
		kv.Value = nil
	}
	for _, f := range fields {
		for _, child := range f.messages {
			size, whole := generated{child}.cachedSize(), 0
			if !inParts(child, size) {
				whole = size
			}
			buffer := w.room(fieldHeaderBytes + whole)
			*buffer = protowire.AppendVarint(protowire.AppendTag(*buffer, f.field.Number(), protowire.BytesType), uint64(size))
			if err := w.message(child, size); err != nil {
				return err
			}
		}
	}
	return nil
}

// jsonCost estimates the memory of a reply, plus the part of its JSON text that exists at one time.
func jsonCost(reply proto.Message) int64 {
	size := proto.Size(reply)
	if inParts(reply, size) {
		return int64(size + 2*min(size, maxMessageBytes))
	}
	return int64(3 * size)
}

// streamJSON writes m, and destroys it. A write error may show only in out.Flush.
func streamJSON(out *bufio.Writer, m proto.Message) error {
	var fields []nested
	if inParts(m, generated{m}.cachedSize()) {
		fields = takeNested(m)
	}
	text, err := appendJSON(out.AvailableBuffer(), m)
	if err != nil {
		return err
	}
	if fields == nil {
		_, err = out.Write(text)
		return err
	}
	separator := ","
	if text = bytes.TrimRight(text, "} "); len(text) == 1 {
		separator = ""
	}
	_, _ = out.Write(text)
	for _, f := range fields {
		opening, closing := "", ""
		if f.field.IsList() {
			opening, closing = "[", "]"
		}
		_, _ = out.WriteString(separator + `"` + string(f.field.Name()) + `":` + opening)
		for i, child := range f.messages {
			if i > 0 {
				_ = out.WriteByte(',')
			}
			if err := streamJSON(out, child); err != nil {
				return err
			}
		}
		_, _ = out.WriteString(closing)
		separator = ","
	}
	return out.WriteByte('}')
}
