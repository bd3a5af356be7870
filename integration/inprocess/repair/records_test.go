package repair_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// inAccess is text in the value of the Access record.
const inAccess = "a-user-of-this-test"

const leaseID = 0x1122334455667788

// ownRecords make a record outside KV, and return text in its value.
var ownRecords = map[string]func(*cluster) string{
	"access": func(c *cluster) string {
		must.Get(c.nodes[0].client.UserAddWithOptions(c.t.Context(), inAccess, "", &clientv3.UserAddOptions{NoPassword: true}))
		return inAccess
	},
	"lease": func(c *cluster) string {
		must.Get(clientv3.RetryLeaseClient(c.nodes[0].client).LeaseGrant(c.t.Context(), &pb.LeaseGrantRequest{ID: leaseID, TTL: 3600}))
		return string(binary.AppendUvarint(nil, leaseID))
	},
	"members": func(c *cluster) string { return "://" + c.nodes[0].Config.Client.Listen },
	"decision": func(c *cluster) string {
		leader, _, _ := c.roles()
		term, done := leader.first().Leadership().Term, make(chan error, 1)
		decision := &wire.Decision{Round: &wire.Round{Term: term, Number: 1 << 20}, Changes: []*wire.Change{{Kv: &mvccpb.KeyValue{Key: []byte("a-decided-key")}}}}
		must.Succeed(c.t, leader.Parts().Keyspace.Split(c.t.Context(), []byte("zz"), true))
		leader.first().Propose(term, &wire.Entry{Control: &wire.Control{Kind: &wire.Control_Decision{Decision: decision}}}, func(_ *wire.Results, err error) { done <- err })
		must.Succeed(c.t, <-done)
		return "a-decided-key"
	},
}

// restartSpoiled spoils text on every node while it is stopped, and the rows of some kinds, and waits for the alarm.
func (c *cluster) restartSpoiled(text string, rowKinds ...string) {
	c.t.Helper()
	c.settle()
	// The leader goes last: a successor would deliver a decision, and remove it.
	leader, follower, other := c.roles()
	for _, n := range []*node{follower, other, leader} {
		n.Stop()
	}
	c.each(func(n *node) {
		for _, kind := range rowKinds {
			n.spoilRows(kind)
		}
		n.spoil(text)
	})
	c.each((*node).Start)
	c.each(func(n *node) { n.awaitAlarm(wire.RangeAlarm_UNREPAIRED) })
}

// TestRangeWaitsForItsOwnRecords guards K1.
func TestRangeWaitsForItsOwnRecords(t *testing.T) {
	for name, write := range ownRecords {
		t.Run(name, func(t *testing.T) {
			aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
				text := write(c)
				c.restartSpoiled(text)
				c.nodes[0].unspoil(text)
				c.wantHealed(3)
			})
		})
		if name == "access" {
			continue // That takes a password.
		}
		t.Run(name+" and recover", func(t *testing.T) {
			aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
				c.restartSpoiled(write(c))
				must.Succeed(t, c.nodes[0].recover(nil))
				c.wantServing()
				c.wantHealed(3)
			})
		})
	}
}

func TestOwnRecordsAreRebuiltFromMemory(t *testing.T) {
	aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
		for _, name := range []string{"access", "lease", "members"} {
			text := ownRecords[name](c)
			c.settle()
			c.each(func(n *node) { n.spoil(text) })
		}
		c.wantHealed(3)
		c.each((*node).Stop)
		c.each((*node).Start)
		c.wantServing()
	})
}

// TestRecoverNeverTurnsAuthOff guards K1 and K3.
func TestRecoverNeverTurnsAuthOff(t *testing.T) {
	for _, name := range []string{"unreadable", "missing", "missing from the index"} {
		t.Run(name, func(t *testing.T) {
			aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
				n, ctx := c.nodes[0], t.Context()
				ownRecords["access"](c)
				c.settle()
				switch header := n.headerOf(storage.Key("auth", nil)); name {
				case "unreadable":
					c.restartSpoiled(inAccess)
				case "missing":
					c.restartSpoiled(header)
				default:
					c.restartSpoiled(header, indexCounters)
				}
				if _, err := statemachine.StoredAccess(ctx, n.view()); !errors.Is(err, statemachine.ErrAccessLost) {
					t.Errorf("error = %v, want the record to be known as lost", err)
				}
				if err := n.recover(nil); err == nil || !strings.Contains(err.Error(), "--root-password") || !strings.Contains(err.Error(), "auth disable") {
					t.Fatalf("error = %v, want a refusal that says what to do", err)
				}
				must.Succeed(t, n.recover(func(plan *wire.RecoveryPlan) {
					plan.RootPassword = must.Get(bcrypt.GenerateFromPassword([]byte("new"), bcrypt.MinCost))
				}))
				c.wantHealed(3)
				c.each(func(n *node) {
					must.Await(t, "a refusal", func() bool { _, err := n.get(ctx, keyName(0)); return errors.Is(err, rpctypes.ErrUserEmpty) })
				})
				cfg := c.ClientConfig()
				cfg.Username, cfg.Password = statemachine.Root, "new"
				root := c.Connect(cfg)
				must.Get(root.Put(ctx, "by", "root"))
				must.Get(root.AuthDisable(ctx))
				c.wantServing()
			})
		})
	}
}

