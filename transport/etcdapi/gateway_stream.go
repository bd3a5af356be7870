package etcdapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

// jsonStream is a gRPC stream over one HTTP exchange: requests are the JSON
// values of the body, and each reply is one line.
type jsonStream struct {
	ctx      context.Context
	call     *clientmem.Call
	response http.ResponseWriter
	control  *http.ResponseController
	replied  bool
	duplex   bool

	// reading lets the handler wait for a goroutine that is in RecvMsg: the
	// body must not be touched after the handler has returned.
	reading   sync.Mutex
	body      io.LimitedReader
	requests  *json.Decoder
	bodyEnded bool
	// onlyRequest is set for a method that takes one request. An empty body is then an empty request.
	onlyRequest bool
}

func (g *gateway) stream(impl any, service string, method grpc.StreamDesc) http.HandlerFunc {
	info := &grpc.StreamServerInfo{FullMethod: "/" + service + "/" + method.StreamName}
	return func(w http.ResponseWriter, r *http.Request) {
		s := &jsonStream{
			ctx:         r.Context(),
			call:        clientmem.CallOf(r.Context()),
			response:    w,
			control:     http.NewResponseController(w),
			onlyRequest: !method.ClientStreams,
		}
		s.requests = json.NewDecoder(&s.body)
		w.Header().Set("Content-Type", "application/json")
		err := s.openBody(r)
		if err == nil {
			err = s.call.Start(true, nil)
		}
		if err == nil {
			err = g.calls.stream(impl, s, info, method.Handler)
		}
		s.finish(err)
	}
}

// openBody reads a body of known length at once. A body of unknown length is read while replies are
// written, after which an HTTP/1 connection cannot be reused.
func (s *jsonStream) openBody(r *http.Request) error {
	if r.ContentLength >= 0 {
		body, err := readBody(s.response, r)
		s.body.R = bytes.NewReader(body)
		return err
	}
	if r.ProtoMajor == 1 {
		s.response.Header().Set("Connection", "close")
	}
	s.body.R, s.duplex = r.Body, true
	return s.control.EnableFullDuplex()
}

func (s *jsonStream) Context() context.Context     { return s.ctx }
func (s *jsonStream) SetHeader(metadata.MD) error  { return nil }
func (s *jsonStream) SendHeader(metadata.MD) error { return nil }
func (s *jsonStream) SetTrailer(metadata.MD)       {}

func (s *jsonStream) RecvMsg(request any) error {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.bodyEnded {
		return io.EOF
	}
	offset := s.requests.InputOffset()
	text, err := s.nextValue()
	if s.onlyRequest && err == nil {
		// Read on to the end of the body. Only then does net/http notice when a client leaves.
		_, err = s.nextValue()
	}
	switch {
	case errors.Is(err, io.EOF) && !s.onlyRequest:
		return io.EOF
	case err != nil && !errors.Is(err, io.EOF):
		return err
	}
	s.call.Consumed(jsonFactor * int(s.requests.InputOffset()-offset))
	return decodeJSON(text, request)
}

func (s *jsonStream) nextValue() (json.RawMessage, error) {
	s.body.N = maxJSONBytes
	var text json.RawMessage
	err := s.requests.Decode(&text)
	switch {
	case err == nil:
		return text, nil
	case errors.Is(err, clientmem.ErrTooManyRequests):
		return nil, err
	case s.body.N == 0:
		return nil, errBodyTooLong
	case errors.Is(err, io.EOF):
		s.bodyEnded = true
		return nil, io.EOF
	}
	return nil, status.Error(codes.InvalidArgument, err.Error())
}

func (s *jsonStream) SendMsg(reply any) error { return s.send(s.ctx, reply) }

func (s *jsonStream) send(ctx context.Context, reply any) error {
	events, isWatch := reply.(*watchReply)
	if isWatch {
		reply = events.message()
	}
	cost := jsonCost(reply.(proto.Message))
	if err := s.call.EnsureMessage(ctx, cost); err != nil {
		return err
	}
	s.call.Queue(cost)
	defer s.call.Sent(cost)
	if isWatch {
		events.from.Release()
	}
	return s.writeLine(`{"result":`, reply.(proto.Message))
}

func (s *jsonStream) writeLine(opening string, message proto.Message) error {
	line, err := appendJSON([]byte(opening), message)
	if err != nil {
		return err
	}
	s.replied = true
	if _, err := (progressWriter{s.response, s.call}).Write(append(line, "}\n"...)); err != nil {
		return err
	}
	return s.control.Flush()
}

// finish reports the handler's error, and waits for any RecvMsg that is still reading the body.
func (s *jsonStream) finish(err error) {
	if err != nil {
		failure := statusOf(err)
		if !s.replied {
			s.response.WriteHeader(runtime.HTTPStatusFromCode(failure.Code()))
		}
		_ = s.writeLine(`{"error":`, failure.Proto()) // a client that has left cannot be told
	}
	if s.duplex {
		_ = s.control.SetReadDeadline(time.Now()) // fails only if reading has failed too
	}
	s.reading.Lock()
	s.bodyEnded = true
	s.reading.Unlock()
}
