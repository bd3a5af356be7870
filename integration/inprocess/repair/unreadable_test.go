package repair_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

func wantDataLoss(t *testing.T, err error, key int) {
	t.Helper()
	if status.Code(err) != codes.DataLoss || !strings.Contains(err.Error(), keyName(key)) {
		t.Fatalf("error = %v, want DataLoss that names %s", err, keyName(key))
	}
}

func (n *node) wantUnreadable(key int) {
	n.t.Helper()
	_, err := n.get(n.t.Context(), keyName(key))
	wantDataLoss(n.t, err, key)
}

func (n *node) wantValue(key, want string) {
	n.t.Helper()
	var got string
	must.Eventually(n.t, func() error {
		reply, err := n.client.Get(n.t.Context(), key)
		if err == nil && len(reply.Kvs) > 0 {
			got = string(reply.Kvs[0].Value)
		}
		return err
	})
	if got != want {
		n.t.Fatalf("%s = %q on %s, want %q", key, got, n.Config.Name, want)
	}
}

func (n *node) awaitLostKeys(count uint64) {
	n.t.Helper()
	must.Await(n.t, fmt.Sprint(count, " lost keys"), func() bool { return n.service().Report().LostKeyCount == count })
}

// putIf writes target if a filled key has its value.
func (n *node) putIf(key int, target string) error {
	_, err := n.client.Txn(n.t.Context()).
		If(clientv3.Compare(clientv3.Value(keyName(key)), "=", valueOf(key))).Then(clientv3.OpPut(target, "written")).Commit()
	return err
}

// TestPassingFaultCostsNothing guards K1.
func TestPassingFaultCostsNothing(t *testing.T) {
	aloneAndReplicated(t, 10, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		c.each(func(n *node) { n.spoilValue(5) })
		n.wantUnreadable(5)
		c.each(func(n *node) { n.awaitLostKeys(1) })
		if keys := n.service().Report().LostKeys; len(keys) != 1 || string(keys[0]) != keyName(5) || n.verify().Problem == "" {
			t.Errorf("lost keys = %q, or verify passes", keys)
		}
		c.apply(clientv3.OpPut("later", "x"))
		c.compact()
		time.Sleep(30 * time.Second) // Anything that was removed has left the disk.
		n.Stop()
		n.Start()
		n.awaitLostKeys(1)

		last := c.nodes[len(c.nodes)-1]
		last.unspoil(valueOf(5))
		last.wantValue(keyName(5), valueOf(5))
		if report := last.service().Report(); report.LostKeyCount != 0 {
			t.Errorf("report = %v after the key was read", report)
		}
		c.each(func(n *node) { n.awaitLostKeys(0) })
		c.wantHealed(10)
	})
}

// TestScrubKeepsARecordThatItCannotIdentify guards K1: a salvage would drop the only copy, though the fault may pass.
func TestScrubKeepsARecordThatItCannotIdentify(t *testing.T) {
	simulateNodes(t, 1, 1000, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		n.spoilRecord(500)
		if n.verify().Problem == "" {
			t.Error("verify passes")
		}
		n.unspoil(treeKey(keyName(500)))
		c.wantHealed(1000)
	})
}

func TestLostKeysAreCountedUntilReplaced(t *testing.T) {
	simulateNodes(t, 1, 150, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		n.spoil("<value of ")
		n.wantUnreadable(0)
		n.awaitLostKeys(150)
		c.apply(clientv3.OpPut(keyName(0), "new"), clientv3.OpDelete(keyName(1)))
		must.Succeed(t, n.Parts().Keyspace.Split(t.Context(), []byte(keyName(100)), true))
		n.awaitLostKeys(148)
		if report := n.service().Report(); len(report.LostKeys) != 100 || report.LostKeysByRange[1] != 98 || report.LostKeysByRange[2] != 50 {
			t.Errorf("%d keys are named, and the counts are %v", len(report.LostKeys), report.LostKeysByRange)
		}
	})
}

// TestAbsentVoterHoldsNothingUp guards K1 and A1. It has the only sound copy,
// and must still fail the commands that failed without it.
func TestAbsentVoterHoldsNothingUp(t *testing.T) {
	simulate(t, 10, func(t *testing.T, c *cluster) {
		leader, follower, absent := c.roles()
		absent.Stop()
		leader.spoilValue(5)
		follower.spoilValue(5)
		follower.wantUnreadable(5)
		wantDataLoss(t, follower.putIf(5, "compared"), 5)
		_, err := leader.client.Put(t.Context(), keyName(5), "", clientv3.WithIgnoreValue())
		wantDataLoss(t, err, 5)
		_, err = leader.client.Txn(t.Context()).If(clientv3.Compare(clientv3.Value("key").WithPrefix(), "!=", "")).Then(clientv3.OpPut("compared", "x")).Commit()
		wantDataLoss(t, err, 5)
		must.Succeed(t, follower.putIf(6, "other"))

		absent.Start()
		c.wantHealed(10)
		absent.wantValue("compared", "")
		if replaced := absent.service().Report().ReplacedReplicas; replaced > 0 {
			t.Error("the third voter applied the log otherwise")
		}
		must.Succeed(t, follower.putIf(5, "compared"))
	})
}

