package inprocess

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// logInBriefly logs in as etcdctl does, which allows two seconds for it.
func logInBriefly(t *testing.T, c *testcluster.Cluster, n *testcluster.Node, user, password string) (*clientv3.Client, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	reply, err := pb.NewAuthClient(c.Client(n).ActiveConnection()).Authenticate(ctx, &pb.AuthenticateRequest{Name: user, Password: password})
	if err != nil {
		return nil, rpctypes.Error(err)
	}
	cfg := c.ClientConfig(n)
	cfg.Token = reply.Token
	return c.Connect(cfg), nil
}

func statusPageCode(t *testing.T, c *testcluster.Cluster, n *testcluster.Node, password string) int {
	request := must.Get(http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+n.Config.Client.Listen+"/status", nil))
	request.SetBasicAuth("root", password)
	response, err := c.HTTPClient().Do(request)
	must.Succeed(t, err)
	defer response.Body.Close()
	return response.StatusCode
}

func saveSnapshot(t *testing.T, client *clientv3.Client) ([]byte, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	file, err := client.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// restoreAlone starts a cluster of one from a snapshot.
func restoreAlone(t *testing.T, snapshot []byte) *testcluster.Cluster {
	c := testcluster.New(t, testcluster.Options{Nodes: 1})
	must.Get(backup.Restore(t.Context(), io.NewSectionReader(bytes.NewReader(snapshot), 0, int64(len(snapshot))), c.Nodes[0].Config.DataDir, backup.RestoreOptions{}))
	c.Nodes[0].Start()
	c.WaitReady()
	return c
}

func recoverAs(t *testing.T, client *clientv3.Client) {
	t.Helper()
	admin := wire.NewAdminClient(client.ActiveConnection())
	plan, err := admin.PlanRecovery(t.Context(), &wire.ClusterStatusRequest{})
	must.Succeed(t, err)
	_, err = admin.Recover(t.Context(), plan)
	must.Succeed(t, err)
}

// TestRescueNeedsNoQuorum guards K3, on a survivor that has restarted and on a node with no replica.
func TestRescueNeedsNoQuorum(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		root, _ := secure(t, c)
		mustPut(t, root, "a")
		mustPut(t, root, "z")
		survivor := c.Nodes[2]
		c.WaitReplicated()
		c.Nodes[0].Crash()
		c.Nodes[1].Crash()
		survivor.Stop()
		survivor.Start()
		time.Sleep(5 * time.Second)

		if _, err := logInBriefly(t, c, survivor, "root", "wrong"); !errors.Is(err, rpctypes.ErrAuthFailed) {
			t.Fatalf("a wrong password: %v", err)
		}
		if _, err := logInBriefly(t, c, survivor, "ann", "secret"); err == nil {
			t.Fatal("a user without the root role logged in without a quorum")
		}
		if _, err := saveSnapshot(t, c.Client(survivor)); err == nil {
			t.Fatal("a caller without a login saved a snapshot")
		}
		if good, bad := statusPageCode(t, c, survivor, "secret"), statusPageCode(t, c, survivor, "wrong"); good != http.StatusOK || bad != http.StatusUnauthorized {
			t.Fatalf("the page answers %d, and %d to a wrong password", good, bad)
		}
		rescuer := must.Get(logInBriefly(t, c, survivor, "root", "secret"))
		if verdict := statusOf(t, rescuer).Verdict; verdict.Problems[0].Kind != "no-quorum" {
			t.Fatalf("the verdict is %v", verdict)
		}
		opensNothingElse := func() {
			t.Helper()
			_, err := pb.NewKVClient(rescuer.ActiveConnection()).Range(t.Context(), &pb.RangeRequest{Key: []byte("a"), Serializable: true})
			if !errors.Is(rpctypes.Error(err), rpctypes.ErrInvalidAuthToken) {
				t.Fatalf("a read with the rescue login: %v", err)
			}
		}
		opensNothingElse()

		restored := restoreAlone(t, must.Get(saveSnapshot(t, rescuer)))
		wantKeys(t, must.Get(logInBriefly(t, restored, restored.Nodes[0], "root", "secret")), "az")

		recoverAs(t, rescuer)
		survivor.WaitReady()
		opensNothingElse()
		wantKeys(t, must.Get(logInBriefly(t, c, survivor, "root", "secret")), "az")
	})
}

// TestRescueGoesByTheNewestCopy guards K3. The node that is asked has missed that auth is on, and then has no copy at all.
func TestRescueGoesByTheNewestCopy(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 5})
		behind, ahead := c.Nodes[4], c.Nodes[3]
		bare := c.AddNode()
		behind.Stop()
		secure(t, c)
		c.WaitReplicated()
		for _, n := range c.Running() {
			n.Stop()
		}
		wantStatus := func(n *testcluster.Node, want codes.Code) {
			t.Helper()
			time.Sleep(5 * time.Second)
			_, err := wire.NewAdminClient(c.Client(n).ActiveConnection()).Status(t.Context(), &wire.ClusterStatusRequest{})
			if status.Code(err) != want {
				t.Fatalf("status of %s without a login: got %v, want %v", n.Config.Name, err, want)
			}
		}
		bare.Start()
		wantStatus(bare, codes.Unavailable)
		behind.Start()
		ahead.Start()
		for _, n := range []*testcluster.Node{bare, behind} {
			wantStatus(n, codes.InvalidArgument)
			statusOf(t, must.Get(logInBriefly(t, c, n, "root", "secret")))
		}
	})
}

