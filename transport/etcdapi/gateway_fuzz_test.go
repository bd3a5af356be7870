package etcdapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

// FuzzJSONStream checks that every body ends, cleanly or with an error that blames the client.
func FuzzJSONStream(f *testing.F) {
	f.Add([]byte(`{"create_request":{"key":"YQ=="}} {"cancel_request":{"watch_id":"1"}}`))
	f.Add([]byte(`{"create_request":{"key":"!"}}`))
	f.Add([]byte(`{"create_request":`))
	f.Fuzz(func(t *testing.T, body []byte) {
		ctx := must.Get(clientmem.NewBudget(mib, mib, nil).Connect(&quota.Conn{}).Open(t.Context(), 1, 0))
		s := &jsonStream{call: clientmem.CallOf(ctx), body: io.LimitedReader{R: bytes.NewReader(body)}}
		s.requests = json.NewDecoder(&s.body)
		for range len(body) + 1 {
			switch err := s.RecvMsg(&pb.WatchRequest{}); {
			case errors.Is(err, io.EOF), errors.Is(err, errBodyTooLong), status.Code(err) == codes.InvalidArgument:
				return
			case err != nil:
				t.Fatalf("got %v, want InvalidArgument", err)
			}
		}
		t.Fatal("the body holds more requests than bytes")
	})
}
