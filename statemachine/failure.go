package statemachine

import (
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// These are for the node that sent a command, and never for a client.
var (
	// errWrongRange refuses a command whose keys the range does not own.
	errWrongRange = errors.New("the range does not own the command's keys")
	// ErrStaleAccess refuses a command that was let in under an older Access record.
	ErrStaleAccess = errors.New("permissions or alarms have changed")
	// errNotExpired refuses an expiry from another term, or of a lease that is not due.
	errNotExpired = errors.New("the lease has not expired")
	// errLeaseSpansRanges means that a revocation must be finished by a cross-range commit.
	errLeaseSpansRanges = errors.New("the lease has keys in other ranges")
)

var (
	errUnknownCommand    = status.Error(codes.Unimplemented, "flotilla: unknown command")
	errLeaseUnregistered = errors.New("the lease is not registered for the key")
	errAccessTooLarge    = status.Error(codes.ResourceExhausted, "flotilla: users and roles would exceed 8 MiB")
	errReplyTooLarge     = status.Error(codes.ResourceExhausted, "flotilla: the reply to a Txn that can write would exceed 256 MiB; its writes took effect")
)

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
	wire.Failure_ACCESS_TOO_LARGE:       errAccessTooLarge,
	wire.Failure_REPLY_TOO_LARGE:        errReplyTooLarge,
	wire.Failure_WRITE_TOO_LARGE:        rpctypes.ErrGRPCRequestTooLarge,

	wire.Failure_UNKNOWN_COMMAND:    errUnknownCommand,
	wire.Failure_WRONG_RANGE:        errWrongRange,
	wire.Failure_STALE_ACCESS:       ErrStaleAccess,
	wire.Failure_NOT_EXPIRED:        errNotExpired,
	wire.Failure_LEASE_SPANS_RANGES: errLeaseSpansRanges,
	wire.Failure_LEASE_UNREGISTERED: errLeaseUnregistered,
}

// Err returns a result's failure as an error, in etcd's words where it has
// any, or nil.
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

// fail records err in r if it is a failure of the command. Any other error is
// trouble on this node, and is returned.
func fail(r *wire.Result, err error) error {
	if isLost(err) {
		r.Failure, r.Lost = wire.Failure_VALUE_LOST, status.Convert(err).Message()
		return nil
	}
	for failure, known := range failureErrors {
		if errors.Is(err, known) {
			r.Failure = failure
			return nil
		}
	}
	return err
}

func lostError(key []byte) error {
	return status.Errorf(codes.DataLoss, "flotilla: the value of key %.256q is lost for now: no replica can read it. It is kept and tried again; to replace it, put or delete the key", key)
}

// isLost goes by the code, which survives a trip from another node.
func isLost(err error) bool { return status.Code(err) == codes.DataLoss }