// destroy overwrites, on a stopped node, the header of each record that holds a text, and every place of some kinds.
func destroy(t *testing.T, n *testcluster.Node, text string, kinds ...string) {
	path := filepath.Join(n.Config.DataDir, "store.db")
	data, places := must.Get(os.ReadFile(path)), must.Get(storagetest.FindPlaces(n.Config.DataDir))
	var doomed []storagetest.Place
	for _, header := range places["record header"] {
		if rest := data[header.End:]; bytes.Contains(rest[:min(len(rest), len(text)+8)], []byte(text)) {
			// A free page may hold an earlier copy of the record, which a salvage would find.
			sound := data[header.Start : header.End+len(text)]
			for at := 0; bytes.Contains(data[at:], sound); at++ {
				at += bytes.Index(data[at:], sound)
				place := header
				place.Start, place.End = at, at+header.End-header.Start
				doomed = append(doomed, place)
			}
		}
	}
	if len(doomed) == 0 {
		t.Fatalf("no record of %s holds %q", n.Config.Name, text)
	}
	for _, kind := range kinds {
		doomed = append(doomed, places[kind]...)
	}
	for _, p := range doomed {
		copy(data[p.Start+1:p.End], bytes.Repeat([]byte{0xA5}, p.End-p.Start))
	}
	must.Succeed(t, os.WriteFile(path, data, 0o600))
}

// TestRescueWithFirstRangeDamaged guards K3.
func TestRescueWithFirstRangeDamaged(t *testing.T) {
	for _, nodes := range []int{1, 3} {
		for _, secured := range []bool{false, true} {
			testcluster.Simulate(t, func(t *testing.T) {
				c := testcluster.Start(t, testcluster.Options{Nodes: nodes})
				n, doomed := c.Nodes[0], strings.Repeat("doomed", 10)
				must.Succeed(t, n.Parts().Keyspace.Split(t.Context(), []byte("m"), true))
				operator := func() *clientv3.Client { return c.Client(n) }
				if secured {
					secure(t, c)
					operator = func() *clientv3.Client { return must.Get(logInBriefly(t, c, n, "root", "secret")) }
				}
				client := operator()
				mustPut(t, client, "a")
				must.Get(client.Put(t.Context(), "b", doomed))
				mustPut(t, client, "z")
				c.WaitReplicated()
				time.Sleep(5 * time.Second)
				for _, n := range c.Nodes {
					n.Stop()
					// With its index, a replica would know which record it lacks, and serve the others.
					destroy(t, n, doomed, "index page")
				}
				for _, n := range c.Nodes {
					n.Start()
				}
				time.Sleep(10 * time.Second)

				client = operator()
				if verdict := statusOf(t, client).Verdict; verdict.GetReads() || verdict.Problems[0].Kind != "no-sound-replica" {
					t.Fatalf("the verdict is %v", verdict)
				}
				if _, err := wire.NewAdminClient(c.Client(n).ActiveConnection()).Status(t.Context(), &wire.ClusterStatusRequest{}); (err != nil) != secured {
					t.Fatalf("status without a login: %v", err)
				}
				restored := restoreAlone(t, must.Get(saveSnapshot(t, client)))
				if !secured {
					wantKeys(t, restored.Client(), "az")
				}
				recoverAs(t, client)
				c.WaitReady()
				wantKeys(t, operator(), "az")
			})
		}
	}
}

// TestSnapshotOfAPartEndsWithAnError guards K3.
func TestSnapshotOfAPartEndsWithAnError(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, kept, lost := startWithLoneRange(t)
		lost.Crash()
		if _, err := saveSnapshot(t, c.Client(kept)); status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), "no replica of some ranges") {
			t.Fatalf("got %v", err)
		}
	})
}

// recoverStopped approves everything, and gives root a password if the users are lost.
func recoverStopped(n *testcluster.Node) error {
	return n.Recover(flotilla.Recovery{
		UseDamaged: func(error) bool { return true },
		Run: func(ctx context.Context, s *controller.Controller) error {
			plan, err := s.PlanRecovery(ctx)
			if err != nil {
				return err
			}
			plan.RootPassword = must.Get(bcrypt.GenerateFromPassword([]byte("new"), bcrypt.MinCost))
			return s.Recover(ctx, plan)
		},
	})
}

