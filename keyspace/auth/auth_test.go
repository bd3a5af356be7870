package auth

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

var (
	denied   = rpctypes.ErrGRPCPermissionDenied
	badToken = rpctypes.ErrGRPCInvalidAuthToken
	nobody   = rpctypes.ErrGRPCUserEmpty
)

// TestChangeHoldsOnEveryNode guards R1.
func TestChangeHoldsOnEveryNode(t *testing.T) {
	n, root, ann := secured(t)
	other := newNode(t, n.first)
	n.permit(root, authpb.Permission_WRITE, "a", "")
	want(t, nil, other.put(ann, "a"))
	must.Get(n.RoleRevokePermission(root, &pb.AuthRoleRevokePermissionRequest{Role: "dev", Key: []byte("a")}))
	want(t, denied, other.put(ann, "a"))
	must.Get(n.AuthDisable(root, &pb.AuthDisableRequest{}))
	want(t, nil, other.put(t.Context(), "a"))
	must.Get(n.AuthEnable(t.Context(), &pb.AuthEnableRequest{}))
	want(t, nobody, other.RequireUser(t.Context()))
	want(t, badToken, other.put(root, "a"))
}

func TestNeeds(t *testing.T) {
	n, root, ann := secured(t)
	n.permit(root, authpb.Permission_READ, "a", "c")
	n.permit(root, authpb.Permission_READWRITE, "c", "e")
	n.permit(root, authpb.Permission_WRITE, "w", "")
	for id, key := range map[int64]string{1: "w", 2: "a"} {
		n.first.Do(&wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: id}}})
		n.first.Do(&wire.Command{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte(key), Lease: id}}})
	}
	a, c, e, w := []byte("a"), []byte("c"), []byte("e"), []byte("w")
	nested := func(p *pb.PutRequest) Need {
		inner := &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: p}}}}
		return ToTxn(&pb.TxnRequest{Failure: []*pb.RequestOp{{Request: &pb.RequestOp_RequestTxn{RequestTxn: inner}}}})
	}
	for name, test := range map[string]struct{ allowed, refused Need }{
		"range":          {ToRange(&pb.RangeRequest{Key: a, RangeEnd: e}), ToRange(&pb.RangeRequest{Key: a, RangeEnd: []byte{0}})},
		"put":            {ToPut(&pb.PutRequest{Key: w}), ToPut(&pb.PutRequest{Key: a})},
		"put prev_kv":    {ToPut(&pb.PutRequest{Key: c, PrevKv: true}), ToPut(&pb.PutRequest{Key: w, PrevKv: true})},
		"put lease":      {ToPut(&pb.PutRequest{Key: c, Lease: 1}), ToPut(&pb.PutRequest{Key: c, Lease: 2})},
		"delete":         {ToDelete(&pb.DeleteRangeRequest{Key: c, RangeEnd: e}), ToDelete(&pb.DeleteRangeRequest{Key: a, RangeEnd: e})},
		"delete prev_kv": {ToDelete(&pb.DeleteRangeRequest{Key: c, PrevKv: true}), ToDelete(&pb.DeleteRangeRequest{Key: w, PrevKv: true})},
		"compare":        {ToTxn(&pb.TxnRequest{Compare: []*pb.Compare{{Key: a}}}), ToTxn(&pb.TxnRequest{Compare: []*pb.Compare{{Key: w}}})},
		"nested put":     {nested(&pb.PutRequest{Key: w}), nested(&pb.PutRequest{Key: a})},
		"nested lease":   {nested(&pb.PutRequest{Key: w, Lease: 1}), nested(&pb.PutRequest{Key: w, Lease: 2})},
		"revoke":         {toRevokeLease(&wire.RevokeLease{Id: 1}), toRevokeLease(&wire.RevokeLease{Id: 2})},
		"renew":          {ToRenewLeases([]int64{1, 9}), ToRenewLeases([]int64{1, 2})},
		"list leases":    {ToListLeases([]int64{2}), ToListLeases([]int64{2, 1})},
		"lease keys":     {ToReadKeys([][]byte{a}), ToReadKeys([][]byte{a, w})},
		"user":           {ToGrantLease, rootRole},
	} {
		t.Run(name, func(t *testing.T) {
			want(t, nil, n.Check(ann, test.allowed))
			want(t, denied, n.Check(ann, test.refused))
			want(t, nil, n.Check(root, test.refused))
			want(t, nobody, n.Check(t.Context(), test.allowed))
		})
	}
}

