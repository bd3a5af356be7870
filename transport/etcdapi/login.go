package etcdapi

import (
	"context"
	"hash/maphash"
	"strings"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// loginRedirects is how often a client is sent elsewhere before it is taken to have nowhere else to go.
const loginRedirects = 5

var tokenSeed = maphash.MakeSeed()

// loginRedirector sends one connection's logins to the client's other endpoints while this node has no
// quorum. Here they would get a rescue token at best (K3), which the client would then use on every node.
type loginRedirector struct {
	mu sync.Mutex
	// token is a hash of the one that came with the last login. It changes when the client has logged in elsewhere.
	token     uint64
	redirects int
	// admitted is true once a login was let through.
	admitted bool
}

// redirect reports whether to refuse a login with errNotSent.
func (r *loginRedirector) redirect(ctx context.Context) bool {
	// No other client tries again by itself.
	if !isGoClient(ctx) {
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

// loggedInElsewhere reports whether the caller is etcd's Go client, with a token that it did not get on this connection.
func (r *loginRedirector) loggedInElsewhere(ctx context.Context) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.admitted && isGoClient(ctx) && len(metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC)) > 0
}
