package auth

import (
	"context"
	"maps"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// maxSessions limits how many tokens a node extends after use. Any further token expires tokenTTL after it was issued.
const maxSessions = 1 << 16

// KeepToken counts the caller's token as in use until release is called, so that
// it cannot expire under a long call or an open stream. It does not revive an expired token.
func (g *Gate) KeepToken(ctx context.Context) (release func()) {
	token := credentialsOf(ctx).token
	if _, expires := decodeToken(token); expires.IsZero() || !g.sessions.open(token, expires, time.Now()) {
		return func() {}
	}
	return func() { g.sessions.close(token, time.Now()) }
}

// sessions keeps tokens alive while they are in use, as etcd does: some
// clients authenticate only once.
type sessions struct {
	mu sync.Mutex
	// until is each token's extended expiry. It holds only tokens whose signature has been checked.
	until map[string]time.Time
	// calls counts the open calls of each token.
	calls   map[string]int
	sweepAt time.Time
}

func newSessions() *sessions {
	return &sessions{until: map[string]time.Time{}, calls: map[string]int{}}
}

// alive reports whether a token has not expired. The caller holds s.mu.
func (s *sessions) alive(token string, expires, now time.Time) bool {
	return !now.After(expires) || !now.After(s.until[token]) || s.calls[token] > 0
}

// use extends the life of a token, or fails if it has expired. The caller has checked the signature.
func (s *sessions) use(token string, expires, now time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.alive(token, expires, now) {
		return rpctypes.ErrGRPCInvalidAuthToken
	}
	if now.After(s.sweepAt) {
		maps.DeleteFunc(s.until, func(token string, until time.Time) bool { return !s.alive(token, until, now) })
		s.sweepAt = now.Add(tokenTTL)
	}
	if _, known := s.until[token]; known || len(s.until) < maxSessions {
		s.until[token] = now.Add(tokenTTL)
	}
	return nil
}

// open counts a new call that uses the token. It returns false, and counts nothing, if the token has expired.
func (s *sessions) open(token string, expires, now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.alive(token, expires, now) {
		return false
	}
	s.calls[token]++
	return true
}

func (s *sessions) close(token string, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls[token]--; s.calls[token] == 0 {
		delete(s.calls, token)
	}
	if _, known := s.until[token]; known {
		s.until[token] = now.Add(tokenTTL)
	}
}