func TestKeySetCoversWhatItsSpansDo(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	// Between two neighbours here there is either no key, or none that a span tells apart.
	keys := []string{"a", "a\x00", "a\x00\x00", "b", "b\x00", "b\x00\x00", "c", "c\x00", "c\x00\x00", "d", "d\x00", "d\x00\x00"}
	pick := func() (key, end []byte) {
		i := random.IntN(len(keys))
		if i%3 == 2 {
			i--
		}
		ends := append([]string{"", "\x00"}, keys[i+1:]...)
		return []byte(keys[i]), []byte(ends[random.IntN(len(ends))])
	}
	for range 5000 {
		var spans []statemachine.Span
		granted := map[string]bool{}
		for range random.IntN(5) {
			span := statemachine.SpanOf(pick())
			spans = append(spans, span)
			for _, k := range keys {
				granted[k] = granted[k] || span.Contains([]byte(k))
			}
		}
		key, end := pick()
		covered := true
		for _, k := range keys {
			covered = covered && (granted[k] || !statemachine.SpanOf(key, end).Contains([]byte(k)))
		}
		if got := statemachine.NewSpanSet(spans).Covers(key, end); got != covered {
			t.Fatalf("%q covers %q to %q: got %v", spans, key, end, got)
		}
	}
}

func TestTokenEndsWithItsPassword(t *testing.T) {
	n, root, ann := secured(t)
	must.Get(n.UserChangePassword(root, &pb.AuthUserChangePasswordRequest{Name: "ann", Password: "new"}))
	want(t, badToken, n.RequireUser(ann))
	want(t, nil, n.RequireRoot(root))
	want(t, rpctypes.ErrGRPCAuthFailed, failure(n.Authenticate(t.Context(), &pb.AuthenticateRequest{Name: "ann", Password: "secret"})))
	ann = n.login("ann", "new")
	must.Get(n.UserDelete(root, &pb.AuthUserDeleteRequest{Name: "ann"}))
	want(t, badToken, n.RequireUser(ann))
	want(t, rpctypes.ErrGRPCAuthFailed, failure(n.Authenticate(t.Context(), &pb.AuthenticateRequest{Name: "ann", Password: "new"})))
	must.Get(n.UserAdd(root, &pb.AuthUserAddRequest{Name: "ann", Password: "new"}))
	want(t, badToken, n.RequireUser(ann))
}

func TestTokenExpiresUnlessUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, root, ann := secured(t)
		for range 3 {
			time.Sleep(tokenTTL - time.Second)
			want(t, nil, n.RequireUser(root))
		}
		want(t, badToken, n.RequireUser(ann))
		time.Sleep(tokenTTL + time.Second)
		want(t, badToken, n.RequireUser(root))
	})
}

func TestTokenLastsFromTheEndOfItsCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, root, _ := secured(t)
		release := n.KeepToken(root)
		want(t, nil, n.RequireUser(root))
		time.Sleep(2 * tokenTTL)
		release()
		time.Sleep(tokenTTL - time.Second)
		want(t, nil, n.RequireUser(root))
		time.Sleep(tokenTTL + time.Second)
		defer n.KeepToken(root)()
		want(t, badToken, n.RequireUser(root))
	})
}

func TestAlteredTokenIsRefused(t *testing.T) {
	n, _, ann := secured(t)
	token := credentialsOf(ann).token
	want(t, nil, n.RequireUser(metadata.NewIncomingContext(t.Context(), metadata.Pairs("authorization", "Bearer "+token))))
	raw := must.Get(base64.RawURLEncoding.DecodeString(token))
	for i := range raw {
		want(t, badToken, n.RequireUser(withToken(t.Context(), base64.RawURLEncoding.EncodeToString(raw[:i]))))
		raw[i] ^= 1
		want(t, badToken, n.RequireUser(withToken(t.Context(), base64.RawURLEncoding.EncodeToString(raw))))
		raw[i] ^= 1
	}
}

