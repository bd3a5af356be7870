package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	// Keys is how many keys the clients share.
	Keys = 64
	// Every hotStride-th key gets most of the requests. The rest keep their values for long.
	hotStride   = 7
	easedPauses = 20
	// A client that waits outlasts the server's own timeouts. Most give up sooner, to keep the load going.
	longTimeout  = 10 * time.Second
	shortTimeout = 500 * time.Millisecond
)

// Key returns one of the clients' keys.
func Key(i int) string { return fmt.Sprintf("k%02d", i) }

// client is one goroutine's part in a round.
type client struct {
	*Round
	id     int
	random *rand.Rand
	values int
}

type job func(*client, context.Context)

func (c *client) repeat(ctx context.Context, do job) {
	for c.rest(ctx, 1) {
		do(c, ctx)
	}
}

// rest waits for about so many pauses, and reports whether the round goes on.
func (c *client) rest(ctx context.Context, pauses float64) bool {
	if c.workload.easing.Load() && pauses <= 1 {
		pauses *= easedPauses
	}
	select {
	case <-time.After(time.Duration(c.random.ExpFloat64() * pauses * float64(c.workload.Pause))):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (c *client) oneIn(n int) bool { return c.random.IntN(n) == 0 }

// node leans away from nodes that keep calls waiting, or a dead one would soon hold every client.
func (c *client) node() (n Node) {
	nodes := c.workload.Nodes()
	c.mu.Lock()
	defer c.mu.Unlock()
	for range 10 {
		if n = nodes[c.random.IntN(len(nodes))]; c.waiting[n.Name] < 2 {
			break
		}
	}
	return n
}

// ask makes and times one call.
func (c *client) ask(n Node, do func(context.Context) error) call {
	timeout := shortTimeout
	if c.oneIn(15) || c.id == 0 || c.calm {
		timeout = longTimeout
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	c.note(func() { c.waiting[n.Name]++ })
	defer c.note(func() { c.waiting[n.Name]-- })
	made := call{client: c.id, node: n.Name, began: c.now()}
	made.err = do(ctx)
	made.returned = c.now()
	return made
}

func (c *client) send(n Node, r request) operation {
	o := operation{request: r}
	o.call = c.ask(n, func(ctx context.Context) (err error) {
		o.reply, o.revision, err = r.send(ctx, pb.NewKVClient(n.Conn))
		return err
	})
	c.note(func() { c.operations, c.newest = append(c.operations, o), max(c.newest, o.revision) })
	return o
}

// insist sends r until it succeeds.
func (c *client) insist(n Node, r request) (o operation, _ error) {
	err := eventually(fmt.Sprintf("%s to answer %v", n.Name, r), func(context.Context) error {
		o = c.send(n, r)
		return o.err
	})
	return o, err
}

func (c *client) useKeys(context.Context) { c.send(c.node(), c.request()) }

func (c *client) request() request {
	switch n := c.random.IntN(100); {
	case n < 1 && c.oneIn(2):
		// The guard always holds. It fills a log and not the store, so that absent replicas catch up by difference.
		key := c.key()
		return request{guards: []guard{{span{start: Key(key) + strings.Repeat(" ", 1<<20)}, 1}}, then: []step{c.put(key)}}
	case n < 30:
		return single(c.put(c.key()))
	case n < 50:
		return single(c.get())
	case n < 58:
		return request{then: []step{c.get()}, serializable: true}
	case n < 66:
		past := c.get()
		past.revision = c.pastRevision()
		return single(past)
	case n < 72:
		return request{then: []step{c.get(), c.get()}, serializable: c.oneIn(3)}
	case n < 78:
		return single(step{verb: remove, keys: c.span(3)})
	default:
		return c.transaction()
	}
}

func (c *client) transaction() request {
	first := c.key()
	second := (first + hotStride*(1+c.random.IntN(Keys/hotStride-1))) % Keys
	r := request{then: []step{c.put(first), c.get(), c.put(second)}, otherwise: []step{c.get()}}
	if c.oneIn(3) {
		r.then[2] = step{verb: remove, keys: span{start: Key(second)}}
	}
	if c.oneIn(3) {
		r.otherwise = append(r.otherwise, c.put(second))
	}
	for range c.random.IntN(3) {
		r.guards = append(r.guards, guard{c.span(8), c.pastRevision()})
	}
	return r
}

func (c *client) key() int {
	if c.oneIn(4) {
		return c.random.IntN(Keys)
	}
	return hotStride * c.random.IntN(Keys/hotStride)
}

// span returns one key, or up to width of them.
func (c *client) span(width int) span {
	start := c.key()
	if c.oneIn(2) {
		return span{start: Key(start)}
	}
	return span{Key(start), Key(min(Keys, start+1+c.random.IntN(width)))}
}

func (c *client) get() step { return step{verb: get, keys: c.span(Keys), limit: c.random.Int64N(8)} }

func (c *client) put(key int) step {
	c.values++
	value := fmt.Sprintf("%d.%d.%d", c.workload.rounds, c.id, c.values)
	if c.oneIn(10) {
		value += strings.Repeat(" ", c.random.IntN(6000)) // Some records span sectors and pages.
	}
	return step{verb: put, keys: span{start: Key(key)}, value: value}
}

// pastRevision returns a number from the round's start to the newest revision shown, whether or not a write has it.
func (c *client) pastRevision() int64 {
	newest, _ := c.progress()
	if c.oneIn(4) {
		return c.start.revision + c.random.Int64N(newest-c.start.revision+1)
	}
	return max(c.start.revision, newest-c.random.Int64N(20))
}

// compact stays behind the watch of every key, which the checker needs whole.
func (c *client) compact(ctx context.Context) {
	if !c.rest(ctx, 80) {
		return
	}
	_, followed := c.progress()
	n, revision := c.node(), followed-c.random.Int64N(30)
	// Only this client appends to the compactions.
	if last := len(c.compactions) - 1; revision <= c.start.revision || last >= 0 && revision <= c.compactions[last].revision {
		return
	}
	made := c.ask(n, func(ctx context.Context) error {
		_, err := pb.NewKVClient(n.Conn).Compact(ctx, &pb.CompactionRequest{Revision: revision, Physical: c.oneIn(4)})
		return err
	})
	c.note(func() { c.compactions = append(c.compactions, compaction{made, revision}) })
}
