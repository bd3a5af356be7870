package main

import (
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// statusError is an error that a gRPC call returned.
type statusError interface {
	error
	GRPCStatus() *status.Status
}

// serverStatus returns the server's error that err wraps, or nil.
func serverStatus(err error) *status.Status {
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return status.New(known.Code(), known.Error())
	} else if reply, ok := errors.AsType[statusError](err); ok {
		return reply.GRPCStatus()
	}
	return nil
}

// errorText returns err's text without gRPC's framing, and without the "flotilla: " that starts a node's own messages.
func errorText(err error) string {
	text := err.Error()
	if reply, ok := errors.AsType[statusError](err); ok {
		text = strings.Replace(text, reply.Error(), printable(strings.TrimPrefix(reply.GRPCStatus().Message(), "flotilla: ")), 1)
	}
	return strings.TrimPrefix(text, "flotilla: ")
}

// plainError rewords the error of an admin call for a terminal.
func plainError(err error) error { return explainError(err, "the root role") }

// explainError adds what to do to a server's error. needs names the permission that the command needs.
func explainError(err error, needs string) error {
	reply := serverStatus(err)
	if reply == nil {
		return err
	}
	switch text, cause := errorText(err), reply.Err(); {
	case reply.Code() == codes.Unimplemented:
		return fmt.Errorf("the server is not a Flotilla node of this version: %s", text)
	case reply.Code() == codes.PermissionDenied || errors.Is(cause, rpctypes.ErrGRPCUserEmpty):
		return fmt.Errorf("%s (this needs %s: give --user, or --cert and --key)", text, needs)
	case errors.Is(cause, rpctypes.ErrGRPCNoLeader):
		return fmt.Errorf("%s (there is no quorum, or this node is cut off from it; run `flotilla status`)", text)
	case errors.Is(cause, rpctypes.ErrGRPCTimeout):
		return fmt.Errorf("%s (there may be no quorum; run `flotilla status`)", text)
	case reply.Code() == codes.Unavailable || errors.Is(cause, rpctypes.ErrGRPCRequestTooManyRequests) || errors.Is(cause, rpctypes.ErrGRPCNoSpace):
		return fmt.Errorf("%s (run `flotilla status`)", text)
	default:
		return errors.New(text)
	}
}
