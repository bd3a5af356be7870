package auth

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// This text is etcd's, whose API module does not export the error.
var errNoPasswordUser = status.Error(codes.Unknown, "auth: authentication failed, password was given for no password user")

// change submits a change of users, roles or the auth setting, if the caller has the root role.
func (g *Gate) change(ctx context.Context, change *wire.AuthChange) (*pb.ResponseHeader, error) {
	if _, err := g.Submit(ctx, rootRole, &wire.Command{Op: &wire.Command_Auth{Auth: change}}); err != nil {
		return nil, err
	}
	return g.backend.Header(0), nil
}

// inspect reads the current policy linearizably, and checks the caller against it.
func (g *Gate) inspect(ctx context.Context, need Need) (*policy, error) {
	p, err := g.policy(ctx, true)
	if err != nil {
		return nil, err
	}
	return p, g.check(ctx, p, need)
}

// newPassword hashes a password. It first checks that the caller is root, so that other callers cannot keep bcrypt busy.
func (g *Gate) newPassword(ctx context.Context, password string) ([]byte, error) {
	if err := g.Check(ctx, rootRole); err != nil {
		return nil, err
	}
	return g.passwords.hash(ctx, password)
}

// Authenticate trades a password for a token.
func (g *Gate) Authenticate(ctx context.Context, r *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	p, err := g.policy(ctx, true)
	if err != nil {
		return nil, err
	}
	user := statemachine.FindUser(p.Access, r.Name)
	switch {
	case !p.AuthEnabled:
		return nil, rpctypes.ErrGRPCAuthNotEnabled
	case user.GetNoPassword():
		return nil, errNoPasswordUser
	}
	if err := g.passwords.verify(ctx, user, r.Password); err != nil {
		return nil, err
	}
	// The password or the signing key may have changed during the slow check. The token
	// would be invalid then, and clients do not retry a watch that fails for that reason.
	if now, err := g.policy(ctx, false); err == nil && !now.sameLogin(p, r.Name) {
		return g.Authenticate(ctx, r)
	}
	return &pb.AuthenticateResponse{Header: g.backend.Header(0), Token: issueToken(p.TokenKey, user, time.Now().Add(tokenTTL))}, nil
}

// AuthEnable turns auth on, with a new key, so that no earlier token works.
func (g *Gate) AuthEnable(ctx context.Context, _ *pb.AuthEnableRequest) (*pb.AuthEnableResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_Enable{Enable: []byte(rand.Text())}})
	return &pb.AuthEnableResponse{Header: header}, err
}

// AuthStatus says whether auth is on, to anybody.
func (g *Gate) AuthStatus(ctx context.Context, _ *pb.AuthStatusRequest) (*pb.AuthStatusResponse, error) {
	p, err := g.inspect(ctx, anybody)
	if err != nil {
		return nil, err
	}
	return &pb.AuthStatusResponse{Header: g.backend.Header(0), Enabled: p.AuthEnabled, AuthRevision: p.AuthRevision}, nil
}

// UserAdd adds a user.
func (g *Gate) UserAdd(ctx context.Context, r *pb.AuthUserAddRequest) (_ *pb.AuthUserAddResponse, err error) {
	user := &wire.User{Name: r.Name, NoPassword: r.Options.GetNoPassword()}
	if !user.NoPassword {
		if user.Password, err = g.newPassword(ctx, r.Password); err != nil {
			return nil, err
		}
	}
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_AddUser{AddUser: user}})
	return &pb.AuthUserAddResponse{Header: header}, err
}

// UserChangePassword sets a password or its hash, and ends the user's tokens.
func (g *Gate) UserChangePassword(ctx context.Context, r *pb.AuthUserChangePasswordRequest) (_ *pb.AuthUserChangePasswordResponse, err error) {
	user := &wire.User{Name: r.Name}
	if r.Password != "" {
		if user.Password, err = g.newPassword(ctx, r.Password); err != nil {
			return nil, err
		}
	} else if user.Password, err = base64.StdEncoding.DecodeString(r.HashedPassword); err != nil {
		return nil, errNoPasswordUser
	}
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_ChangePassword{ChangePassword: user}})
	return &pb.AuthUserChangePasswordResponse{Header: header}, err
}

// UserGet returns a user's roles, to root and to that user.
func (g *Gate) UserGet(ctx context.Context, r *pb.AuthUserGetRequest) (*pb.AuthUserGetResponse, error) {
	p, err := g.inspect(ctx, func(ctx context.Context, c caller) error {
		if c.name == r.Name {
			return nil
		}
		return rootRole(ctx, c)
	})
	if err != nil {
		return nil, err
	}
	user := statemachine.FindUser(p.Access, r.Name)
	if user == nil {
		return nil, rpctypes.ErrGRPCUserNotFound
	}
	return &pb.AuthUserGetResponse{Header: g.backend.Header(0), Roles: user.Roles}, nil
}

