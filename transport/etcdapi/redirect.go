package etcdapi

import (
	"context"
	"hash/maphash"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// clientv3 uses its endpoints in turn, whether or not they have a quorum, and logs in before
// each stream. Two things go wrong on a node without a quorum, and each needs its own remedy:
//
//   - A login there yields a rescue token at best (K3), which the client would then use on
//     every node. So loginRedirector refuses it, and the client tries its next endpoint.
//   - With two endpoints, logins and streams alternate, so every stream may come here while
//     no login does. So redirectStream takes this node out of the client's rotation for a while.
//
// Logins cannot be redirected in the second way: it would close connections that still serve
// reads and watches, and a client with no other endpoint could never log in.

const (
	// loginRedirects is how many logins in a row are refused before the client is assumed to have no other endpoint.
	loginRedirects = 5
	// firstMessageWait delays the refusal of a stream. If the refusal came before the client's first
	// message, the client would see only EOF, and give up.
	firstMessageWait = 50 * time.Millisecond
	// gatePause is how long redirectStream keeps new gRPC connections out. It is longer than clientv3
	// waits before it opens a stream again, and shorter than etcdctl's dial timeout.
	gatePause = time.Second
)

var tokenSeed = maphash.MakeSeed()

// loginRedirector counts the refused logins of one connection.
type loginRedirector struct {
	mu sync.Mutex
	// token is a hash of the auth token that came with the last login. It changes when the client has logged in elsewhere.
	token     uint64
	redirects int
	// admitted is true once a login was let through.
	admitted bool
}

// redirect reports whether to refuse a login with errNotSent.
func (r *loginRedirector) redirect(ctx context.Context) bool {
	// Only clientv3 retries a refused login on another endpoint.
	if !isClientV3(ctx) {
		return false
	}
	token := maphash.String(tokenSeed, strings.Join(metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC), ""))
	r.mu.Lock()
	defer r.mu.Unlock()
	if token != r.token {
		r.token, r.redirects = token, 0
	}
	r.redirects = (r.redirects + 1) % (loginRedirects + 1)
	r.admitted = r.admitted || r.redirects == 0
	return r.redirects != 0
}

// loggedInElsewhere reports whether the caller is clientv3, with a token that it did not get on this connection.
func (r *loginRedirector) loggedInElsewhere(ctx context.Context) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.admitted && isClientV3(ctx) && len(metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC)) > 0
}

// redirectStream runs before a stream is refused. If the client has logged in through another node, it
// closes the connection, and pauses the gate so that the client cannot reconnect at once.
func redirectStream(ctx context.Context, gate *joinGate) {
	wait.Sleep(ctx, firstMessageWait)
	if conn := connOf(ctx); conn.logins.loggedInElsewhere(ctx) {
		gate.pausedUntil.Store(new(time.Now().Add(gatePause)))
		_ = conn.socket.Close() // It may be closed already.
	}
}
