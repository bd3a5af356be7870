package main

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// fakeNode treats logins and tokens as a node does, with or without a quorum.
type fakeNode struct {
	etcdserverpb.UnimplementedAuthServer
	wire.UnimplementedAdminServer
	wire.UnimplementedBulkServer
	quorum atomic.Bool
	// ingest gets the batch's first key.
	ingest func(first string) error
}

func (n *fakeNode) Authenticate(_ context.Context, r *etcdserverpb.AuthenticateRequest) (*etcdserverpb.AuthenticateResponse, error) {
	switch {
	case r.Name == "lost":
		return nil, status.Error(codes.FailedPrecondition, "flotilla: no copy of the users")
	case n.quorum.Load():
		return &etcdserverpb.AuthenticateResponse{Token: "full"}, nil
	case r.Name == "root":
		return &etcdserverpb.AuthenticateResponse{Token: "rescue"}, nil
	}
	return nil, rpctypes.ErrGRPCNoLeader
}

func checkToken(ctx context.Context) error {
	switch strings.Join(metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC), "") {
	case "":
		return rpctypes.ErrGRPCUserEmpty
	case "full":
		return nil
	}
	return rpctypes.ErrGRPCInvalidAuthToken
}

func (n *fakeNode) Ingest(ctx context.Context, r *wire.IngestRequest) (*wire.IngestResponse, error) {
	if err := checkToken(ctx); err != nil {
		return nil, err
	}
	first, _, _ := wire.Puts(r.Puts).First()
	return &wire.IngestResponse{}, n.ingest(string(first))
}

func (*fakeNode) Verify(_ *wire.VerifyRequest, stream grpc.ServerStreamingServer[wire.Verification]) error {
	return checkToken(stream.Context())
}

func (*fakeNode) Split(context.Context, *wire.BoundaryRequest) (*wire.AdminDone, error) {
	return nil, rpctypes.ErrGRPCNoLeader
}

func (*fakeNode) Merge(context.Context, *wire.BoundaryRequest) (*wire.AdminDone, error) {
	return nil, status.Error(codes.NotFound, "flotilla: no range starts there")
}

// run runs a command against the node, and passes each line of its progress to progress.
func (n *fakeNode) run(ctx context.Context, t *testing.T, args string, in io.Reader, progress func(string)) error {
	server, listener := grpc.NewServer(), listenOnLoopback(t)
	etcdserverpb.RegisterAuthServer(server, n)
	wire.RegisterAdminServer(server, n)
	wire.RegisterBulkServer(server, n)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	root := rootCommand()
	root.SetArgs(append(strings.Fields(args), "--endpoints", listener.Addr().String()))
	root.SetIn(in)
	root.SetOut(io.Discard)
	root.SetErr(lineWriter(progress))
	return root.ExecuteContext(ctx)
}

type lineWriter func(string)

func (w lineWriter) Write(line []byte) (int, error) {
	w(string(line))
	return len(line), nil
}

// sortedListing lists n keys, from "00000".
func sortedListing(n int) io.Reader {
	kvs := make([]string, n)
	for i := range kvs {
		kvs[i] = fmt.Sprintf(`{"key":%q,"value":"dg=="}`, base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%05d", i)))
	}
	return strings.NewReader(`{"kvs":[` + strings.Join(kvs, ",") + "]}")
}

const noQuorumHint = "no leader (there is no quorum, or this node is cut off from it; run `flotilla status`)"

func TestErrorsNameTheCause(t *testing.T) {
	for args, want := range map[string]string{
		"verify --user root:pw":        "etcdserver: " + noQuorumHint,
		"range split k --user root:pw": "etcdserver: " + noQuorumHint,
		"verify --user u:pw":           `log in as "u", which without a quorum needs the root role: etcdserver: ` + noQuorumHint,
		"range merge k":                "no range starts there",
		"import - --user lost:pw":      `log in as "lost": no copy of the users`,
	} {
		if err := new(fakeNode).run(t.Context(), t, args, nil, func(string) {}); err == nil || err.Error() != want {
			t.Errorf("%s: got %v, want %s", args, err, want)
		}
	}
}

func TestImportSaysWhyItWaitsAndLogsInAgain(t *testing.T) {
	for _, user := range []string{"root", "u"} {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			node := &fakeNode{ingest: func(string) error { return nil }}
			err := node.run(t.Context(), t, "import - --user "+user+":pw", sortedListing(wire.MaxPuts+1), func(line string) {
				if strings.Contains(line, "waiting up to") && strings.Contains(line, noQuorumHint) {
					node.quorum.Store(true)
				}
			})
			if err != nil {
				t.Fatal(err)
			}
		})
	}
}

// TestStoppedImportSaysWhatIsWritten stops the second batch once the ninth has come, which shows that the first was
// acknowledged and that the seven between were sent. The input stays open, as a pipe would.
func TestStoppedImportSaysWhatIsWritten(t *testing.T) {
	const written = "\nThe first 8,192 keys of the input are written, and up to 65,536 later ones may be; it is safe to run the import again"
	for _, cause := range []string{
		"interrupted",
		`the batch of keys from "08192" to "16383": etcdserver: permission denied (this needs write permission for every key: give --user, or --cert and --key)`,
	} {
		ctx, interrupt := context.WithCancel(t.Context())
		idle, writer := io.Pipe()
		ninth := make(chan struct{})
		node := &fakeNode{ingest: func(first string) error {
			switch first {
			case "65536":
				close(ninth)
			case "08192":
				if <-ninth; cause == "interrupted" {
					interrupt()
				}
				return rpctypes.ErrGRPCPermissionDenied
			}
			return nil
		}}
		node.quorum.Store(true)
		err := node.run(ctx, t, "import - --user u:pw", io.MultiReader(sortedListing(9*wire.MaxPuts+1), idle), func(string) {})
		if err == nil || err.Error() != cause+written {
			t.Errorf("got %v, want %s", err, cause+written)
		}
		interrupt()
		writer.Close()
	}
}