func FuzzToken(f *testing.F) {
	user := &wire.User{Name: "ann", PasswordEpoch: 1}
	p := &policy{Access: &wire.Access{AuthEnabled: true, TokenKey: []byte("key"), Users: []*wire.User{user}}}
	f.Add("")
	f.Add(issueToken([]byte("other key"), user, time.Unix(1, 0)))
	f.Fuzz(func(t *testing.T, token string) {
		_, _, err := p.identify(credentials{hasToken: true, token: token})
		want(t, badToken, err)
	})
}

func TestCertificateNamesItsUser(t *testing.T) {
	n, root, _ := secured(t)
	must.Get(n.UserAdd(root, &pb.AuthUserAddRequest{Name: "bot", Options: &authpb.UserAddOptions{NoPassword: true}}))
	must.Get(n.UserGrantRole(root, &pb.AuthUserGrantRoleRequest{User: "bot", Role: "root"}))
	showing := func(name string, verified bool) context.Context {
		state := tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Subject: pkix.Name{CommonName: name}}}}
		if verified {
			state.VerifiedChains = [][]*x509.Certificate{state.PeerCertificates}
		}
		return peer.NewContext(t.Context(), &peer.Peer{AuthInfo: grpccredentials.TLSInfo{State: state}})
	}
	want(t, nil, n.put(showing("bot", true), "a"))
	want(t, nobody, n.put(showing("bot", false), "a"))
	want(t, denied, n.put(showing("stranger", true), "a"))
	want(t, badToken, n.put(withToken(showing("bot", true), "x"), "a"))
	want(t, errNoPasswordUser, failure(n.Authenticate(t.Context(), &pb.AuthenticateRequest{Name: "bot"})))
}

func TestOpenWatchIsCheckedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, root, ann := secured(t)
		want(t, denied, failure(n.PermitWatch(ann, []byte("a"), nil)))
		n.permit(root, authpb.Permission_READ, "a", "")
		permit := must.Get(n.PermitWatch(ann, []byte("a"), nil))

		time.Sleep(2 * tokenTTL)
		root = n.login("root", "secret")
		n.permit(root, authpb.Permission_READ, "b", "")
		want(t, nil, n.RequireRoot(root))
		want(t, nil, permit(t.Context()))

		must.Get(n.RoleDelete(root, &pb.AuthRoleDeleteRequest{Role: "dev"}))
		want(t, nil, n.RequireRoot(root))
		want(t, denied, permit(t.Context()))
	})
}

func TestChecksNeedNoLeader(t *testing.T) {
	n, root, ann := secured(t)
	n.leaderless = true
	want(t, nil, n.RequireRoot(root))
	want(t, denied, n.RequireRoot(ann))
	want(t, denied, n.Check(ann, ToRange(&pb.RangeRequest{Key: []byte("a")})))
}

func TestAlarmsRefuseWrites(t *testing.T) {
	n, ctx := newNode(t, machinetest.New(t)), t.Context()
	alarm := func(action pb.AlarmRequest_AlarmAction, kind pb.AlarmType) {
		n.first.Do(&wire.Command{Op: &wire.Command_Alarm{Alarm: &pb.AlarmRequest{Action: action, Alarm: kind, MemberID: 1}}})
	}
	remove := ToDelete(&pb.DeleteRangeRequest{Key: []byte("a")})
	alarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_NOSPACE)
	want(t, rpctypes.ErrGRPCNoSpace, n.put(ctx, "a"))
	want(t, nil, n.Check(ctx, remove))
	alarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_CORRUPT)
	want(t, rpctypes.ErrGRPCCorrupt, n.put(ctx, "a"))
	want(t, rpctypes.ErrGRPCCorrupt, n.Check(ctx, remove))
	want(t, nil, n.Check(ctx, ToRange(&pb.RangeRequest{Key: []byte("a")})))
	alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_CORRUPT)
	alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_NOSPACE)
	want(t, nil, n.put(ctx, "a"))
}