func TestRecoverLeavesAuthOffIfThereNeverWasAny(t *testing.T) {
	simulateNodes(t, 1, 3, func(t *testing.T, c *cluster) {
		c.restartSpoiled(c.nodes[0].headerOf(treeKey(keyName(2))), indexCounters)
		must.Succeed(t, c.nodes[0].recover(nil))
		c.wantServing()
	})
}

// TestRecoverKeepsWritesLoggedUnderLostPermissions guards K1 and S3.
func TestRecoverKeepsWritesLoggedUnderLostPermissions(t *testing.T) {
	aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
		n, ctx := c.nodes[0], t.Context()
		ownRecords["access"](c)
		c.settle()
		c.each(func(n *node) { must.Succeed(t, n.Parts().Engine.Flush(ctx)) })
		must.Get(n.client.Put(ctx, "acknowledged", "x"))
		c.crash()
		c.each(func(n *node) { n.spoil(inAccess) })
		c.each((*node).Start)
		c.each(func(n *node) { n.awaitAlarm(wire.RangeAlarm_UNREPAIRED) })
		must.Succeed(t, n.recover(func(plan *wire.RecoveryPlan) {
			plan.RootPassword = must.Get(bcrypt.GenerateFromPassword([]byte("new"), bcrypt.MinCost))
		}))
		c.wantHealed(3)
		c.each(func(n *node) {
			if itemOf(n.view().Tree(), treeKey("acknowledged")).Len() == 0 {
				t.Errorf("%s has lost an acknowledged write", n.Config.Name)
			}
		})
		old := &wire.Command{AccessEpoch: 2, Op: &wire.Command_Put{Put: &pb.PutRequest{Key: []byte("late")}}}
		if _, err := n.Parts().Keyspace.Submit(ctx, old); !errors.Is(err, statemachine.ErrStaleAccess) {
			t.Errorf("error = %v, want a new write under the lost permissions to be refused", err)
		}
	})
}

// TestRecoverKeepsWritesOfALostLease guards K1 and S3, in range 1 and in a range that only has the lease registered.
func TestRecoverKeepsWritesOfALostLease(t *testing.T) {
	for _, split := range []bool{false, true} {
		t.Run(fmt.Sprint("split ", split), func(t *testing.T) {
			simulateNodes(t, 1, 3, func(t *testing.T, c *cluster) {
				n, ctx := c.nodes[0], t.Context()
				if split {
					must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte("l"), true))
				}
				ownRecords["lease"](c)
				must.Get(n.client.Put(ctx, "leased", "x", clientv3.WithLease(leaseID)))
				time.Sleep(10 * time.Second) // A cross-range commit is delivered and forgotten.
				must.Succeed(t, n.Parts().Engine.Flush(ctx))
				var records []storage.Record
				for _, r := range n.Parts().Engine.Replicas() {
					eachVersion(t, r.View().Tree(), "lease\x00", "lease\x01", func(key string, v mst.Version) {
						records = append(records, must.Get(r.View().Record(key, v)))
					})
				}
				must.Get(n.client.Txn(ctx).Then(clientv3.OpPut("leased", "y", clientv3.WithLease(leaseID)), clientv3.OpPut("plain", "y")).Commit())
				c.crash()
				for _, r := range records {
					n.spoilEnd(string(r), len(r.Value()))
				}
				n.Start()
				n.awaitAlarm(wire.RangeAlarm_UNREPAIRED)
				must.Succeed(t, n.recover(nil))
				n.wantValue("plain", "y")
				n.wantValue("leased", "y")
				must.Get(n.client.Revoke(ctx, leaseID))
				n.wantValue("leased", "")
			})
		})
	}
}

// TestLostDirectoryAndMergeRecordsStopNothing guards K1.
func TestLostDirectoryAndMergeRecordsStopNothing(t *testing.T) {
	aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
		const merged, end = "merged-boundary", "the-end-of-a-range"
		n, ctx := c.nodes[0], t.Context()
		for _, key := range []string{merged, "p", end} {
			must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte(key), true))
		}
		must.Succeed(t, n.Parts().Controller.Merge(ctx, []byte(merged)))
		must.Await(t, "the decision to be delivered", func() bool {
			return len(must.Get(must.Get(n.first().State()).Decisions(ctx))) == 0
		})
		merge := must.Get(must.Get(n.first().State()).Merges(ctx))[0]
		c.settle()
		c.each(func(n *node) {
			n.spoilValueOf("directory\x00p")
			eachVersion(t, n.view().Tree(), "merge\x00", "merge\x01", func(key string, _ mst.Version) { n.spoilValueOf(key) })
		})
		must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte("q"), true))
		if _, err := must.Get(n.first().State()).Decision(ctx, merge.Round); err == nil {
			t.Error("a lost merge has an outcome")
		}
		c.wantServing()
		c.wantHealed(3)

		// Nothing else would ever replace this one.
		c.each(func(n *node) { n.spoilValueOf("directory\x00" + end) })
		c.wantHealed(3)
		must.Await(t, "a whole directory", func() bool { return len(must.Get(n.Parts().Keyspace.Directory(ctx))) == 4 })
	})
}

// spoilValueOf inverts one record's value, and nothing else that holds the same bytes.
func (n *node) spoilValueOf(key string) {
	n.t.Helper()
	record := must.Get(n.view().Record(key, itemOf(n.view().Tree(), key).Latest()))
	n.spoilEnd(string(record), len(record.Value()))
}
