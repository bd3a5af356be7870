package keyspace_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// R7: every node numbers revisions densely and names range 1's term, with a replica or without.
func TestEveryNodeServesEveryKey(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 4}, func(t *testing.T, c cluster) {
		for i, n := range c.Nodes {
			if got := c.put(n, "key", strconv.Itoa(i)); got != int64(i)+2 {
				t.Errorf("put %d took revision %d", i, got)
			}
			own := must.Get(on(n).Range(t.Context(), &pb.RangeRequest{Key: []byte("key"), Serializable: true}))
			if got := string(own.Kvs[0].Value); got != strconv.Itoa(i) {
				t.Errorf("a serializable read after put %d on the same node got %s", i, got)
			}
			for _, reader := range c.Nodes {
				c.wantListing(c.Client(reader), "key="+strconv.Itoa(i))
			}
		}
		c.Split("k")
		other := c.rangeOf("key").ID()
		must.Eventually(t, func() error {
			r := c.Leader(other).Replica(other)
			if r.Leadership().Term > c.Leader(wire.FirstRange).Replica(wire.FirstRange).Leadership().Term {
				return nil
			}
			voters := r.Status().Desc.Voters()
			return errors.Join(errors.New("the terms are equal"), r.TransferLeader(t.Context(), voters[rand.IntN(len(voters))].Store()))
		})
		time.Sleep(time.Second)
		leader := c.Leader(wire.FirstRange)
		for _, n := range c.Nodes {
			header := must.Get(on(n).Put(t.Context(), &pb.PutRequest{Key: []byte("key")})).Header
			gotLeader, _ := on(n).Leader()
			if term := leader.Replica(wire.FirstRange).Leadership().Term; header.RaftTerm != term || gotLeader != leader.ID() || header.MemberId != uint64(n.ID()) {
				t.Errorf("%s answers with %v and leader %v, want term %d and leader %v", n.Config.Name, header, gotLeader, term, leader.ID())
			}
		}
	})
}

func TestReadsAcrossRanges(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 4}, func(t *testing.T, c cluster) {
		var old int64
		for i, key := range []string{"e", "a", "g", "c", "b", "f", "d"} {
			if revision := c.put(c.Nodes[0], key, strconv.Itoa(i)); key == "g" {
				old = revision
			}
		}
		c.Split("c", "d", "f")
		for _, n := range c.Nodes {
			client := c.Client(n)
			c.wantListing(client, "a=1 b=4 c=3 d=6 e=0 f=5 g=2")
			c.wantListing(client, "a=1 b=4 c=3 d=6 e=0 f=5 g=2", clientv3.WithSerializable())
			c.wantListing(client, "a=1 e=0 g=2", clientv3.WithRev(old))
			c.wantListing(client, "g=2 f=5 e=0", clientv3.WithLimit(3), clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend))
			c.wantListing(client, "e=0 a=1", clientv3.WithLimit(2), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
			for limit := int64(1); limit <= 8; limit++ {
				page := must.Get(client.Get(t.Context(), "", clientv3.WithPrefix(), clientv3.WithLimit(limit)))
				if page.Count != 7 || int64(len(page.Kvs)) != min(limit, 7) || page.More != (limit < 7) {
					t.Errorf("limit %d: %s, count %d, more %v", limit, listing(page), page.Count, page.More)
				}
			}
		}
	})
}

func TestLargeReadsAndStreams(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 4}, func(t *testing.T, c cluster) {
		const count = 60
		for i := range count {
			c.put(c.Nodes[0], fmt.Sprintf("%02d", i), strings.Repeat("v", 40<<10))
		}
		c.Split("20", "45")
		for _, n := range c.Nodes {
			all := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}
			if got := must.Get(on(n).Range(t.Context(), all)); len(got.Kvs) != count {
				t.Errorf("%s read %d keys", n.Config.Name, len(got.Kvs))
			}
			all.Limit = count - 1
			var chunks []*pb.RangeResponse
			keys := 0
			must.Succeed(t, on(n).RangeStream(t.Context(), all, func(chunk *pb.RangeStreamResponse) error {
				c.put(n, "50a", "written after the stream began")
				must.Get(on(n).DeleteRange(t.Context(), &pb.DeleteRangeRequest{Key: []byte("50a")}))
				for _, kv := range chunk.RangeResponse.Kvs {
					if want := fmt.Sprintf("%02d", keys); string(kv.Key) != want {
						t.Errorf("streamed %s, want %s", kv.Key, want)
					}
					keys++
				}
				chunks = append(chunks, chunk.RangeResponse)
				return nil
			}))
			if last := chunks[len(chunks)-1]; len(chunks) < 3 || keys != count-1 || last.Count != count || !last.More || last.Header == nil || chunks[0].Header != nil {
				t.Errorf("%s streamed %d keys in %d chunks, with count %d and more %v", n.Config.Name, keys, len(chunks), last.Count, last.More)
			}
		}
	})
}