// TestCutOffNodeDoesNotCallAValueLost: the others may well have it.
func TestCutOffNodeDoesNotCallAValueLost(t *testing.T) {
	simulate(t, 10, func(t *testing.T, c *cluster) {
		_, n, _ := c.roles()
		n.spoilValue(5)
		n.Isolate()
		_, err := pb.NewKVClient(n.client.ActiveConnection()).Range(t.Context(), &pb.RangeRequest{Key: []byte(keyName(5)), Serializable: true})
		if status.Code(err) != codes.Unavailable || n.service().Report().LostKeyCount != 0 {
			t.Errorf("error = %v, want Unavailable and no lost key", err)
		}
	})
}

// crash cuts the power before the last entries' changes are flushed.
func (c *cluster) crash() {
	c.each(func(n *node) { n.CutPower() })
	c.each((*node).Stop)
}

// TestReplayRepeatsAFailure guards K1: the bytes are back when the entry is applied again.
func TestReplayRepeatsAFailure(t *testing.T) {
	aloneAndReplicated(t, 10, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		c.each(func(n *node) { n.spoilValue(5) })
		wantDataLoss(t, n.putIf(5, "compared"), 5)
		c.crash()
		c.each(func(n *node) { n.unspoil(valueOf(5)) })
		c.each((*node).Start)
		c.each(func(n *node) { n.wantValue("compared", "") })
		c.wantHealed(10)
	})
}

// TestReplayDoesNotUndoAWrite guards K1 and S3: the bytes are gone when the entry is applied again.
func TestReplayDoesNotUndoAWrite(t *testing.T) {
	suspended := func(c *cluster) *node {
		n := c.nodes[0]
		c.each(func(n *node) { must.Succeed(c.t, n.Parts().Engine.Flush(c.t.Context())) })
		must.Succeed(c.t, n.putIf(5, "compared"))
		must.Get(n.client.Put(c.t.Context(), "later", "x"))
		c.crash()
		c.each(func(n *node) { n.spoilValue(5) })
		c.each((*node).Start)
		if cause := n.awaitAlarm(wire.RangeAlarm_UNREPAIRED); !strings.Contains(cause, keyName(5)) {
			c.t.Errorf("cause = %q, want it to name the key", cause)
		}
		return n
	}
	t.Run("the fault passes", func(t *testing.T) {
		aloneAndReplicated(t, 10, func(t *testing.T, c *cluster) {
			n := suspended(c)
			n.unspoil(valueOf(5))
			c.wantHealed(10)
			n.wantValue("compared", "written")
		})
	})
	t.Run("recover", func(t *testing.T) {
		aloneAndReplicated(t, 10, func(t *testing.T, c *cluster) {
			n := suspended(c)
			must.Succeed(t, n.recover(nil))
			n.wantValue("later", "x")
			n.wantUnreadable(5)
			if next := must.Get(n.client.Put(t.Context(), "next", "x")).Header.Revision; next < statemachine.RevisionJump {
				t.Errorf("revision %d may be that of an earlier write", next)
			}
			c.crash()
			c.each(func(n *node) { n.unspoil(valueOf(5)) })
			c.each((*node).Start)
			c.wantHealed(10)
			n.wantValue("compared", "")
		})
	})
}

// TestEntriesOfFormat1KeepTheirOutcome logs what that format did: a command that nobody checked, and then the loss.
func TestEntriesOfFormat1KeepTheirOutcome(t *testing.T) {
	simulate(t, 10, func(t *testing.T, c *cluster) {
		leader, _, late := c.roles()
		c.each(func(n *node) { n.spoilValue(5) })
		key, version := []byte(keyName(5)), itemOf(leader.view().Tree(), treeKey(keyName(5))).Latest()
		late.Stop()
		leader.first().Propose(leader.first().Leadership().Term, &wire.Entry{Commands: []*wire.Command{
			{Op: &wire.Command_Put{Put: &pb.PutRequest{Key: key, IgnoreValue: true}}},
			{Op: &wire.Command_MarkLost{MarkLost: &wire.MarkLost{Key: key, Revision: version.Rev, Op: version.Op}}},
		}}, func(*wire.Results, error) {})
		leader.awaitAlarm(wire.RangeAlarm_UNREPAIRED)
		late.Start()
		c.wantServing()
		c.each((*node).Stop)
		c.each((*node).Start)
		c.each(func(n *node) { n.awaitLostKeys(1) })
		c.apply(clientv3.OpPut(keyName(5), valueOf(5)))
		c.wantHealed(10)
		if got := must.Get(leader.client.Get(t.Context(), keyName(5))).Kvs[0].Version; got != 2 {
			t.Errorf("version = %d, want the first put to have failed", got)
		}
	})
}

