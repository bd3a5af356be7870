package placement_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	splitSize = 64 << 10
	deadAfter = 20 * time.Second
)

// fleet is a whole cluster on a fake clock, seen as an operator sees it.
type fleet struct {
	*testcluster.Cluster
	t       *testing.T
	clients map[string]*clientv3.Client
}

func withFleet(t *testing.T, nodes int, test func(*testing.T, *fleet)) {
	t.Parallel()
	testcluster.Simulate(t, func(t *testing.T) {
		test(t, newFleet(t, testcluster.Start(t, testcluster.Options{Nodes: nodes, Configure: func(c *config.Config) {
			c.Ranges = config.Ranges{Replicas: 3, SplitSize: splitSize, DeadAfter: deadAfter}
		}})))
	})
}

func newFleet(t *testing.T, c *testcluster.Cluster) *fleet {
	return &fleet{Cluster: c, t: t, clients: map[string]*clientv3.Client{}}
}

// client returns a client of the first running node.
func (f *fleet) client() *clientv3.Client {
	n := f.Running()[0]
	if f.clients[n.Config.Client.Listen] == nil {
		f.clients[n.Config.Client.Listen] = f.Client(n)
	}
	return f.clients[n.Config.Client.Listen]
}

func (f *fleet) admin() wire.AdminClient { return wire.NewAdminClient(f.client().ActiveConnection()) }

func (f *fleet) status() *wire.ClusterStatus {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), must.Timeout)
	defer cancel()
	status, err := f.admin().Status(ctx, &wire.ClusterStatusRequest{}, grpc.WaitForReady(true))
	must.Succeed(f.t, err)
	return status
}

func (f *fleet) split(keys ...string) {
	f.t.Helper()
	for _, key := range keys {
		_, err := f.admin().Split(f.t.Context(), &wire.BoundaryRequest{Key: []byte(key)})
		must.Succeed(f.t, err)
	}
}

func (f *fleet) remove(id wire.StoreID) error {
	_, err := f.client().MemberRemove(f.t.Context(), uint64(id))
	return err
}

func (f *fleet) members() (names []string) {
	f.t.Helper()
	list, err := f.client().MemberList(f.t.Context())
	must.Succeed(f.t, err)
	for _, m := range list.Members {
		names = append(names, m.Name)
	}
	slices.Sort(names)
	return names
}

// until waits for a status that check accepts.
func (f *fleet) until(check func(*wire.ClusterStatus) error) (status *wire.ClusterStatus) {
	f.t.Helper()
	must.Eventually(f.t, func() error {
		time.Sleep(100 * time.Millisecond)
		status = f.status()
		if err := check(status); err != nil {
			return fmt.Errorf("%w\n%s", err, describe(status))
		}
		return nil
	})
	return status
}

func describe(status *wire.ClusterStatus) string {
	text := strings.Join(status.Problems, "\n")
	for _, r := range status.Ranges {
		text += fmt.Sprintf("\n%v", r)
	}
	return text
}

// settle waits until no range has changed for some rounds, and every node holds its replicas and no others.
func (f *fleet) settle() *wire.ClusterStatus {
	f.t.Helper()
	layout, since := "", time.Now()
	return f.until(func(status *wire.ClusterStatus) error {
		now := ""
		for _, r := range status.Ranges {
			now += fmt.Sprint(r.Id, r.Generation, r.Leader, r.Activity, ";")
			if r.Activity != "" || r.Leader == "" {
				layout = ""
			}
		}
		if now != layout {
			layout, since = now, time.Now()
		}
		if time.Since(since) < 4*time.Second {
			return fmt.Errorf("ranges are still changing")
		}
		for _, n := range f.Running() {
			if summary := nodeCalled(status, n); summary != nil && int(summary.Replicas) != len(n.Parts().RaftStore.Replicas()) {
				return fmt.Errorf("%s holds %d replicas, and should hold %d", summary.Name, len(n.Parts().RaftStore.Replicas()), summary.Replicas)
			}
		}
		return nil
	})
}

