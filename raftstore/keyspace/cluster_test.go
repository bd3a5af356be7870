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
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/testcluster"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/raftstore/keyspace"
	"github.com/flotilla-kv/flotilla/raftstore/storage"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

// cluster is real nodes in one process, on a simulated clock.
type cluster struct {
	*testcluster.Cluster
	t *testing.T
}

func withCluster(t *testing.T, options testcluster.Options, test func(*testing.T, cluster)) {
	testcluster.Simulate(t, func(t *testing.T) { test(t, cluster{testcluster.Start(t, options), t}) })
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func on(n *testcluster.Node) *keyspace.Keyspace { return n.Parts().Keyspace }

func (c cluster) split(keys ...string) {
	c.t.Helper()
	for _, key := range keys {
		check(c.t, on(c.Running()[0]).Split(c.t.Context(), []byte(key), true))
	}
}

func (c cluster) rangeOf(key string) *wire.Descriptor {
	c.t.Helper()
	ranges := must(on(c.Running()[0]).Directory(c.t.Context()))(c.t)
	return ranges[slices.IndexFunc(ranges, func(d *wire.Descriptor) bool { return d.Contains([]byte(key)) })]
}

func (c cluster) lead(id wire.RangeID, n *testcluster.Node) {
	c.t.Helper()
	testcluster.Eventually(c.t, func() error {
		if leader := c.Leader(id); leader != n {
			return errors.Join(errors.New("another node leads"), leader.Replica(id).TransferLeader(c.t.Context(), n.ID()))
		}
		return nil
	})
}

func (c cluster) put(n *testcluster.Node, key, value string) int64 {
	c.t.Helper()
	return must(on(n).Put(c.t.Context(), &pb.PutRequest{Key: []byte(key), Value: []byte(value)}))(c.t).Header.Revision
}

func listing(kvs *clientv3.GetResponse) string {
	var pairs []string
	for _, kv := range kvs.Kvs {
		pairs = append(pairs, string(kv.Key)+"="+string(kv.Value))
	}
	return strings.Join(pairs, " ")
}

func (c cluster) wantListing(client *clientv3.Client, want string, options ...clientv3.OpOption) {
	c.t.Helper()
	if got := listing(must(client.Get(c.t.Context(), "", append(options, clientv3.WithPrefix())...))(c.t)); got != want {
		c.t.Errorf("the store holds %q, want %q", got, want)
	}
}

// watchAll returns a function that waits for the next events. The client's own
// Watch waits on a channel from outside the simulation, which stops its clock.
func watchAll(ctx context.Context, client *clientv3.Client, after int64) func() ([]*mvccpb.Event, error) {
	stream, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	if err == nil {
		create := &pb.WatchCreateRequest{Key: []byte{0}, RangeEnd: []byte{0}, StartRevision: after + 1}
		err = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	}
	return func() ([]*mvccpb.Event, error) {
		if err != nil {
			return nil, err
		}
		reply, err := stream.Recv()
		if reply.GetCanceled() {
			return nil, errors.New(reply.String())
		}
		return reply.GetEvents(), err
	}
}

// R7: every node numbers revisions densely and names range 1's term, with a replica or without.
func TestEveryNodeServesEveryKey(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 4}, func(t *testing.T, c cluster) {
		for i, n := range c.Nodes {
			if got := c.put(n, "key", strconv.Itoa(i)); got != int64(i)+2 {
				t.Errorf("put %d took revision %d", i, got)
			}
			own := must(on(n).Range(t.Context(), &pb.RangeRequest{Key: []byte("key"), Serializable: true}))(t)
			if got := string(own.Kvs[0].Value); got != strconv.Itoa(i) {
				t.Errorf("a serializable read after put %d on the same node got %s", i, got)
			}
			for _, reader := range c.Nodes {
				c.wantListing(c.Client(reader), "key="+strconv.Itoa(i))
			}
		}
		c.split("k")
		other := c.rangeOf("key").ID()
		testcluster.Eventually(t, func() error {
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
			header := must(on(n).Put(t.Context(), &pb.PutRequest{Key: []byte("key")}))(t).Header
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
		c.split("c", "d", "f")
		for _, n := range c.Nodes {
			client := c.Client(n)
			c.wantListing(client, "a=1 b=4 c=3 d=6 e=0 f=5 g=2")
			c.wantListing(client, "a=1 b=4 c=3 d=6 e=0 f=5 g=2", clientv3.WithSerializable())
			c.wantListing(client, "a=1 e=0 g=2", clientv3.WithRev(old))
			c.wantListing(client, "g=2 f=5 e=0", clientv3.WithLimit(3), clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend))
			c.wantListing(client, "e=0 a=1", clientv3.WithLimit(2), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
			for limit := int64(1); limit <= 8; limit++ {
				page := must(client.Get(t.Context(), "", clientv3.WithPrefix(), clientv3.WithLimit(limit)))(t)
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
		c.split("20", "45")
		for _, n := range c.Nodes {
			all := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}
			if got := must(on(n).Range(t.Context(), all))(t); len(got.Kvs) != count {
				t.Errorf("%s read %d keys", n.Config.Name, len(got.Kvs))
			}
			all.Limit = count - 1
			var chunks []*pb.RangeResponse
			keys := 0
			check(t, on(n).RangeStream(t.Context(), all, func(chunk *pb.RangeStreamResponse) error {
				c.put(n, "50a", "written after the stream began")
				must(on(n).DeleteRange(t.Context(), &pb.DeleteRangeRequest{Key: []byte("50a")}))(t)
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
		revoked, expiring := must(client.Grant(ctx, 600))(t).ID, must(client.Grant(ctx, 5))(t).ID
		attach := func(id clientv3.LeaseID, keys ...string) {
			for _, key := range keys {
				must(client.Put(ctx, key, "", clientv3.WithLease(id)))(t)
			}
		}
		attach(revoked, "a", "n")
		c.split("m", "t")
		attach(revoked, "u", "z")
		attach(expiring, "b", "o")
		c.split("w")
		check(t, on(c.Nodes[1]).Merge(ctx, []byte("t")))
		if _, err := client.Put(ctx, "x", "", clientv3.WithLease(99)); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			t.Errorf("a put with an unknown lease got %v", err)
		}
		if got := fmt.Sprintf("%s", must(client.TimeToLive(ctx, revoked, clientv3.WithAttachedKeys()))(t).Keys); got != "[a n u z]" {
			t.Errorf("the lease holds %s", got)
		}

		events := watchAll(ctx, client, must(client.Get(ctx, "a"))(t).Header.Revision)
		revision := must(client.Revoke(ctx, revoked))(t).Header.Revision
		var got []string
		for len(got) < 6 {
			for _, event := range must(events())(t) {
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
				must(k.Txn(ctx, txn))(t)
			}
		}
		first := func() *statemachine.State { return must(c.Nodes[0].Replica(wire.FirstRange).State())(t) }
		wantChanges := func(s *statemachine.State, after int64, want int) {
			t.Helper()
			if got := len(must(s.Changes(ctx, &wire.ChangesRequest{After: after, Through: s.Revision()}))(t).Changes); got != want {
				t.Errorf("%d changes after revision %d, want %d", got, after, want)
			}
		}
		write(2500)
		whole := first()
		c.split("m")
		wantChanges(first(), 0, 1250)
		wantChanges(whole, 0, 2500)
		check(t, k.Merge(ctx, []byte("m")))
		c.put(c.Nodes[0], "b", "")
		wantChanges(first(), 0, 2501)

		write(500)
		unswept, point := first(), c.put(c.Nodes[0], "b", "")
		write(1100)
		must(k.Compact(ctx, &pb.CompactionRequest{Revision: point, Physical: true}))(t)
		wantChanges(first(), point, 1100)
		wantChanges(unswept, 0, 3001)
	})
}

// Ranges that were written one after another do not share each page of history.
func TestPagesStayFullOverManyRanges(t *testing.T) {
	withCluster(t, testcluster.Options{Nodes: 1}, func(t *testing.T, c cluster) {
		const perRange, size, page = 32, 8 << 10, 128 << 10
		c.split("b", "c", "d", "e", "f", "g", "h")
		var last int64
		for _, prefix := range "dahcgbfe" {
			for i := range perRange {
				last = c.put(c.Nodes[0], fmt.Sprintf("%c%d", prefix, i), strings.Repeat("v", size))
			}
		}
		pages, changes := 0, 0
		for after := int64(0); after < last; pages++ {
			read := must(on(c.Nodes[0]).Changes(t.Context(), &wire.ChangesRequest{After: after, Through: last, MaxBytes: page}))(t)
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
		c.split("m")
		old := c.put(c.Nodes[0], "z", "1")
		c.put(c.Nodes[0], "z", "2")
		point := c.put(c.Nodes[0], "a", "1")
		if _, err := client.Compact(ctx, point+1); !errors.Is(err, rpctypes.ErrFutureRev) {
			t.Errorf("compacting the next revision got %v", err)
		}
		must(client.Compact(ctx, point, clientv3.WithCompactPhysical()))(t)
		var hashes []uint32
		for _, n := range c.Nodes {
			if _, err := c.Client(n).Get(ctx, "z", clientv3.WithRev(old)); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Errorf("%s read a compacted revision: %v", n.Config.Name, err)
			}
			hashes = append(hashes, must(on(n).HashKV(ctx, &pb.HashKVRequest{}))(t).Hash)
		}
		if len(slices.Compact(hashes)) != 1 {
			t.Errorf("the nodes' hashes are %v", hashes)
		}
		right := c.rangeOf("z").ID()
		if state := must(c.Leader(right).Replica(right).State())(t); state.Swept() != point {
			t.Errorf("a physical compaction at %d returned with the second range swept to %d", point, state.Swept())
		}

		for _, name := range []string{"root", "user"} {
			must(client.RoleAdd(ctx, name))(t)
			must(client.UserAdd(ctx, name, "secret"))(t)
			must(client.UserGrantRole(ctx, name, name))(t)
		}
		must(client.AuthEnable(ctx))(t)
		as := func(name string, n *testcluster.Node) *clientv3.Client {
			cfg := c.ClientConfig(n)
			cfg.Username, cfg.Password = name, "secret"
			return c.Connect(cfg)
		}
		root := as("root", c.Nodes[0])
		for _, n := range c.Nodes[1:] {
			user := as("user", n)
			for _, op := range []clientv3.Op{clientv3.OpPut("z", "3"), clientv3.OpGet("z"), clientv3.OpDelete("b", clientv3.WithRange("y"))} {
				must(root.RoleGrantPermission(ctx, "user", "a", "zz", clientv3.PermissionType(clientv3.PermReadWrite)))(t)
				must(user.Do(ctx, op))(t)
				must(root.RoleRevokePermission(ctx, "user", "a", "zz"))(t)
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
		c.split("m", "m")
		if err := on(c.Nodes[0]).Merge(t.Context(), []byte("n")); err == nil || !strings.Contains(err.Error(), "no range starts") {
			t.Errorf("a merge where there is no boundary got %v", err)
		}
		c.Nodes[2].Stop()
		if err := on(c.Nodes[0]).Merge(t.Context(), []byte("m")); err == nil || !strings.Contains(err.Error(), "down or behind") {
			t.Errorf("a merge with a node down got %v", err)
		}
		c.put(c.Nodes[0], "z", "")
		if got := len(must(on(c.Nodes[0]).Directory(t.Context()))(t)); got != 2 {
			t.Errorf("the directory lists %d ranges", got)
		}
	})
}

// bank moves money between accounts, and checks the total in every read and after every revision.
type bank struct {
	cluster
	// tolerant allows the errors that a crash causes.
	tolerant  bool
	transfers atomic.Int64
	stop      context.CancelFunc
	workers   sync.WaitGroup
}

const (
	accounts = 12
	balance  = 100
)

func account(i int) string { return fmt.Sprintf("account/%02d", i) }

func openBank(c cluster, tolerant bool) *bank {
	b := &bank{cluster: c, tolerant: tolerant}
	var opened int64
	for i := range accounts {
		opened = c.put(c.Nodes[0], account(i), strconv.Itoa(balance))
	}
	ctx, stop := context.WithCancel(c.t.Context())
	b.stop = stop
	for i, n := range c.Nodes {
		client := c.Client(n)
		b.workers.Go(func() { b.work(ctx, client, rand.New(rand.NewPCG(uint64(i), 0))) })
		b.workers.Go(func() { b.audit(ctx, client, opened) })
	}
	return b
}

func (b *bank) work(ctx context.Context, client *clientv3.Client, random *rand.Rand) {
	for ctx.Err() == nil {
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		if err := b.transfer(ctx, client, random); err != nil && ctx.Err() == nil && !b.tolerant {
			b.t.Errorf("transfer: %v", err)
		}
	}
}

func (b *bank) transfer(ctx context.Context, client *clientv3.Client, random *rand.Rand) error {
	all, err := client.Get(ctx, "account/", clientv3.WithPrefix())
	if err != nil {
		return err
	}
	total, amounts := 0, make([]int, len(all.Kvs))
	for i, kv := range all.Kvs {
		amounts[i], _ = strconv.Atoi(string(kv.Value))
		total += amounts[i]
	}
	if total != accounts*balance || len(amounts) != accounts {
		b.t.Errorf("revision %d holds %s", all.Header.Revision, listing(all))
		return nil
	}
	pair, amount := random.Perm(accounts), random.IntN(10)
	unchanged := func(i int) clientv3.Cmp {
		return clientv3.Compare(clientv3.ModRevision(account(i)), "=", all.Kvs[i].ModRevision)
	}
	resp, err := client.Txn(ctx).If(unchanged(pair[0]), unchanged(pair[1])).Then(
		clientv3.OpPut(account(pair[0]), strconv.Itoa(amounts[pair[0]]-amount)),
		clientv3.OpPut(account(pair[1]), strconv.Itoa(amounts[pair[1]]+amount)),
	).Commit()
	if err == nil && resp.Succeeded {
		b.transfers.Add(1)
	}
	return err
}

func (b *bank) audit(ctx context.Context, client *clientv3.Client, last int64) {
	amounts := map[string]int{}
	for next := watchAll(ctx, client, last); ctx.Err() == nil; {
		events, err := next()
		if err != nil {
			if ctx.Err() == nil && !b.tolerant {
				b.t.Errorf("watch: %v", err)
			}
			time.Sleep(100 * time.Millisecond)
			next = watchAll(ctx, client, last)
		}
		if len(events)%2 != 0 {
			b.t.Errorf("a watcher got part of a transfer: %v", events)
			return
		}
		for pair := range slices.Chunk(events, 2) {
			change := 0
			for _, event := range pair {
				amount, _ := strconv.Atoi(string(event.Kv.Value))
				change += amount - balance - amounts[string(event.Kv.Key)]
				amounts[string(event.Kv.Key)] = amount - balance
			}
			if revision := pair[0].Kv.ModRevision; change != 0 || revision <= last || pair[1].Kv.ModRevision != revision {
				b.t.Errorf("after revision %d a watcher got %v, which changes the total by %d", last, pair, change)
				return
			}
			last = pair[0].Kv.ModRevision
		}
	}
}

// progress waits until some more transfers have gone through.
func (b *bank) progress() {
	b.t.Helper()
	target := b.transfers.Load() + 8
	testcluster.Eventually(b.t, func() error {
		if b.transfers.Load() < target {
			return errors.New("transfers have stopped")
		}
		return nil
	})
}

func (b *bank) close() {
	b.stop()
	b.workers.Wait()
}

// R5, R6: splits, merges, transfers of leadership and a new node cause no
// error, and a watch across ranges gets each event once, in order.
func TestReshapingCausesNoError(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		b := openBank(c, false)
		defer b.close()
		for round := range 3 {
			for _, i := range []int{6, 2, 9} {
				b.progress()
				c.split(account(i))
			}
			for i, key := range []string{"", account(2), account(6), account(9)} {
				b.progress()
				c.lead(c.rangeOf(key).ID(), c.Nodes[(round+i)%3])
			}
			for _, i := range []int{6, 9, 2} {
				b.progress()
				check(t, on(c.Nodes[round]).Merge(t.Context(), []byte(account(i))))
			}
		}
		c.split(account(2), account(4), account(6), account(8))
		added := c.AddNode()
		testcluster.Eventually(t, func() error {
			if len(added.Parts().Store.Replicas()) == 0 {
				return errors.New("nothing has moved to the new node")
			}
			return nil
		})
		for range 5 {
			b.progress()
		}
	})
}

// A power cut during a split or a merge leaves it done or not done, with one owner for each key and no lock.
func TestCrashesWhileReshaping(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		b := openBank(c, true)
		defer b.close()
		random := rand.New(rand.NewPCG(1, 0))
		for round := range 9 {
			driver, key := on(c.Nodes[round%3]), []byte(account(1+random.IntN(3)*4))
			victims := c.Nodes[random.IntN(3):][:1]
			if round%3 == 2 {
				victims = c.Nodes
			}
			var reshaping sync.WaitGroup
			reshaping.Go(func() {
				if driver.Merge(t.Context(), key) != nil {
					_ = driver.Split(t.Context(), key, true) // The crash may cut it short.
				}
			})
			// Simulated time stands still while a node works, so count its steps instead.
			for range random.IntN(6) {
				select {
				case <-c.Nodes[0].Replica(wire.FirstRange).Changed():
				case <-time.After(100 * time.Millisecond):
				}
			}
			for _, n := range victims {
				n.Crash()
			}
			reshaping.Wait()
			for _, n := range victims {
				n.Start()
			}
			c.WaitReady()
			b.progress()
		}
		b.close()
		testcluster.Eventually(t, c.settled)
	})
}

// settled returns nil if every node's replicas are unlocked, and own each key once.
func (c cluster) settled() error {
	for _, n := range c.Nodes {
		var ranges []*wire.Descriptor
		for _, r := range n.Parts().Store.Replicas() {
			state, err := r.State()
			if err != nil || state.Locked() {
				return fmt.Errorf("range %d on %s is locked or unavailable: %v", r.RangeID(), n.Config.Name, err)
			}
			ranges = append(ranges, state.Desc())
		}
		slices.SortFunc(ranges, func(a, b *wire.Descriptor) int { return slices.Compare(a.Start, b.Start) })
		for i, d := range ranges {
			if !slices.Equal(d.End, ranges[(i+1)%len(ranges)].Start) {
				return fmt.Errorf("%s holds %v", n.Config.Name, ranges)
			}
		}
	}
	return nil
}

// R1: a node that slept through a split, or through the end of a merge, does not serve the old value.
func TestStalledLeaderServesNothingOld(t *testing.T) {
	for _, change := range []string{"split", "merge"} {
		t.Run(change, func(t *testing.T) {
			withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
				c.split("m")
				c.put(c.Nodes[0], "z", "old")
				stalled, other := c.Nodes[2], c.Nodes[0]
				right := c.rangeOf("z").ID()
				c.lead(wire.FirstRange, other)
				c.lead(right, stalled)
				// Range 1's news, the merge included, reaches the stalled node only through its applier.
				resume, paused := make(chan struct{}), make(chan struct{})
				if change == "split" {
					stalled.Isolate()
					c.split("t")
				} else {
					first := stalled.Replica(wire.FirstRange)
					go pauseApplying(t, first, paused, resume)
					<-paused
					check(t, on(other).Merge(t.Context(), []byte("m")))
				}
				c.put(other, "z", "new")
				read := make(chan string, 1)
				go func() {
					resp, err := on(stalled).Range(t.Context(), &pb.RangeRequest{Key: []byte("z")})
					read <- fmt.Sprint(resp.GetKvs(), err)
				}()
				time.Sleep(time.Second)
				stalled.Reconnect()
				close(resume)
				if got := <-read; !strings.Contains(got, "new") {
					t.Errorf("the stalled node read %s", got)
				}
				testcluster.Eventually(t, c.settled)
			})
		})
	}
}

// L6: a replica that skips a split by a snapshot keeps no key that it does not own.
func TestSnapshotSkipsASplit(t *testing.T) {
	withCluster(t, testcluster.Options{}, func(t *testing.T, c cluster) {
		c.put(c.Nodes[0], "z", "deleted later")
		absent := c.Nodes[2]
		absent.Stop()
		c.split("m")
		must(on(c.Nodes[0]).DeleteRange(t.Context(), &pb.DeleteRangeRequest{Key: []byte("z")}))(t)
		missed := must(c.Leader(wire.FirstRange).Replica(wire.FirstRange).State())(t).View().State().AppliedIndex
		value := strings.Repeat("v", 1<<20)
		testcluster.Eventually(t, func() error {
			revision := c.put(c.Nodes[0], "a", value)
			must(on(c.Nodes[0]).Compact(t.Context(), &pb.CompactionRequest{Revision: revision, Physical: true}))(t)
			for _, n := range c.Running() {
				if n.Replica(wire.FirstRange).Storage().FirstIndex() <= missed {
					return errors.New("the log still holds the split")
				}
			}
			return nil
		})
		c.put(c.Nodes[0], "a", "")
		absent.Start()
		absent.WaitReady()
		testcluster.Eventually(t, c.settled)
		for _, r := range absent.Parts().Store.Replicas() {
			state := must(r.State())(t)
			for _, kv := range must(state.At(state.Revision()).Part(t.Context(), &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}))(t).Kvs {
				if !state.Desc().Contains(kv.Key) {
					t.Errorf("range %d keeps %s", r.RangeID(), kv.Key)
				}
			}
		}
		c.wantListing(c.Client(absent), "a=")
	})
}

// pauseApplying keeps a replica from applying, as a repair that finds no source would.
func pauseApplying(t *testing.T, r *raftstore.Replica, paused chan<- struct{}, resume <-chan struct{}) {
	_ = r.Replace(t.Context(), func(context.Context) (*storage.Stage, error) {
		close(paused)
		<-resume
		return nil, errors.New("nothing to install")
	})
}