func (c *cluster) wantServing() {
	c.t.Helper()
	c.each(func(n *node) { n.wantValue(keyName(0), valueOf(0)) })
}

// TestUnreadableValuesTravel guards K1. One record has lost its value, and one its header too.
func TestUnreadableValuesTravel(t *testing.T) {
	simulate(t, 10, func(t *testing.T, c *cluster) {
		leader, follower, wiped := c.roles()
		for _, n := range []*node{leader, follower} {
			n.spoilValue(5)
			n.spoilRecord(7)
		}
		wiped.Stop()
		must.Succeed(t, os.RemoveAll(wiped.Config.DataDir))
		wiped.Node.Start()
		must.Await(t, "the new replica to vote", func() bool {
			desc := leader.view().State().Desc
			return len(desc.Replicas) == 3 && desc.On(wiped.ID()) != nil && desc.On(wiped.ID()).Role == wire.Replica_VOTER
		})
		wiped.awaitLostKeys(2)
		if report := wiped.service().Report(); len(report.Recent) > 0 {
			t.Errorf("a first copy is listed as a repair: %v", report.Recent)
		}
		wiped.Stop()
		wiped.Start()
		if cause := wiped.first().Storage().QuarantineCause(); cause != "" {
			t.Fatal(cause)
		}
		c.wantServing()

		must.Succeed(t, leader.Parts().Keyspace.Split(t.Context(), []byte(keyName(3)), true))
		wantDataLoss(t, wiped.putIf(5, "across"), 5)
		wantDataLoss(t, wiped.putIf(7, "within"), 7)
		must.Succeed(t, wiped.putIf(6, "across"))
		must.Await(t, "every node to have split", func() bool {
			return !slices.ContainsFunc(c.nodes, func(n *node) bool {
				return n.Replica(2) == nil || n.Replica(2).Status().AppliedIndex <= wire.InitialIndex
			})
		})
		must.Succeed(t, leader.Parts().Controller.Merge(t.Context(), []byte(keyName(3))))
		// The Go client's watches stop a simulated clock, and on its connection a cancellation takes a second stream.
		conn := must.Get(grpc.NewClient("passthrough:///"+wiped.Config.Client.Listen,
			grpc.WithContextDialer(c.Dial), grpc.WithTransportCredentials(insecure.NewCredentials())))
		defer conn.Close()
		watch := must.Get(pb.NewWatchClient(conn).Watch(t.Context()))
		must.Succeed(t, watch.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
			CreateRequest: &pb.WatchCreateRequest{Key: []byte(keyName(5)), StartRevision: 1},
		}}))
		must.Get(watch.Recv())
		if reply := must.Get(watch.Recv()); !reply.Canceled || !strings.Contains(reply.CancelReason, keyName(5)) {
			t.Errorf("the watch got %v, want it to end and name the key", reply)
		}

		wiped.unspoil(valueOf(5)) // It holds the damaged bytes as they were.
		follower.unspoil(treeKey(keyName(7)))
		c.each(func(n *node) { n.awaitLostKeys(0) })
		c.wantHealed(10)
	})
}

// TestLostHistoryCostsOnlyTheReply guards K1: the Txn compares the key's new value, and only its reply wants the old one.
func TestLostHistoryCostsOnlyTheReply(t *testing.T) {
	aloneAndReplicated(t, 10, func(t *testing.T, c *cluster) {
		n, key := c.nodes[0], keyName(5)
		old := itemOf(n.view().Tree(), treeKey(key)).Latest().Rev
		c.each(func(n *node) { n.spoilValue(5) })
		c.apply(clientv3.OpPut(key, "new"))
		_, err := n.client.Txn(t.Context()).If(clientv3.Compare(clientv3.Value(key), "=", "new")).
			Then(clientv3.OpPut("compared", "written"), clientv3.OpGet(key, clientv3.WithRev(old))).Commit()
		wantDataLoss(t, err, 5)
		c.each(func(n *node) { n.wantValue("compared", "written") })
	})
}
