package auth

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// tokenTTL is how long a token works after it is issued, on every node, and
// after its last use, on the node that saw that use. It is etcd's default.
const tokenTTL = 5 * time.Minute

// A token is the base64 of: signature, expiry in Unix seconds, the epoch of
// the user's password, and the user's name.
const (
	expiryAt = sha256.Size
	epochAt  = expiryAt + 8
	nameAt   = epochAt + 8
)

func issueToken(key []byte, user *wire.User, expires time.Time) string {
	claims := binary.BigEndian.AppendUint64(nil, uint64(expires.Unix()))
	claims = binary.BigEndian.AppendUint64(claims, user.PasswordEpoch)
	claims = append(claims, user.Name...)
	return base64.RawURLEncoding.EncodeToString(append(sign(key, claims), claims...))
}

// decodeToken returns a token's bytes and expiry without checking its signature. raw is nil for a malformed token.
func decodeToken(token string) (raw []byte, expires time.Time) {
	raw, err := base64.RawURLEncoding.Strict().DecodeString(token)
	if err != nil || len(raw) < nameAt {
		return nil, expires
	}
	return raw, time.Unix(int64(binary.BigEndian.Uint64(raw[expiryAt:])), 0)
}

func sign(key, claims []byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(claims)
	return mac.Sum(nil)
}

// credentials are what a caller presents to prove who it is. A token overrides a certificate.
type credentials struct {
	hasToken        bool
	token           string
	certificateName string
}

func credentialsOf(ctx context.Context) credentials {
	for _, field := range []string{rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger} {
		if values := metadata.ValueFromIncomingContext(ctx, field); len(values) > 0 {
			return credentials{hasToken: true, token: strings.TrimPrefix(values[0], "Bearer ")}
		}
	}
	if p, ok := peer.FromContext(ctx); ok {
		if tls, ok := p.AuthInfo.(grpccredentials.TLSInfo); ok && len(tls.State.VerifiedChains) > 0 {
			return credentials{certificateName: tls.State.VerifiedChains[0][0].Subject.CommonName}
		}
	}
	return credentials{}
}

// identify returns the name that the credentials prove, and when a token says that it expires.
func (p *policy) identify(shown credentials) (name string, expires time.Time, err error) {
	if !shown.hasToken || !p.AuthEnabled {
		return shown.certificateName, expires, nil
	}
	raw, expires := decodeToken(shown.token)
	if raw == nil || !hmac.Equal(raw[:expiryAt], sign(p.TokenKey, raw[expiryAt:])) {
		return "", expires, rpctypes.ErrGRPCInvalidAuthToken
	}
	user := statemachine.FindUser(p.Access, string(raw[nameAt:]))
	if user == nil || user.PasswordEpoch != binary.BigEndian.Uint64(raw[epochAt:]) {
		return "", expires, rpctypes.ErrGRPCInvalidAuthToken
	}
	return user.Name, expires, nil
}

// sameLogin reports whether a token issued to the user under one policy is valid under the other.
func (p *policy) sameLogin(other *policy, name string) bool {
	return hmac.Equal(p.TokenKey, other.TokenKey) &&
		statemachine.FindUser(p.Access, name).GetPasswordEpoch() == statemachine.FindUser(other.Access, name).GetPasswordEpoch()
}