// wantHealthy settles, and wants neither status nor verify to find a problem.
func (f *fleet) wantHealthy() *wire.ClusterStatus {
	f.t.Helper()
	status := f.settle()
	if problems := append(f.verify(), status.Problems...); len(problems) > 0 {
		f.t.Fatalf("%q\n%s", problems, describe(status))
	}
	return status
}

func (f *fleet) verify() []string {
	f.t.Helper()
	problems, err := testcluster.Verify(f.t.Context(), f.admin())
	must.Succeed(f.t, err)
	return problems
}

func nodeCalled(status *wire.ClusterStatus, n *testcluster.Node) *wire.NodeSummary {
	for _, summary := range status.Nodes {
		if summary.Id == n.ID().String() {
			return summary
		}
	}
	return nil
}

func holders(r *wire.RangeSummary) (names []string) {
	for _, replica := range r.Replicas {
		names = append(names, replica.Node)
	}
	return names
}

func (f *fleet) want(what string, got []string, want ...string) {
	f.t.Helper()
	if !slices.Equal(got, want) {
		f.t.Fatalf("%s: got %q, want %q", what, got, want)
	}
}

func (f *fleet) wantProblem(text string) {
	f.t.Helper()
	f.until(func(status *wire.ClusterStatus) error {
		if !strings.Contains(strings.Join(status.Problems, "\n"), text) {
			return fmt.Errorf("no problem mentions %q", text)
		}
		return nil
	})
}

func dataKey(i int) string { return fmt.Sprintf("data/%05d", i) }

// fill writes that many keys, of 2 KiB each.
func (f *fleet) fill(keys int) {
	f.t.Helper()
	for batch := range slices.Chunk(rand.New(rand.NewPCG(1, 1)).Perm(keys), 16) {
		var puts []clientv3.Op
		for _, i := range batch {
			puts = append(puts, clientv3.OpPut(dataKey(i), strings.Repeat("v", 2<<10)))
		}
		_, err := f.client().Txn(f.t.Context()).Then(puts...).Commit()
		must.Succeed(f.t, err)
	}
}

func (f *fleet) wantKeys(keys int) {
	f.t.Helper()
	got, err := f.client().Get(f.t.Context(), "data/", clientv3.WithPrefix())
	if must.Succeed(f.t, err); len(got.Kvs) != keys {
		f.t.Fatalf("%d keys, want %d", len(got.Kvs), keys)
	}
}

// load writes and reads back among the filled keys until stop is called. Any error fails the test.
func (f *fleet) load(keys int, nodes ...*testcluster.Node) (stop func()) {
	stopping, cancel := context.WithCancel(f.t.Context())
	var workers sync.WaitGroup
	for i, n := range nodes {
		// Without the client's retries, every error shows.
		kv := clientv3.NewKVFromKVClient(pb.NewKVClient(f.Client(n).ActiveConnection()), nil)
		workers.Go(func() {
			for random := rand.New(rand.NewPCG(uint64(i), 2)); stopping.Err() == nil; time.Sleep(40 * time.Millisecond) {
				key, value := fmt.Sprint(dataKey(random.IntN(keys)), "/", i), fmt.Sprint(random.Uint32())
				if _, err := kv.Put(context.Background(), key, value); err != nil {
					f.t.Errorf("put through %s: %v", n.Config.Name, err)
					return
				}
				if got, err := kv.Get(context.Background(), key); err != nil || len(got.Kvs) != 1 || string(got.Kvs[0].Value) != value {
					f.t.Errorf("get through %s: %v, %v; want %s", n.Config.Name, got, err, value)
					return
				}
			}
		})
	}
	stop = func() { cancel(); workers.Wait() }
	f.t.Cleanup(stop)
	return stop
}
