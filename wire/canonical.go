package wire

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Canonical returns the one encoding of m that may enter a digest or a root (I4).
// The protobuf library promises no such thing, even between two builds of one program.
//
// The result is valid protobuf, and is what data format 1 stored:
//   - Fields come in the order of their numbers, and then any unknown ones as they were received.
//   - A scalar that is zero, an empty list and an absent message are left out.
//   - Lists of numbers are packed, and every varint is as short as it can be.
//
// A nil message gives nil. Canonical panics on a map, a oneof, and a number that is no plain varint.
func Canonical(m proto.Message) []byte {
	if !m.ProtoReflect().IsValid() {
		return nil
	}
	return appendMessage(make([]byte, 0, 64), m.ProtoReflect())
}

func appendMessage(b []byte, m protoreflect.Message) []byte {
	set := make([]protoreflect.FieldDescriptor, 0, 16)
	for i, fields := 0, m.Descriptor().Fields(); i < fields.Len(); i++ {
		if field := fields.Get(i); m.Has(field) {
			set = append(set, field)
		}
	}
	slices.SortFunc(set, func(a, b protoreflect.FieldDescriptor) int { return cmp.Compare(a.Number(), b.Number()) })
	for _, field := range set {
		switch value := m.Get(field); {
		case field.IsMap() || field.ContainingOneof() != nil:
			panic(fmt.Sprintf("%s has no canonical encoding", field.FullName()))
		case field.IsList():
			b = appendList(b, field, value.List())
		default:
			b = appendField(b, field, value)
		}
	}
	return append(b, m.GetUnknown()...)
}

func appendList(b []byte, field protoreflect.FieldDescriptor, list protoreflect.List) []byte {
	if !isDelimited(field) {
		var packed []byte
		for i := range list.Len() {
			packed = protowire.AppendVarint(packed, varintOf(field, list.Get(i)))
		}
		return protowire.AppendBytes(protowire.AppendTag(b, field.Number(), protowire.BytesType), packed)
	}
	for i := range list.Len() {
		b = appendField(b, field, list.Get(i))
	}
	return b
}

func isDelimited(field protoreflect.FieldDescriptor) bool {
	kind := field.Kind()
	return kind == protoreflect.MessageKind || kind == protoreflect.StringKind || kind == protoreflect.BytesKind
}

func appendField(b []byte, field protoreflect.FieldDescriptor, value protoreflect.Value) []byte {
	if !isDelimited(field) {
		return protowire.AppendVarint(protowire.AppendTag(b, field.Number(), protowire.VarintType), varintOf(field, value))
	}
	b = protowire.AppendTag(b, field.Number(), protowire.BytesType)
	switch field.Kind() {
	case protoreflect.StringKind:
		return protowire.AppendString(b, value.String())
	case protoreflect.BytesKind:
		return protowire.AppendBytes(b, value.Bytes())
	}
	start := len(b)
	b = appendMessage(b, value.Message())
	var length [binary.MaxVarintLen64]byte
	return slices.Insert(b, start, protowire.AppendVarint(length[:0], uint64(len(b)-start))...)
}

func varintOf(field protoreflect.FieldDescriptor, value protoreflect.Value) uint64 {
	switch field.Kind() {
	case protoreflect.BoolKind:
		return protowire.EncodeBool(value.Bool())
	case protoreflect.EnumKind:
		return uint64(value.Enum())
	case protoreflect.Int32Kind, protoreflect.Int64Kind:
		return uint64(value.Int())
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind:
		return value.Uint()
	}
	panic(fmt.Sprintf("%s has no canonical encoding", field.FullName()))
}