// UserList returns the users' names in order.
func (g *Gate) UserList(ctx context.Context, _ *pb.AuthUserListRequest) (*pb.AuthUserListResponse, error) {
	p, err := g.inspect(ctx, rootRole)
	if err != nil {
		return nil, err
	}
	return &pb.AuthUserListResponse{Header: g.backend.Header(0), Users: slicesx.Map(p.Users, (*wire.User).GetName)}, nil
}

// RoleGet returns a role's permissions, to root and to those who have the role.
func (g *Gate) RoleGet(ctx context.Context, r *pb.AuthRoleGetRequest) (*pb.AuthRoleGetResponse, error) {
	p, err := g.inspect(ctx, func(ctx context.Context, c caller) error {
		if c.hasRole(r.Role) {
			return nil
		}
		return rootRole(ctx, c)
	})
	if err != nil {
		return nil, err
	}
	role := statemachine.FindRole(p.Access, r.Role)
	if role == nil {
		return nil, rpctypes.ErrGRPCRoleNotFound
	}
	resp := &pb.AuthRoleGetResponse{Header: g.backend.Header(0), Perm: role.KeyPermission}
	if r.Role == statemachine.Root {
		resp.Perm = []*authpb.Permission{{PermType: authpb.Permission_READWRITE, RangeEnd: []byte{0}}}
	}
	return resp, nil
}

// RoleList returns the roles' names in order.
func (g *Gate) RoleList(ctx context.Context, _ *pb.AuthRoleListRequest) (*pb.AuthRoleListResponse, error) {
	p, err := g.inspect(ctx, rootRole)
	if err != nil {
		return nil, err
	}
	names := slicesx.Map(p.Roles, func(role *authpb.Role) string { return string(role.Name) })
	return &pb.AuthRoleListResponse{Header: g.backend.Header(0), Roles: names}, nil
}

// AuthDisable turns auth off.
func (g *Gate) AuthDisable(ctx context.Context, r *pb.AuthDisableRequest) (*pb.AuthDisableResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_Disable{Disable: r}})
	return &pb.AuthDisableResponse{Header: header}, err
}

// UserDelete deletes a user, and ends the user's tokens.
func (g *Gate) UserDelete(ctx context.Context, r *pb.AuthUserDeleteRequest) (*pb.AuthUserDeleteResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_DeleteUser{DeleteUser: r}})
	return &pb.AuthUserDeleteResponse{Header: header}, err
}

// UserGrantRole gives a user a role.
func (g *Gate) UserGrantRole(ctx context.Context, r *pb.AuthUserGrantRoleRequest) (*pb.AuthUserGrantRoleResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_GrantRole{GrantRole: r}})
	return &pb.AuthUserGrantRoleResponse{Header: header}, err
}

// UserRevokeRole takes a role from a user.
func (g *Gate) UserRevokeRole(ctx context.Context, r *pb.AuthUserRevokeRoleRequest) (*pb.AuthUserRevokeRoleResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_RevokeRole{RevokeRole: r}})
	return &pb.AuthUserRevokeRoleResponse{Header: header}, err
}

// RoleAdd adds a role.
func (g *Gate) RoleAdd(ctx context.Context, r *pb.AuthRoleAddRequest) (*pb.AuthRoleAddResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_AddRole{AddRole: r}})
	return &pb.AuthRoleAddResponse{Header: header}, err
}

// RoleDelete deletes a role, and takes it from its users.
func (g *Gate) RoleDelete(ctx context.Context, r *pb.AuthRoleDeleteRequest) (*pb.AuthRoleDeleteResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_DeleteRole{DeleteRole: r}})
	return &pb.AuthRoleDeleteResponse{Header: header}, err
}

// RoleGrantPermission gives a role a permission.
func (g *Gate) RoleGrantPermission(ctx context.Context, r *pb.AuthRoleGrantPermissionRequest) (*pb.AuthRoleGrantPermissionResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_GrantPermission{GrantPermission: r}})
	return &pb.AuthRoleGrantPermissionResponse{Header: header}, err
}

// RoleRevokePermission takes a permission from a role.
func (g *Gate) RoleRevokePermission(ctx context.Context, r *pb.AuthRoleRevokePermissionRequest) (*pb.AuthRoleRevokePermissionResponse, error) {
	header, err := g.change(ctx, &wire.AuthChange{Change: &wire.AuthChange_RevokePermission{RevokePermission: r}})
	return &pb.AuthRoleRevokePermissionResponse{Header: header}, err
}
