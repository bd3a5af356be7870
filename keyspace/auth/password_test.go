package auth

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

// K4: a flood of logins on one connection waits behind itself.
func TestLoginFloodLeavesOthersTheirTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := &hasher{workers: make(chan struct{}, 1)}
		check := func() error { time.Sleep(time.Second); return nil }
		flood, stop := context.WithCancel(context.WithValue(t.Context(), quota.ClientKey{}, quota.NewClient()))
		var refused atomic.Int64
		for range 600 {
			go func() {
				if errors.Is(h.inTurn(flood, check), rpctypes.ErrGRPCRequestTooManyRequests) {
					refused.Add(1)
				}
			}()
			synctest.Wait()
		}
		if refused.Load() != 600-512 {
			t.Errorf("%d of 600 logins were refused", refused.Load())
		}
		began := time.Now()
		if err := h.inTurn(context.WithValue(t.Context(), quota.ClientKey{}, quota.NewClient()), check); err != nil || time.Since(began) > 5*time.Second {
			t.Errorf("another connection's login got %v after %v", err, time.Since(began))
		}
		stop()
		time.Sleep(time.Minute)
	})
}