// TestDirectoryIsEnoughToRecover guards K3, where no node has a copy of the users.
func TestDirectoryIsEnoughToRecover(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		root, _ := secure(t, c)
		mustPut(t, root, "a")
		mustPut(t, root, "z")
		c.WaitReplicated()
		time.Sleep(5 * time.Second)
		for _, n := range c.Nodes {
			n.Stop()
			destroy(t, n, "auth\x00")
		}
		for _, n := range c.Nodes {
			n.Start()
		}
		time.Sleep(10 * time.Second)
		n := c.Nodes[0]
		if _, err := wire.NewAdminClient(c.Client(n).ActiveConnection()).Status(t.Context(), &wire.ClusterStatusRequest{}); err == nil || !strings.Contains(err.Error(), "recover --config") {
			t.Fatalf("status with no copy of the users: %v", err)
		}
		if err := recoverStopped(n); !errors.Is(err, storage.ErrLocked) {
			t.Fatalf("recovery of a running node's directory: %v", err)
		}
		n.Stop()
		must.Succeed(t, recoverStopped(n))
		n.Start()
		c.WaitReady()
		if _, err := c.Client().Get(t.Context(), "a"); !errors.Is(err, rpctypes.ErrUserEmpty) {
			t.Fatalf("a read without a login: %v", err)
		}
		wantKeys(t, must.Get(logInBriefly(t, c, n, "root", "new")), "az")
	})
}

// TestLastNodeRecoversFromUnusableData guards K3 and A8.
func TestLastNodeRecoversFromUnusableData(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		mustPut(t, c.Client(), "a")
		mustPut(t, c.Client(), "z")
		c.WaitReplicated()
		time.Sleep(time.Second)
		last, other := c.Nodes[0], c.Nodes[1]
		last.Stop()
		must.Succeed(t, os.Remove(filepath.Join(last.Config.DataDir, "journal.0")))
		if err := recoverStopped(last); err == nil || !strings.Contains(err.Error(), "is running") {
			t.Fatalf("recovery beside a running cluster: %v", err)
		}
		other.Stop()
		c.Nodes[2].Stop()
		must.Succeed(t, recoverStopped(last))
		last.Start()
		last.WaitReady()
		wantKeys(t, c.Client(last), "az")
		other.Start()
		if err := <-other.Failed(); !errors.Is(err, peer.ErrRemoved) {
			t.Fatalf("a former peer that came back: %v", err)
		}
	})
}

// TestInterruptedRecoveryDoesNotVote guards A8: the recovery stops just after it has rebuilt the files.
func TestInterruptedRecoveryDoesNotVote(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		mustPut(t, c.Client(), "a")
		c.WaitReplicated()
		time.Sleep(time.Second)
		for _, n := range c.Nodes {
			n.Stop()
		}
		n := c.Nodes[0]
		must.Succeed(t, os.Remove(filepath.Join(n.Config.DataDir, "journal.0")))
		must.Get(storage.Rescue(n.Config.DataDir, storage.RescueOptions{Header: statemachine.RebuildHeader}))
		startAll(c.Nodes[:2]...)
		wantWaiting(t, c, n, "must not vote again")

		n.Stop()
		c.Nodes[1].Stop()
		must.Succeed(t, recoverStopped(n))
		n.Start()
		wantKeys(t, c.Client(n), "a")
	})
}

// TestDamagedNodeDoesNotEvictRunningPeers guards K3, where the members that run are not seeds.
func TestDamagedNodeDoesNotEvictRunningPeers(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 2})
		others := []*testcluster.Node{c.AddNode(), c.AddNode(), c.AddNode()}
		waitVerdict(t, others[0], "serving 2")
		c.WaitReplicated()
		damaged := c.Nodes[0]
		damaged.Stop()
		c.Nodes[1].Stop()
		must.Succeed(t, os.Remove(filepath.Join(damaged.Config.DataDir, "journal.0")))
		if err := recoverStopped(damaged); err == nil || !strings.Contains(err.Error(), "is running") {
			t.Fatalf("recovery beside a running cluster: %v", err)
		}
		damaged.Start()
		time.Sleep(5 * time.Second)
		mustPut(t, c.Client(others...), "a")
	})
}

// TestLoginPrefersANodeWithAQuorum guards K3: a rescue token is of no use to a client that has a better endpoint.
func TestLoginPrefersANodeWithAQuorum(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		secure(t, c)
		c.WaitReplicated()
		sound := c.Leader(wire.FirstRange)
		cutOff := c.Running(sound)[0]
		cutOff.Isolate()
		time.Sleep(10 * time.Second)
		both, ctx := c.Client(sound, cutOff), t.Context()
		for _, user := range slices.Repeat([]string{"root", "root", "ann"}, 3) {
			time.Sleep(time.Second)
			login, err := both.Authenticate(ctx, user, "secret")
			must.Succeed(t, err)
			// A client that logs in by itself shows its last token each time.
			ctx = metadata.AppendToOutgoingContext(t.Context(), rpctypes.TokenFieldNameGRPC, login.Token)
			cfg := c.ClientConfig(sound)
			cfg.Token = login.Token
			if _, err := c.Connect(cfg).Grant(t.Context(), 60); err != nil {
				t.Fatalf("with a token of %s: %v", user, err)
			}
		}

		cfg := c.ClientConfig(cutOff)
		cfg.Username, cfg.Password, cfg.DialTimeout = "root", "secret", 2*time.Second
		must.Get(saveSnapshot(t, c.Connect(cfg)))
	})
}
