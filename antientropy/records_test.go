package antientropy_test

import (
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/testcluster"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

// inAccess is text in the value of the Access record.
const inAccess = "a-user-of-this-test"

// ownRecords make a record outside KV, and return text in its value.
var ownRecords = map[string]func(*cluster) string{
	"access": func(c *cluster) string {
		must.Get(c.nodes[0].client.UserAddWithOptions(c.t.Context(), inAccess, "", &clientv3.UserAddOptions{NoPassword: true}))
		return inAccess
	},
	"lease": func(c *cluster) string {
		const id = 0x1122334455667788
		must.Get(clientv3.RetryLeaseClient(c.nodes[0].client).LeaseGrant(c.t.Context(), &pb.LeaseGrantRequest{ID: id, TTL: 3600}))
		return string(binary.AppendUvarint(nil, id))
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

// restartSpoiled spoils text on every node while it is stopped, and waits for the alarm.
func (c *cluster) restartSpoiled(text string) {
	c.t.Helper()
	c.settle()
	// The leader goes last: a successor would deliver a decision, and remove it.
	leader, follower, other := c.roles()
	for _, n := range []*node{follower, other, leader} {
		n.Stop()
	}
	c.each(func(n *node) { n.spoil(text) })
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
	for name, text := range map[string]string{"unreadable": inAccess, "missing": "auth\x00"} {
		t.Run(name, func(t *testing.T) {
			aloneAndReplicated(t, 3, func(t *testing.T, c *cluster) {
				n, ctx := c.nodes[0], t.Context()
				ownRecords["access"](c)
				c.restartSpoiled(text)
				if _, err := statemachine.StoredAccess(ctx, n.view()); !errors.Is(err, statemachine.ErrAccessLost) {
					t.Errorf("error = %v, want the record to be known as lost", err)
				}
				if err := n.recover(nil); err == nil || !strings.Contains(err.Error(), "--root-password") {
					t.Fatalf("error = %v, want a refusal that says what to do", err)
				}
				must.Succeed(t, n.recover(func(plan *wire.RecoveryPlan) {
					plan.RootPassword = must.Get(bcrypt.GenerateFromPassword([]byte("new"), bcrypt.MinCost))
				}))
				c.wantHealed(3)
				c.each(func(n *node) {
					testcluster.Await(t, "a refusal", func() bool { _, err := n.get(ctx, keyName(0)); return errors.Is(err, rpctypes.ErrUserEmpty) })
				})
				cfg := c.ClientConfig()
				cfg.Username, cfg.Password = statemachine.Root, "new"
				must.Get(c.Connect(cfg).Put(ctx, "by", "root"))
			})
		})
	}
}

func TestRecoverLeavesAuthOffIfThereNeverWasAny(t *testing.T) {
	simulateNodes(t, 1, 3, func(t *testing.T, c *cluster) {
		c.restartSpoiled(treeKey(keyName(2)))
		must.Succeed(t, c.nodes[0].recover(nil))
		c.wantServing()
	})
}
