package statemachine

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// ErrStaleAccess refuses a command that was authorized under an older Access record. The sender authorizes the command again, so clients
// never see this error.
var ErrStaleAccess = errors.New("permissions or alarms have changed")

// ErrStateGone ends a read of a state that was replaced too long ago. No data is lost: the caller should read the newest state.
var ErrStateGone = status.Error(codes.Unavailable, "flotilla: the read was overtaken by later writes; try again")

// readError turns an error of the index into what a client may see, and returns any other as it is.
func readError(err error) error {
	switch {
	case err == nil:
	case errors.Is(err, storage.ErrGone):
		return ErrStateGone
	case errors.Is(err, storage.ErrClosed), errors.Is(err, mst.ErrDamaged):
		return status.Errorf(codes.Unavailable, "flotilla: this node cannot read its index: %v; try again, or on another node", err)
	}
	return err
}

// commandError is an outcome of a command, on which all replicas agree. Any other error concerns one node only, and must not decide what an
// entry does. To callers outside the package it looks like the error that Err returns.
type commandError struct {
	failure wire.Failure
	lost    string // See wire.Result.Lost.
}

var (
	errCompacted      = &commandError{failure: wire.Failure_COMPACTED}
	errFutureRevision = &commandError{failure: wire.Failure_FUTURE_REVISION}
	errKeyNotFound    = &commandError{failure: wire.Failure_KEY_NOT_FOUND}
)

func (e *commandError) Unwrap() error              { return Err(&wire.Result{Failure: e.failure, Lost: e.lost}) }
func (e *commandError) Error() string              { return e.Unwrap().Error() }
func (e *commandError) GRPCStatus() *status.Status { return status.Convert(e.Unwrap()) }

func lostError(key []byte) *commandError {
	const format = "flotilla: the value of key %.256q is lost for now: no replica can read it. It is kept and tried again; to replace it, put or delete the key"
	return &commandError{wire.Failure_VALUE_LOST, fmt.Sprintf(format, key)}
}

// asLost returns err if it says that a value is lost, and otherwise nil.
func asLost(err error) *commandError {
	if e, ok := errors.AsType[*commandError](err); ok && e.failure == wire.Failure_VALUE_LOST {
		return e
	}
	return nil
}

// remoteSource wraps a Source that may read from other nodes, and turns their gRPC status for a lost value back into a commandError.
// Applying never uses it.
type remoteSource struct{ Source }

func (s remoteSource) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	resp, err := s.Source.Part(ctx, r)
	if status.Code(err) == codes.DataLoss {
		return nil, &commandError{wire.Failure_VALUE_LOST, status.Convert(err).Message()}
	}
	return resp, err
}

var failureErrors = map[wire.Failure]error{
	wire.Failure_COMPACTED:              rpctypes.ErrGRPCCompacted,
	wire.Failure_FUTURE_REVISION:        rpctypes.ErrGRPCFutureRev,
	wire.Failure_KEY_NOT_FOUND:          rpctypes.ErrGRPCKeyNotFound,
	wire.Failure_LEASE_NOT_FOUND:        rpctypes.ErrGRPCLeaseNotFound,
	wire.Failure_LEASE_EXISTS:           rpctypes.ErrGRPCLeaseExist,
	wire.Failure_LEASE_TTL_TOO_LARGE:    rpctypes.ErrGRPCLeaseTTLTooLarge,
	wire.Failure_MEMBER_NOT_FOUND:       rpctypes.ErrGRPCMemberNotFound,
	wire.Failure_ROOT_USER_MISSING:      rpctypes.ErrGRPCRootUserNotExist,
	wire.Failure_ROOT_ROLE_MISSING:      rpctypes.ErrGRPCRootRoleNotExist,
	wire.Failure_USER_EXISTS:            rpctypes.ErrGRPCUserAlreadyExist,
	wire.Failure_USER_NAME_EMPTY:        rpctypes.ErrGRPCUserEmpty,
	wire.Failure_USER_NOT_FOUND:         rpctypes.ErrGRPCUserNotFound,
	wire.Failure_ROLE_EXISTS:            rpctypes.ErrGRPCRoleAlreadyExist,
	wire.Failure_ROLE_NAME_EMPTY:        rpctypes.ErrGRPCRoleEmpty,
	wire.Failure_ROLE_NOT_FOUND:         rpctypes.ErrGRPCRoleNotFound,
	wire.Failure_ROLE_NOT_GRANTED:       rpctypes.ErrGRPCRoleNotGranted,
	wire.Failure_PERMISSION_NOT_GIVEN:   rpctypes.ErrGRPCPermissionNotGiven,
	wire.Failure_PERMISSION_NOT_GRANTED: rpctypes.ErrGRPCPermissionNotGranted,
	wire.Failure_INVALID_AUTH_CHANGE:    rpctypes.ErrGRPCInvalidAuthMgmt,
	wire.Failure_ACCESS_TOO_LARGE:       status.Error(codes.ResourceExhausted, "flotilla: users and roles would exceed 8 MiB"),
	wire.Failure_REPLY_TOO_LARGE:        status.Error(codes.ResourceExhausted, "flotilla: the reply to a Txn that can write would exceed 256 MiB; its writes took effect"),
	wire.Failure_WRITE_TOO_LARGE:        rpctypes.ErrGRPCRequestTooLarge,

	// The failures below are meant for the node that sent the command, not for its client.
	wire.Failure_UNKNOWN_COMMAND:    status.Error(codes.Unimplemented, "flotilla: unknown command"),
	wire.Failure_WRONG_RANGE:        errors.New("the range does not own the command's keys"),
	wire.Failure_STALE_ACCESS:       ErrStaleAccess,
	wire.Failure_NOT_EXPIRED:        errors.New("the lease has not expired"),
	wire.Failure_LEASE_SPANS_RANGES: errors.New("the lease has keys in other ranges"),
	wire.Failure_LEASE_UNREGISTERED: errors.New("the lease is not registered for the key"),
}

// Err returns a result's failure as an error, or nil. It uses etcd's error where there is one.
func Err(r *wire.Result) error {
	switch r.Failure {
	case wire.Failure_NO_FAILURE:
		return nil
	case wire.Failure_VALUE_LOST:
		return status.Error(codes.DataLoss, r.Lost)
	case wire.Failure_REPLY_LOST:
		return status.Error(codes.DataLoss, r.Lost+"; the request's writes took effect")
	}
	if err, ok := failureErrors[r.Failure]; ok {
		return err
	}
	return status.Errorf(codes.Internal, "flotilla: unknown failure %d", r.Failure)
}
