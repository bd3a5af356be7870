package etcdapi

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

var (
	errNoRoute     = status.Error(codes.NotFound, http.StatusText(http.StatusNotFound))
	errNotPost     = status.Error(codes.Unimplemented, http.StatusText(http.StatusMethodNotAllowed))
	errFromBrowser = status.Error(codes.PermissionDenied, "flotilla: web pages may not call the JSON API; send no Origin header")
	errBodyTooLong = status.Errorf(codes.ResourceExhausted, "flotilla: JSON request is larger than %d bytes", maxJSONBytes)
)

// gateway serves the gRPC methods as JSON over HTTP. It calls their handlers
// in the request's own goroutine and context, so they see the real caller.
type gateway struct {
	calls  *interceptor
	routes map[string]http.HandlerFunc // by path below /v3/
}

// RegisterService implements grpc.ServiceRegistrar.
func (g *gateway) RegisterService(service *grpc.ServiceDesc, impl any) {
	for _, method := range service.Methods {
		for _, path := range routesOf(service.ServiceName, method.MethodName) {
			g.routes[path] = g.unary(impl, method.Handler)
		}
	}
	for _, method := range service.Streams {
		for _, path := range routesOf(service.ServiceName, method.StreamName) {
			g.routes[path] = g.stream(impl, service.ServiceName, method)
		}
	}
}

// routesOf reads a method's paths from etcd's schema. Lock and Election are
// not in it, and are served at service/method.
func routesOf(service, method string) []string {
	pkg, name, _ := strings.Cut(service, ".")
	if pkg != "etcdserverpb" {
		return []string{strings.ToLower(name + "/" + method)}
	}
	described, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + method))
	if err != nil {
		panic(err)
	}
	rule := proto.GetExtension(described.Options(), annotations.E_Http).(*annotations.HttpRule)
	var paths []string
	for _, binding := range append([]*annotations.HttpRule{rule}, rule.GetAdditionalBindings()...) {
		if path, ok := strings.CutPrefix(binding.GetPost(), "/v3/"); ok {
			paths = append(paths, path)
		}
	}
	return paths
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, path, _ := strings.Cut(r.URL.Path[1:], "/")
	serve := g.routes[path]
	switch {
	case serve == nil:
		writeError(w, errNoRoute)
	case r.Method != http.MethodPost:
		writeError(w, errNotPost)
	case r.Header.Get("Origin") != "":
		// Refuse browsers. Any site that an operator visits could otherwise write to a loopback port, or use the browser's client certificate.
		writeError(w, errFromBrowser)
	default:
		serve(w, r)
	}
}

func (g *gateway) unary(impl any, handler grpc.MethodHandler) http.HandlerFunc {
	intercept := g.calls.unary(jsonCost)
	return func(w http.ResponseWriter, r *http.Request) {
		decode := func(request any) error {
			body, err := readBody(w, r)
			if err != nil {
				return err
			}
			return decodeJSON(body, request)
		}
		reply, err := handler(impl, r.Context(), decode, intercept)
		if err != nil {
			writeError(w, err)
			return
		}
		c, cost := clientmem.CallOf(r.Context()), jsonCost(reply.(proto.Message))
		c.Queue(cost)
		defer c.Sent(cost)
		w.Header().Set("Content-Type", "application/json")
		out := bufio.NewWriterSize(progressWriter{w, c}, int(min(cost+clientmem.SmallBytes/2, writeBytes)))
		if streamJSON(out, reply.(proto.Message)) != nil || out.Flush() != nil {
			// Abort the response, so that the client cannot take part of a reply for the whole.
			panic(http.ErrAbortHandler)
		}
	}
}

// withMetadata gives ctx the request's headers as gRPC metadata: the token,
// and those that start with Grpc-Metadata-.
func withMetadata(ctx context.Context, header http.Header) context.Context {
	md := metadata.MD{}
	for name, values := range header {
		if key, ok := strings.CutPrefix(name, "Grpc-Metadata-"); ok || name == "Authorization" {
			md.Append(key, values...)
		}
	}
	return metadata.NewIncomingContext(ctx, md)
}

func decodeJSON(text []byte, request any) error {
	if len(text) == 0 {
		return nil
	}
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, request.(proto.Message)); err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	return nil
}

func appendJSON(text []byte, message proto.Message) ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true}.MarshalAppend(text, message)
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxJSONBytes))
	if _, tooLong := errors.AsType[*http.MaxBytesError](err); tooLong {
		return nil, errBodyTooLong
	}
	return body, err
}

// statusOf turns a handler's error into a status as the gRPC server does.
func statusOf(err error) *status.Status {
	if known, ok := status.FromError(err); ok {
		return known
	}
	return status.FromContextError(err)
}

func writeError(w http.ResponseWriter, err error) {
	failure := statusOf(err)
	if failure.Code() == codes.Unauthenticated {
		w.Header().Set("WWW-Authenticate", failure.Message())
	}
	text, err := appendJSON(nil, failure.Proto())
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(runtime.HTTPStatusFromCode(failure.Code()))
	_, _ = w.Write(text) // a client that has left cannot be told
}

const (
	// jsonFactor is how many copies of a JSON request are in memory while it is read.
	jsonFactor = 2
	// writeBytes is how much of a reply is written before the call's progress is recorded with Touch.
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