func TestManagement(t *testing.T) {
	n, root, ann := secured(t)
	before := n.first.State().Access()
	described := before.String()
	invalid := rpctypes.ErrGRPCInvalidAuthMgmt
	want(t, invalid, failure(n.UserDelete(root, &pb.AuthUserDeleteRequest{Name: "root"})))
	want(t, invalid, failure(n.RoleDelete(root, &pb.AuthRoleDeleteRequest{Role: "root"})))
	want(t, invalid, failure(n.UserRevokeRole(root, &pb.AuthUserRevokeRoleRequest{Name: "root", Role: "root"})))
	backwards := &authpb.Permission{Key: []byte("b"), RangeEnd: []byte("a")}
	want(t, invalid, failure(n.RoleGrantPermission(root, &pb.AuthRoleGrantPermissionRequest{Name: "dev", Perm: backwards})))
	want(t, rpctypes.ErrGRPCUserAlreadyExist, failure(n.UserAdd(root, &pb.AuthUserAddRequest{Name: "ann"})))
	want(t, rpctypes.ErrGRPCRoleNotFound, failure(n.UserGrantRole(root, &pb.AuthUserGrantRoleRequest{User: "ann", Role: "x"})))
	want(t, denied, failure(n.UserGrantRole(ann, &pb.AuthUserGrantRoleRequest{User: "ann", Role: "root"})))
	want(t, denied, failure(n.UserGet(ann, &pb.AuthUserGetRequest{Name: "root"})))
	want(t, denied, failure(n.UserList(ann, &pb.AuthUserListRequest{})))
	want(t, denied, failure(n.RoleGet(ann, &pb.AuthRoleGetRequest{Role: "root"})))
	want(t, nil, failure(n.RoleGet(ann, &pb.AuthRoleGetRequest{Role: "dev"})))
	if n.first.State().Access() != before {
		t.Error("a refused call changed the record")
	}

	n.permit(root, authpb.Permission_READ, "a", "")
	must.Get(n.RoleDelete(root, &pb.AuthRoleDeleteRequest{Role: "dev"}))
	n.first.Reopen()
	got := fmt.Sprint(
		must.Get(n.UserGet(ann, &pb.AuthUserGetRequest{Name: "ann"})).Roles, must.Get(n.UserList(root, &pb.AuthUserListRequest{})).Users,
		must.Get(n.RoleList(root, &pb.AuthRoleListRequest{})).Roles, must.Get(n.AuthStatus(t.Context(), &pb.AuthStatusRequest{})).AuthRevision)
	if got != "[] [ann root] [] 8" {
		t.Errorf("got %s", got)
	}
	if before.String() != described {
		t.Error("a change reached an earlier record")
	}
}

func TestEnableNeedsRoot(t *testing.T) {
	n, ctx := newNode(t, machinetest.New(t)), t.Context()
	want(t, rpctypes.ErrGRPCAuthNotEnabled, failure(n.Authenticate(ctx, &pb.AuthenticateRequest{Name: "root"})))
	want(t, rpctypes.ErrGRPCRootUserNotExist, failure(n.AuthEnable(ctx, &pb.AuthEnableRequest{})))
	must.Get(n.UserAdd(ctx, &pb.AuthUserAddRequest{Name: "root"}))
	want(t, rpctypes.ErrGRPCRootRoleNotExist, failure(n.AuthEnable(ctx, &pb.AuthEnableRequest{})))
}

func TestHasherQueueIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, release := newHasher(), make(chan struct{})
		var callers sync.WaitGroup
		for range waitersPerWorker * cap(h.workers) {
			callers.Go(func() { want(t, nil, h.inTurn(t.Context(), func() error { <-release; return nil })) })
		}
		synctest.Wait()
		want(t, rpctypes.ErrGRPCRequestTooManyRequests, h.verify(t.Context(), nil, ""))
		close(release)
		callers.Wait()
	})
}

func TestGateAllocatesNothingWhileAuthIsOff(t *testing.T) {
	n, r, ctx := newNode(t, machinetest.New(t)), &pb.PutRequest{Key: []byte("a")}, t.Context()
	if got := testing.AllocsPerRun(10, func() { want(t, nil, n.Check(ctx, ToPut(r))) }); got != 0 {
		t.Errorf("%v allocations", got)
	}
}
