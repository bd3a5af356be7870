package differential

import (
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

// logIn keeps each system's token for the user, if it gives one.
func (p *pair) logIn(user, password string) {
	p.Helper()
	request := &pb.AuthenticateRequest{Name: user, Password: password}
	what, wait := p.begin(methodFor(request), request)
	answers := wait()
	p.compare(what, request, answers)
	want, wantOK := answers.want.reply.(*pb.AuthenticateResponse)
	got, gotOK := answers.got.reply.(*pb.AuthenticateResponse)
	if wantOK && gotOK {
		p.tokens[user] = both[string]{want.Token, got.Token}
	}
}

func (p *pair) enableAuth() {
	p.do(
		&pb.AuthEnableRequest{},
		&pb.AuthUserAddRequest{Name: "root", Password: "secret"},
		&pb.AuthEnableRequest{},
		&pb.AuthUserGrantRoleRequest{User: "root", Role: "root"},
		&pb.AuthEnableRequest{},
	)
	p.logIn("root", "secret")
	p.user = "root"
}

// as sends requests with another user's token.
func (p *pair) as(user string, send func()) {
	before := p.user
	p.user = user
	send()
	p.user = before
}

// authRequest leaves root and passwords alone: hashing is too slow to do at random.
func (p *pair) authRequest() proto.Message {
	user, role := pick(p, "ann", "ann", "bob", "bob", "nobody"), pick(p, "readers", "writers", "readers", "writers", "spare", "")
	key, end := p.span()
	switch p.IntN(24) {
	case 0, 1, 2:
		return &pb.AuthRoleAddRequest{Name: role}
	case 3:
		return &pb.AuthRoleDeleteRequest{Role: pick(p, role, "spare", "spare")}
	case 4, 5, 6, 7, 8, 9:
		return &pb.AuthRoleGrantPermissionRequest{Name: role, Perm: &authpb.Permission{PermType: authpb.Permission_Type(p.IntN(3)), Key: key, RangeEnd: end}}
	case 10, 11, 12, 13:
		return &pb.AuthRoleRevokePermissionRequest{Role: role, Key: key, RangeEnd: end}
	case 14, 15, 16:
		return &pb.AuthUserGrantRoleRequest{User: user, Role: role}
	case 17:
		return &pb.AuthUserRevokeRoleRequest{Name: user, Role: role}
	case 18, 19:
		return &pb.AuthRoleGetRequest{Role: role}
	case 20, 21:
		return &pb.AuthUserGetRequest{Name: user}
	}
	return pick[proto.Message](p, &pb.AuthUserListRequest{}, &pb.AuthRoleListRequest{}, &pb.AuthStatusRequest{})
}

// TestAuth guards R1's promise that a permission is granted or revoked on every node once acknowledged.
func TestAuth(t *testing.T) {
	scenario(t, func(p *pair) {
		p.split()
		p.leases = leaseIDs[:2]
		p.logIn("root", "secret")
		p.do(
			&pb.AuthStatusRequest{}, &pb.AuthDisableRequest{},
			&pb.AuthUserAddRequest{Name: "ann", Password: "ann's"},
			&pb.AuthUserAddRequest{Name: "bob", Password: "bob's"},
		)
		p.enableAuth()
		p.logIn("ann", "ann's")
		p.logIn("bob", "bob's")
		p.tokens["forger"] = both[string]{"forged.1", "forged.1"}

		for range 600 * *scale {
			if p.oneIn(3) {
				p.do(p.authRequest())
				continue
			}
			p.as(pick(p, "ann", "ann", "ann", "bob", "bob", "bob", "root", "root", "", "forger"), func() { userStep(p) })
		}
		p.compareContents()
		operatorCalls(p)
		accountChanges(p)
	})
}

func userStep(p *pair) {
	switch p.IntN(12) {
	case 0:
		p.do(p.authRequest())
	case 1:
		key, end := p.span()
		p.replay(&pb.WatchCreateRequest{Key: key, RangeEnd: end}, 0)
	case 2:
		p.doMethod(rangeStream, p.streamRequest())
	default:
		p.do(p.kvOrLeaseRequest())
	}
}

func operatorCalls(p *pair) {
	for _, user := range []string{"", "forger", "ann", "root"} {
		p.as(user, func() {
			p.attempt(
				&pb.StatusRequest{}, &pb.MemberListRequest{}, &pb.AlarmRequest{}, &pb.HashRequest{}, &pb.HashKVRequest{},
				&pb.DefragmentRequest{}, &pb.SnapshotRequest{}, &pb.CompactionRequest{Revision: 1},
				&pb.MemberRemoveRequest{ID: 404}, &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, MemberID: 404, Alarm: pb.AlarmType_NOSPACE},
			)
		})
	}
}

func accountChanges(p *pair) {
	read := func(user string) { p.as(user, func() { p.do(get("a/1", "")) }) }
	p.do(
		&pb.AuthUserAddRequest{Name: "ann", Password: "again"},
		&pb.AuthUserAddRequest{Password: "no name"},
		&pb.AuthUserAddRequest{Name: "cert", Options: &authpb.UserAddOptions{NoPassword: true}},
		&pb.AuthUserDeleteRequest{Name: "root"},
		&pb.AuthUserDeleteRequest{Name: "nobody"},
		&pb.AuthUserRevokeRoleRequest{Name: "root", Role: "root"},
		&pb.AuthRoleDeleteRequest{Role: "root"},
		&pb.AuthRoleGetRequest{Role: "root"},
		&pb.AuthRoleAddRequest{Name: "root"},
		&pb.AuthRoleGetRequest{Role: "root"},
		&pb.AuthRoleGrantPermissionRequest{Name: "root"},
		&pb.AuthUserGrantRoleRequest{User: "ann", Role: "root"},
		&pb.AuthUserChangePasswordRequest{Name: "nobody", Password: "new"},
		&pb.AuthEnableRequest{},
	)
	p.logIn("cert", "")
	p.logIn("nobody", "secret")
	read("ann")

	p.do(&pb.AuthUserChangePasswordRequest{Name: "ann", Password: "new"})
	read("ann")
	p.logIn("ann", "ann's")
	p.logIn("ann", "new")
	read("ann")

	p.do(&pb.AuthUserDeleteRequest{Name: "bob"})
	read("bob")
	p.do(&pb.AuthUserAddRequest{Name: "bob", Password: "bob's"})
	read("bob")

	p.do(&pb.AuthUserListRequest{}, &pb.AuthStatusRequest{}, &pb.AuthDisableRequest{}, &pb.AuthStatusRequest{})
	read("")
	read("forger")
}
