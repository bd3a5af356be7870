package wire_test

import (
	"bytes"
	"encoding/hex"
	"math/rand/v2"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

type stored struct {
	message proto.Message
	// format1 is what data format 1 wrote, in hex. It must never change.
	format1 string
}

// storedMessages has one of each message that enters a digest or a root.
func storedMessages() []stored {
	desc := &wire.Descriptor{
		RangeId: 2, Start: []byte("a"), End: []byte("m"), Generation: 300, NextReplicaId: 3, ManualStart: true,
		Replicas: []*wire.Replica{{ReplicaId: 1, StoreId: 1 << 63}, {ReplicaId: 2, StoreId: 7, Role: wire.Replica_LEARNER}},
	}
	permission := &authpb.Permission{PermType: -1, Key: []byte("k"), RangeEnd: []byte{0}}
	permission.ProtoReflect().SetUnknown([]byte{0x78, 0x01}) // A newer client may send more than is known here.
	return []stored{
		{desc, "08021201611a016d20ac022a0d080110808080808080808080012a0608021007180130033801"},
		{&wire.RangeState{Desc: &wire.Descriptor{}, AppliedIndex: 900, AppliedTerm: 6, Terms: []*wire.TermStart{{Term: 5, Index: 10}, {}}, Machine: []byte{8, 1}},
			"0a00108407180622040805100a22002a020801"},
		{&wire.Header{
			Revision: 1000, Compaction: &wire.Compaction{Point: 5, Swept: -1, Cursor: []byte("c")}, LeaseClock: &wire.LeaseClock{Now: 1, Term: 2, LeaderTime: 3},
			Sharding: &wire.Sharding{Sharded: true, Lock: &wire.Round{Term: 4, Number: 5}, Ceiling: 2000, LastRangeId: 9},
		}, "08e8071210080518ffffffffffffffffff012201631a0608011002180382010d080112040804100518d00f2009"},
		{&wire.Lease{Id: -2, Ttl: 60, Deadline: 60_000, Revoking: true, Spans: []*wire.KeySpan{{}, {Start: []byte("a"), End: []byte("b")}}},
			"08feffffffffffffffff01103c18e0d40320012a002a060a0161120162"},
		{&wire.Cluster{Open: true, DefaultReplicas: 3, Members: []*wire.Member{{
			StoreId: 1, Name: "é", PeerAddress: "p", ClientUrls: []string{"", "u"}, Zone: "z", State: wire.Member_DRAINING, Replaces: []uint64{0, 128},
		}}}, "0a1808011202c3a91a017022002201752a017a30013a0300800110011803"},
		{&wire.Access{
			Epoch: 1 << 32, AuthEnabled: true, AuthRevision: 4, TokenKey: []byte("t"), LostInTerm: 2,
			Users:  []*wire.User{{Name: "u", Password: []byte("p"), NoPassword: true, Roles: []string{"r"}, PasswordEpoch: 1}},
			Roles:  []*authpb.Role{{Name: []byte("r"), KeyPermission: []*authpb.Permission{permission}}},
			Alarms: []*pb.AlarmMember{{MemberID: 1, Alarm: pb.AlarmType_NOSPACE}},
		}, "088080808010100118042201742a0d0a01751201701801220172280132180a0172121308ffffffffffffffffff0112016b1a010078013a04080110014002"},
		{&wire.Decision{
			Round: &wire.Round{Term: 1, Number: 2}, Revision: 8, Participants: []*wire.Descriptor{{RangeId: 1}}, RevokedLeases: []int64{-1, 1}, Merge: true,
			Changes: []*wire.Change{{
				Op: 1, Adjacent: true, Following: 2, RevokedLease: 3,
				Kv: &mvccpb.KeyValue{Key: []byte("k"), CreateRevision: 7, ModRevision: 8, Version: 2, Value: []byte("v"), Lease: 3},
			}},
		}, "0a040801100210081a02080122180801120e0a016b1007180820022a017630032001280230032a0bffffffffffffffffff01013001"},
	}
}

// TestCanonicalIsWhatFormat1Wrote guards I4.
func TestCanonicalIsWhatFormat1Wrote(t *testing.T) {
	for _, s := range storedMessages() {
		if got := hex.EncodeToString(wire.Canonical(s.message)); got != s.format1 {
			t.Errorf("%T:\n got %s\nwant %s", s.message, got, s.format1)
		}
	}
	if none, empty := wire.Canonical((*wire.Lease)(nil)), wire.Canonical(&wire.Lease{}); none != nil || !bytes.Equal(empty, nil) || empty == nil {
		t.Errorf("no lease gives %#v, and an empty one %#v", none, empty)
	}
}

// TestCanonicalCoversEveryField guards I4. It fails if a stored message gains a field that has no canonical encoding.
func TestCanonicalCoversEveryField(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, s := range storedMessages() {
		for range 200 {
			m, decoded := s.message.ProtoReflect().New(), s.message.ProtoReflect().New().Interface()
			randomize(random, m)
			data := wire.Canonical(m.Interface())
			must.Succeed(t, proto.Unmarshal(data, decoded))
			if !proto.Equal(m.Interface(), decoded) || !bytes.Equal(wire.Canonical(decoded), data) || len(data) != proto.Size(decoded) {
				t.Fatalf("%v came back as %v, from %x", m, decoded, data)
			}
		}
	}
}

func randomize(random *rand.Rand, m protoreflect.Message) {
	for i, fields := 0, m.Descriptor().Fields(); i < fields.Len(); i++ {
		for field, n := fields.Get(i), random.IntN(3); n > 0; n-- {
			if field.IsList() {
				list := m.Mutable(field).List()
				list.Append(randomValue(random, field, list.NewElement()))
			} else {
				m.Set(field, randomValue(random, field, m.NewField(field)))
			}
		}
	}
}

func randomValue(random *rand.Rand, field protoreflect.FieldDescriptor, zero protoreflect.Value) protoreflect.Value {
	n, text := random.Uint64()>>(8*random.IntN(9)), strings.Repeat("x", 70*random.IntN(3))
	if field.Message() != nil {
		randomize(random, zero.Message())
		return zero
	}
	return protoreflect.ValueOf(map[protoreflect.Kind]any{
		protoreflect.BoolKind: n > 0, protoreflect.EnumKind: protoreflect.EnumNumber(n), protoreflect.StringKind: text, protoreflect.BytesKind: []byte(text),
		protoreflect.Int32Kind: int32(n), protoreflect.Int64Kind: int64(n), protoreflect.Uint32Kind: uint32(n), protoreflect.Uint64Kind: n,
	}[field.Kind()])
}