func TestLeaseKeysSpanRanges(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		client := c.Client()
		revoked, expiring := must.Get(client.Grant(ctx, 600)).ID, must.Get(client.Grant(ctx, 5)).ID
		attach := func(id clientv3.LeaseID, keys ...string) {
			for _, key := range keys {
				must.Get(client.Put(ctx, key, "", clientv3.WithLease(id)))
			}
		}
		attach(revoked, "a", "n")
		c.Split("m", "t")
		attach(revoked, "u", "z")
		attach(expiring, "b", "o")
		c.Split("w")
		must.Succeed(t, on(c.Nodes[1]).Merge(ctx, []byte("t")))
		if _, err := client.Put(ctx, "x", "", clientv3.WithLease(99)); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("a put with an unknown lease got %v", err)
		}
		if got := fmt.Sprintf("%s", must.Get(client.TimeToLive(ctx, revoked, clientv3.WithAttachedKeys())).Keys); got != "[a n u z]" {
			t.Errorf("the lease holds %s", got)
		}

		events := watchAll(ctx, client, must.Get(client.Get(ctx, "a")).Header.Revision)
		revision := must.Get(client.Revoke(ctx, revoked)).Header.Revision
		var got []string
		for len(got) < 6 {
			for _, event := range must.Get(events()) {
				got = append(got, fmt.Sprintf("%s:%v", event.Kv.Key, event.Kv.ModRevision == revision))
			}
		}
		if want := "[a:true n:true u:true z:true b:false o:false]"; fmt.Sprint(got) != want {
			t.Errorf("deleted %v, want %s", got, want)
		}
		if _, err := client.Put(ctx, "z", "", clientv3.WithLease(revoked)); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("a put with the revoked lease got %v", err)
		}
		c.wantListing(client, "")
	})
}

// R5: what one watcher has left sorted does not hide changes from the next, after a split, a merge or a sweep.
func TestBacklogFollowsItsRange(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // or the collector would take what is left
	withCluster(t, testcluster.Options{Nodes: 1}, func(t *testing.T, c cluster) {
		ctx, k, written := t.Context(), on(c.Nodes[0]), 0
		write := func(keys int) {
			for range keys / 100 {
				txn := &pb.TxnRequest{}
				for range 100 {
					put := &pb.PutRequest{Key: fmt.Appendf(nil, "%c%d", "az"[written%2], written%200)}
					txn.Success, written = append(txn.Success, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}}), written+1
				}
				must.Get(k.Txn(ctx, txn))
			}
		}
		first := func() *statemachine.State { return must.Get(c.Nodes[0].Replica(wire.FirstRange).State()) }
		wantChanges := func(s *statemachine.State, after int64, want int) {
			t.Helper()
			if got := len(must.Get(s.Changes(ctx, &wire.ChangesRequest{After: after, Through: s.Revision()})).Changes); got != want {
				t.Errorf("%d changes after revision %d, want %d", got, after, want)
			}
		}
		write(2500)
		whole := first()
		c.Split("m")
		wantChanges(first(), 0, 1250)
		wantChanges(whole, 0, 2500)
		must.Succeed(t, k.Merge(ctx, []byte("m")))
		c.put(c.Nodes[0], "b", "")
		wantChanges(first(), 0, 2501)

		write(500)
		unswept, point := first(), c.put(c.Nodes[0], "b", "")
		write(1100)
		must.Get(k.Compact(ctx, &pb.CompactionRequest{Revision: point, Physical: true}))
		wantChanges(first(), point, 1100)
		wantChanges(unswept, 0, 3001)
	})
}

// Ranges that were written one after another do not share each page of history.
func TestPagesStayFullOverManyRanges(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 1}, func(t *testing.T, c cluster) {
		const perRange, size, page = 32, 8 << 10, 128 << 10
		c.Split("b", "c", "d", "e", "f", "g", "h")
		var last int64
		for _, prefix := range "dahcgbfe" {
			for i := range perRange {
				last = c.put(c.Nodes[0], fmt.Sprintf("%c%d", prefix, i), strings.Repeat("v", size))
			}
		}
		pages, changes := 0, 0
		for after := int64(0); after < last; pages++ {
			read := must.Get(on(c.Nodes[0]).Changes(t.Context(), &wire.ChangesRequest{After: after, Through: last, MaxBytes: page}))
			after, changes = read.Through, changes+len(read.Changes)
		}
		if full := 8 * perRange * size / page; changes != 8*perRange || pages > 2*full {
			t.Errorf("%d changes took %d pages, and would fill %d", changes, pages, full)
		}
	})
}

