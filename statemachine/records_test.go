package statemachine_test

import (
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

func logAt(r *machinetest.Range, term uint64, leaderTime int64, c *wire.Command) *wire.Result {
	return r.Apply(term, &wire.Entry{LeaderTime: leaderTime, Commands: []*wire.Command{c}}, true).Results[0]
}

func TestLeaseClockCountsOnlyOneLeadersTime(t *testing.T) {
	r := machinetest.New(t)
	for _, step := range []struct {
		term             uint64
		leaderTime, want int64
	}{
		{2, 5000, 0},
		{2, 5300, 300},
		{2, 5200, 300},
		{2, 5400, 400},
		{3, 900_000, 400},
		{3, 900_100, 500},
		{3, 990_000, 1500},
		{4, 1, 1500},
		{4, 11, 1510},
	} {
		logAt(r, step.term, step.leaderTime, renew())
		r.Reopen()
		if got := r.State().LeaseTime(); got != step.want {
			t.Fatalf("%+v: the clock is %d", step, got)
		}
	}
}

// TestExpiryCarriesItsTerm guards F6.
func TestExpiryCarriesItsTerm(t *testing.T) {
	r := machinetest.New(t)
	logAt(r, 2, 1, grant(7, 2))
	logAt(r, 2, 1, grant(8, 2))
	logAt(r, 2, 1001, renew())
	wantFailure(t, logAt(r, 2, 2001, revoke(7, 2)), wire.Failure_NOT_EXPIRED)
	logAt(r, 2, 2002, renew(8))
	wantFailure(t, logAt(r, 3, 1, revoke(7, 2)), wire.Failure_NOT_EXPIRED)
	wantFailure(t, logAt(r, 3, 1, revoke(8, 3)), wire.Failure_NOT_EXPIRED)
	wantFailure(t, logAt(r, 3, 1, revoke(7, 3)), wire.Failure_NO_FAILURE)
	if got := logAt(r, 3, 2, renew(7, 8)).Ttls; got[0] != 0 || got[1] != 2 {
		t.Fatalf("renewed for %v", got)
	}
}

func TestGrantBoundsTTL(t *testing.T) {
	r := machinetest.New(t)
	wantFailure(t, r.Do(grant(1, 9_000_000_001)), wire.Failure_LEASE_TTL_TOO_LARGE)
	if got := r.Do(grant(-1, -5)).Ttls; got[0] != 2 {
		t.Fatalf("granted %v", got)
	}
}

// TestStaleAccessIsRefused guards R1.
func TestStaleAccessIsRefused(t *testing.T) {
	r := machinetest.New(t)
	c := put("a", "1")
	c.AccessEpoch = r.State().Access().Epoch
	wantFailure(t, r.Do(c), wire.Failure_NO_FAILURE)
	r.Do(&wire.Command{Op: &wire.Command_Auth{Auth: &wire.AuthChange{Change: &wire.AuthChange_AddUser{AddUser: &wire.User{Name: "u"}}}}})
	r.Reopen()
	wantFailure(t, r.Do(c), wire.Failure_STALE_ACCESS)
}

func TestMemberCannotUndoItsRemoval(t *testing.T) {
	r := machinetest.New(t)
	register := func(store uint64, name string) {
		r.Do(&wire.Command{Op: &wire.Command_RegisterMember{RegisterMember: &wire.Member{StoreId: store, Name: name}}})
	}
	set := func(store uint64, state wire.Member_State) *wire.Result {
		return r.Do(&wire.Command{Op: &wire.Command_SetMemberState{SetMemberState: &wire.SetMemberState{StoreId: store, State: state}}})
	}
	register(9, "old")
	r.Do(&wire.Command{Op: &wire.Command_OpenCluster{OpenCluster: &wire.OpenCluster{}}})
	register(3, "other")
	wantFailure(t, set(9, wire.Member_REMOVED), wire.Failure_NO_FAILURE)
	register(9, "new")
	wantFailure(t, set(9, wire.Member_ACTIVE), wire.Failure_MEMBER_NOT_FOUND)
	wantFailure(t, set(5, wire.Member_DRAINING), wire.Failure_MEMBER_NOT_FOUND)
	r.Reopen()
	got := &wire.Cluster{Members: r.State().Members(), Open: r.State().IsOpen()}
	want := &wire.Cluster{Open: true, Members: []*wire.Member{{StoreId: 3, Name: "other"}, {StoreId: 9, Name: "new", State: wire.Member_REMOVED}}}
	if !proto.Equal(got, want) {
		t.Fatalf("got %v", got)
	}
}

func TestImageSurvivesRestore(t *testing.T) {
	want := statemachine.Image{
		Revision: 40, Compacted: 30, AuthEnabled: true, AuthRevision: 9,
		Leases: []statemachine.LeaseImage{{ID: 2, TTL: 60, Remaining: 5}, {ID: 1, TTL: 10, Remaining: 10}},
		Users: []*authpb.User{
			{Name: []byte("cert"), Roles: []string{"r"}, Options: &authpb.UserAddOptions{NoPassword: true}},
			{Name: []byte("root"), Password: []byte("hash"), Roles: []string{"root"}, Options: &authpb.UserAddOptions{}},
		},
		Roles: []*authpb.Role{{Name: []byte("r"), KeyPermission: []*authpb.Permission{{Key: []byte("a")}}}},
	}
	r := machinetest.Load(t, func(l *storage.Loader) []byte { return must.Get(want.Restore([]byte("key"), l.SetRecord)) })
	if got := r.State().Image(); fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("got %v\nwant %v", got, want)
	}
	if got := r.Do(putCommand(&pb.PutRequest{Key: []byte("a"), Lease: 2})); got.Revision != 41 {
		t.Fatalf("the first put: %v", got)
	}

	want.Users[0].Name = []byte{0xff}
	if _, err := want.Restore(nil, nil); err == nil {
		t.Fatal("restored a name that is not UTF-8")
	}
}

func TestQuickRenewalsShareOneDeadline(t *testing.T) {
	const ttl = 16
	r := machinetest.New(t)
	logAt(r, 2, 1, grant(7, ttl))
	deadlines := map[int64]bool{}
	for now := int64(10); now <= 3000; now += 10 {
		logAt(r, 2, 1+now, renew(7))
		deadline := r.State().Lease(7).Deadline
		if left := deadline - now; left < ttl*1000 || left > (ttl+1)*1000 {
			t.Fatalf("a renewal at %d leaves %d ms", now, left)
		}
		deadlines[deadline] = true
	}
	if len(deadlines) > 3 {
		t.Errorf("the record was written %d times in 3 s", len(deadlines))
	}
}
