package resilience

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

const (
	storedKeys  = 50_000
	valueMarker = "the value of "
)

// contents is what a cluster must hold: for each key, the generation that last wrote it, or 0 if it is deleted.
type contents struct {
	generations [storedKeys]int
	latest      int
}

func keyOf(i int) string { return fmt.Sprintf("key/%05d", i) }

func (s *contents) value(i int) string {
	return fmt.Sprintf("%s%05d in generation %-70d", valueMarker, i, s.generations[i])
}

func fill(t *testing.T, c *cluster.Cluster) *contents {
	s := &contents{}
	s.write(t, c, 1)
	return s
}

// write starts a generation that rewrites every stride-th key and deletes a few, and waits until all nodes have it.
func (s *contents) write(t *testing.T, c *cluster.Cluster, stride int) {
	t.Helper()
	s.latest++
	var ops []clientv3.Op
	for i := s.latest % stride; i < storedKeys; i += stride {
		if s.latest > 1 && len(ops)%10 == 0 {
			s.generations[i] = 0
			ops = append(ops, clientv3.OpDelete(keyOf(i)))
		} else {
			s.generations[i] = s.latest
			ops = append(ops, clientv3.OpPut(keyOf(i), s.value(i)))
		}
	}
	client := c.Client(c.Running()...)
	for batch := range slices.Chunk(ops, 128) {
		_, err := client.Txn(t.Context()).Then(batch...).Commit()
		must.Succeed(t, err)
	}
	c.WaitReady()
}

// check reads the keys in [from, to). Only a wrong, missing or revived value gives errWrong.
func (s *contents) check(ctx context.Context, client *clientv3.Client, from, to int, options ...clientv3.OpOption) error {
	reply, err := client.Get(ctx, keyOf(from), append(options, clientv3.WithRange(keyOf(to)))...)
	if err != nil {
		return err
	}
	rest := reply.Kvs
	for i := from; i < to; i++ {
		if s.generations[i] == 0 {
			continue
		}
		if len(rest) == 0 || string(rest[0].Key) != keyOf(i) || string(rest[0].Value) != s.value(i) {
			return fmt.Errorf("%w: %v gave %v, want %q", errWrong, client.Endpoints(), rest[:min(1, len(rest))], s.value(i))
		}
		rest = rest[1:]
	}
	if len(rest) > 0 {
		return fmt.Errorf("%w: %v has an extra key: %v", errWrong, client.Endpoints(), rest[0])
	}
	return nil
}

// read checks random pages at every node, with both kinds of read, until the load is stopped.
func (s *contents) read(t *testing.T, c *cluster.Cluster) *load {
	const page = 50
	l := newLoad(t)
	for _, n := range c.Nodes {
		client := c.Client(n)
		for _, options := range [][]clientv3.OpOption{nil, {clientv3.WithSerializable()}} {
			l.repeat(func(ctx context.Context) error {
				time.Sleep(5 * time.Millisecond)
				from := rand.IntN(storedKeys - page)
				return s.check(ctx, client, from, from+page, options...)
			})
		}
	}
	return l
}
