package repair_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const largeValue = 100 << 10

// slowRepair makes a pull take a second for each MiB.
func slowRepair(cfg *config.Config) { cfg.Repair.Rate = 1 << 20 }

// fill writes about so many bytes, and returns the number of keys.
func (c *cluster) fill(bytes int) (keys int) {
	c.t.Helper()
	for ; keys < bytes/largeValue; keys++ {
		c.apply(clientv3.OpPut(fmt.Sprintf("large%03d", keys), strings.Repeat("x", largeValue)))
	}
	return keys
}

// wipe starts a node again on an empty directory.
func (n *node) wipe() {
	n.t.Helper()
	n.Stop()
	must.Succeed(n.t, os.RemoveAll(n.Config.DataDir))
	n.Start()
}

// TestInterruptedPullGoesOn guards I5. A wiped node's first copy is interrupted half-way.
func TestInterruptedPullGoesOn(t *testing.T) {
	for name, interrupt := range map[string]func(source, target *node){
		"the source dies": func(source, _ *node) {
			source.Crash()
			time.Sleep(5 * time.Second) // Another leads by then.
			source.Start()
		},
		"the target restarts": func(_, target *node) { target.Stop(); target.Start() },
		"the target crashes":  func(_, target *node) { target.Crash(); target.Start() },
	} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, 3, 0, slowRepair, func(t *testing.T, c *cluster) {
				keys := c.fill(12 << 20)
				leader, _, target := c.roles()
				target.wipe()
				must.Await(t, "the pull", func() bool { return target.first().Status().Pulling })
				time.Sleep(6 * time.Second)
				if target.view() != nil {
					t.Fatal("the pull is over already")
				}
				interrupt(leader, target)
				must.Await(t, "the copy", func() bool { return target.view() != nil })
				// A reply may have been under way.
				copiedTheRest := false
				for records := keys / 4; records <= keys*6/10; records++ {
					copiedTheRest = copiedTheRest || c.Logged(fmt.Sprintf(" records=%d bytes=", records))
				}
				if !copiedTheRest {
					t.Errorf("the pull that finished did not copy about half of %d records", keys)
				}
				c.wantHealed(0)
			})
		})
	}
}

// TestPullThatLacksRoomKeepsNothing guards K2 and I5.
func TestPullThatLacksRoomKeepsNothing(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		leader, follower, _ := c.roles()
		for failure, wantKept := range map[error]bool{io.EOF: true, storage.ErrNoRoom: false} {
			follower.diverge(wire.FirstRange, dropping(7))
			_, err := follower.pullFrom(leader, faultySource{versions: func(*wire.PullHistories) error { return failure }})
			stage := must.Get(follower.first().Storage().Stage(follower.view().State().Desc))
			if kept := stage.Resume(); kept != wantKept || !errors.Is(err, failure) {
				t.Errorf("after %v, the copy was kept: %v", err, kept)
			}
			stage.Discard()
		}
	})
}

// TestLongPullFinishesUnderLoad guards I5: it outlasts the source's pin, and the controller's patience with a move that shows no progress.
func TestLongPullFinishesUnderLoad(t *testing.T) {
	simulateWith(t, 3, 0, slowRepair, func(t *testing.T, c *cluster) {
		c.fill(36 << 20)
		c.load()
		leader, _, target := c.roles()
		target.wipe()
		must.Await(t, "the new replica to vote", func() bool {
			member := leader.view().State().Desc.On(target.ID())
			return member != nil && member.Role == wire.Replica_VOTER
		})
		if c.Logged("catching up did not succeed") || c.Logged("placement failed") || len(target.service().Report().Recent) > 0 {
			t.Error("it took more than one pull")
		}
	})
}
