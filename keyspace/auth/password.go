package auth

import (
	"context"
	"runtime"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/wire"
)

// waitersPerWorker bounds the wait for a turn at bcrypt to about half a minute.
const waitersPerWorker = 512

// hasher runs bcrypt on at most half the cores, so that a flood of logins
// cannot starve Raft.
type hasher struct {
	cost    int
	workers chan struct{}
	waiting atomic.Int64
}

func newHasher() *hasher {
	return &hasher{cost: bcrypt.DefaultCost, workers: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2))}
}

func (h *hasher) inTurn(ctx context.Context, work func() error) error {
	done, err := quota.AwaitLogin(ctx)
	if err != nil {
		return err
	}
	defer done()
	defer h.waiting.Add(-1)
	if h.waiting.Add(1) > int64(waitersPerWorker*cap(h.workers)) {
		return rpctypes.ErrGRPCRequestTooManyRequests
	}
	select {
	case h.workers <- struct{}{}:
		defer func() { <-h.workers }()
		return work()
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (h *hasher) hash(ctx context.Context, password string) (hashed []byte, err error) {
	err = h.inTurn(ctx, func() error {
		if hashed, err = bcrypt.GenerateFromPassword([]byte(password), h.cost); err != nil {
			return status.Error(codes.Unknown, err.Error())
		}
		return nil
	})
	return hashed, err
}

// verify checks a user's password. It runs bcrypt even for a nil user, so that timing does not reveal which names exist.
func (h *hasher) verify(ctx context.Context, user *wire.User, password string) error {
	return h.inTurn(ctx, func() error {
		if user == nil {
			_, _ = bcrypt.GenerateFromPassword(nil, h.cost)
		} else if bcrypt.CompareHashAndPassword(user.Password, []byte(password)) == nil {
			return nil
		}
		return rpctypes.ErrGRPCAuthFailed
	})
}
