package differential

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"reflect"

	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

type method = protoreflect.MethodDescriptor

// methodFor returns the first method that takes the request, so Range rather than RangeStream.
func methodFor(request proto.Message) method {
	input := request.ProtoReflect().Descriptor()
	services := input.ParentFile().Services()
	for i := range services.Len() {
		methods := services.Get(i).Methods()
		for j := range methods.Len() {
			if methods.Get(j).Input() == input {
				return methods.Get(j)
			}
		}
	}
	panic("no method takes " + input.FullName())
}

// sibling returns another method of the service that takes the request.
func sibling(request proto.Message, name protoreflect.Name) method {
	return methodFor(request).Parent().(protoreflect.ServiceDescriptor).Methods().ByName(name)
}

func newReply(m method) proto.Message {
	replyType, err := protoregistry.GlobalTypes.FindMessageByName(m.Output().FullName())
	if err != nil {
		panic(err)
	}
	return replyType.New().Interface()
}

// route is a way to reach a node.
type route struct {
	node    *cluster.Node
	token   string
	gateway bool
}

// receiver returns a call's next reply, or io.EOF after the last.
type receiver func() (proto.Message, error)

// start sends a call's only request.
func (r route) start(ctx context.Context, m method, request proto.Message) (receiver, error) {
	if r.gateway {
		return r.post(ctx, m, request)
	}
	stream, receive, err := r.open(ctx, m)
	if err != nil {
		return nil, err
	}
	// After io.EOF, the server's refusal is found by receiving.
	if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return receive, nil
}

func (r route) open(ctx context.Context, m method) (grpc.ClientStream, receiver, error) {
	if r.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "token", r.token)
	}
	kind := &grpc.StreamDesc{ClientStreams: m.IsStreamingClient(), ServerStreams: m.IsStreamingServer()}
	stream, err := r.node.Conn().NewStream(ctx, kind, fmt.Sprintf("/%s/%s", m.Parent().FullName(), m.Name()))
	return stream, func() (proto.Message, error) {
		reply := newReply(m)
		return reply, stream.RecvMsg(reply)
	}, err
}

func (r route) post(ctx context.Context, m method, request proto.Message) (receiver, error) {
	body, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(request)
	if err != nil {
		return nil, err
	}
	path := proto.GetExtension(m.Options(), annotations.E_Http).(*annotations.HttpRule).GetPost()
	response, err := r.http(ctx, http.MethodPost, path, body)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = response.Body.Close() })
	decoder := json.NewDecoder(response.Body)
	return func() (proto.Message, error) {
		var text json.RawMessage
		if err := decoder.Decode(&text); err != nil {
			return nil, err
		}
		return decodeGatewayReply(m, response.StatusCode, text)
	}, nil
}

func (r route) http(ctx context.Context, verb, path string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, verb, r.node.URL(path), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if r.token != "" {
		request.Header.Set("Authorization", r.token)
	}
	return http.DefaultClient.Do(request)
}

// decodeGatewayReply also insists on the one spelling that JSON clients rely on:
// proto field names, no zero values, and 64-bit integers as strings.
func decodeGatewayReply(m method, httpStatus int, text json.RawMessage) (proto.Message, error) {
	var envelope struct{ Result, Error json.RawMessage }
	if m.IsStreamingServer() && json.Unmarshal(text, &envelope) == nil {
		text = append(envelope.Result, envelope.Error...)
	}
	if httpStatus != http.StatusOK || envelope.Error != nil {
		var failure struct {
			Code    int
			Message string
		}
		err := json.Unmarshal(text, &failure)
		return nil, errors.Join(fmt.Errorf("HTTP %d: %+v", httpStatus, failure), err)
	}
	reply := newReply(m)
	if err := protojson.Unmarshal(text, reply); err != nil {
		return nil, fmt.Errorf("%w in %s", err, text)
	}
	canonical, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(reply)
	var sent, expected any
	if err := errors.Join(err, json.Unmarshal(text, &sent), json.Unmarshal(canonical, &expected)); err != nil {
		return nil, err
	}
	if !reflect.DeepEqual(sent, expected) {
		return nil, fmt.Errorf("%s should be spelled %s", text, canonical)
	}
	return reply, nil
}