// R1: a compaction and a withdrawn permission hold in every range, on every node, once acknowledged.
func TestCompactionAndAuthCoverAllRanges(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 4}, func(t *testing.T, c cluster) {
		ctx, client := t.Context(), c.Client()
		c.Split("m")
		old := c.put(c.Nodes[0], "z", "1")
		c.put(c.Nodes[0], "z", "2")
		point := c.put(c.Nodes[0], "a", "1")
		if _, err := client.Compact(ctx, point+1); !errors.Is(err, rpctypes.ErrFutureRev) {
			t.Errorf("compacting the next revision got %v", err)
		}
		must.Get(client.Compact(ctx, point, clientv3.WithCompactPhysical()))
		var hashes []uint32
		for _, n := range c.Nodes {
			if _, err := c.Client(n).Get(ctx, "z", clientv3.WithRev(old)); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Errorf("%s read a compacted revision: %v", n.Config.Name, err)
			}
			hashes = append(hashes, must.Get(on(n).HashKV(ctx, &pb.HashKVRequest{})).Hash)
		}
		if len(slices.Compact(hashes)) != 1 {
			t.Errorf("the nodes' hashes are %v", hashes)
		}
		right := c.rangeOf("z").ID()
		if state := must.Get(c.Leader(right).Replica(right).State()); state.Swept() != point {
			t.Errorf("a physical compaction at %d returned with the second range swept to %d", point, state.Swept())
		}

		for _, name := range []string{"root", "user"} {
			must.Get(client.RoleAdd(ctx, name))
			must.Get(client.UserAdd(ctx, name, "secret"))
			must.Get(client.UserGrantRole(ctx, name, name))
		}
		must.Get(client.AuthEnable(ctx))
		as := func(name string, n *testcluster.Node) *clientv3.Client {
			cfg := c.ClientConfig(n)
			cfg.Username, cfg.Password = name, "secret"
			return c.Connect(cfg)
		}
		root := as("root", c.Nodes[0])
		for _, n := range c.Nodes[1:] {
			user := as("user", n)
			for _, op := range []clientv3.Op{clientv3.OpPut("z", "3"), clientv3.OpGet("z"), clientv3.OpDelete("b", clientv3.WithRange("y"))} {
				must.Get(root.RoleGrantPermission(ctx, "user", "a", "zz", clientv3.PermissionType(clientv3.PermReadWrite)))
				must.Get(user.Do(ctx, op))
				must.Get(root.RoleRevokePermission(ctx, "user", "a", "zz"))
				if _, err := user.Do(ctx, op); !errors.Is(err, rpctypes.ErrPermissionDenied) {
					t.Errorf("%s, after the permission was withdrawn: %v", n.Config.Name, err)
				}
			}
		}
	})
}

// J3: history.retention compacts by age.
func TestRetention(t *testing.T) {
	options := testcluster.Options{Configure: func(cfg *config.Config) { cfg.History.Retention = 10 * time.Second }}
	withCluster(t, options, func(t *testing.T, c cluster) {
		old := c.put(c.Nodes[0], "key", "1")
		c.put(c.Nodes[0], "key", "2")
		time.Sleep(8 * time.Second)
		young := c.put(c.Nodes[0], "key", "3")
		c.put(c.Nodes[0], "key", "4")
		client := c.Client()
		c.wantListing(client, "key=1", clientv3.WithRev(old))
		time.Sleep(5 * time.Second)
		c.wantListing(client, "key=3", clientv3.WithRev(young))
		if _, err := client.Get(t.Context(), "key", clientv3.WithRev(old)); !errors.Is(err, rpctypes.ErrCompacted) {
			t.Errorf("a read of history older than the retention got %v", err)
		}
	})
}

func TestMergeRefusesWhatItCannotDo(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		c.Split("m", "m")
		if err := on(c.Nodes[0]).Merge(t.Context(), []byte("n")); err == nil || !strings.Contains(err.Error(), "no range starts") {
			t.Errorf("a merge where there is no boundary got %v", err)
		}
		c.Nodes[2].Stop()
		if err := on(c.Nodes[0]).Merge(t.Context(), []byte("m")); err == nil || !strings.Contains(err.Error(), "down or behind") {
			t.Errorf("a merge with a node down got %v", err)
		}
		c.put(c.Nodes[0], "z", "")
		if got := len(must.Get(on(c.Nodes[0]).Directory(t.Context()))); got != 2 {
			t.Errorf("the directory lists %d ranges", got)
		}
	})
}
