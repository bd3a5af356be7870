package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

const (
	kvClients    = 6
	leaseClients = 2
	watchClients = 2
	// stuckTimeout is how long a cluster without faults may take over anything.
	stuckTimeout = time.Minute
)

// Node is a bare connection to one node.
type Node struct {
	Name string
	Conn grpc.ClientConnInterface
}

// Workload is a series of rounds on a cluster that nobody else writes to.
type Workload struct {
	// Nodes returns the members, up or down. Any goroutine may call it.
	Nodes func() []Node
	// Pause is a client's mean wait between two calls.
	Pause time.Duration
	Seed  uint64
	// Calm promises that there will be no faults, so that no call may fail (R6).
	Calm bool

	// easing is set while the clients take longer pauses.
	easing atomic.Bool
	rounds uint64
	// left is what the last round left in the store.
	left state
}

// Ease has the clients make far fewer calls, until resume is called.
func (w *Workload) Ease() (resume func()) {
	w.easing.Store(true)
	return func() { w.easing.Store(false) }
}

// Round is a stretch of load that is checked as a whole.
type Round struct {
	workload *Workload
	began    time.Time
	clients  sync.WaitGroup
	stop     context.CancelFunc
	follower sync.WaitGroup
	abandon  context.CancelFunc

	mu sync.Mutex
	history
	clock time.Duration
	// waiting counts the open calls to each node.
	waiting map[string]int
	// newest is the highest revision of any reply, and followed is how far events is complete.
	newest, followed int64
}

// Begin starts the clients, on a cluster that serves. End or Abandon must follow.
func (w *Workload) Begin() (*Round, error) {
	w.rounds++
	r := &Round{workload: w, began: time.Now(), waiting: map[string]int{}}
	first, err := r.client(0).insist(w.Nodes()[0], single(step{verb: get, keys: everything}))
	if err != nil {
		return nil, err
	}
	if found := state(first.reply.results[0].records); !slices.Equal(found, w.left) {
		return nil, fmt.Errorf("the store holds %v, but was left with %v", found, w.left)
	}
	r.calm = w.Calm
	r.start, r.newest, r.followed = moment{revision: first.revision, state: w.left}, first.revision, first.revision

	whole, abandon := context.WithCancel(context.Background())
	load, stop := context.WithCancel(whole)
	r.stop, r.abandon = stop, abandon
	r.follower.Go(func() { r.client(1).repeat(whole, (*client).follow) })
	for i, job := range slices.Concat(
		slices.Repeat([]job{(*client).useKeys}, kvClients),
		slices.Repeat([]job{(*client).useLease}, leaseClients),
		slices.Repeat([]job{(*client).useWatch}, watchClients),
		[]job{(*client).compact},
	) {
		r.clients.Go(func() { r.client(2+i).repeat(load, job) })
	}
	return r, nil
}

// Abandon stops the clients and checks nothing. It does no harm after End.
func (r *Round) Abandon() {
	r.abandon()
	r.clients.Wait()
	r.follower.Wait()
}

// Summary counts a round's requests for keys.
type Summary struct{ Answered, Failed, Events int }

// End stops the clients, reads everything back through each node, and returns
// all violations. The faults must be over. After a violation, dir holds
// porcupine's picture and the history as text.
func (r *Round) End(dir string) (Summary, error) {
	r.stop()
	r.clients.Wait()
	stuck := r.client(0).readBack()
	r.Abandon()
	summary := Summary{Events: len(r.events)}
	for _, o := range r.operations {
		if troubled(o.err) {
			summary.Failed++
		} else {
			summary.Answered++
		}
	}
	err := errors.Join(stuck, r.check(filepath.Join(dir, "history.html")))
	if err != nil {
		err = errors.Join(err, r.save(filepath.Join(dir, "history.txt")))
	}
	return summary, err
}

// readBack waits for the leases to run out, and for each node to take a write and show all keys.
func (c *client) readBack() error {
	all := single(step{verb: get, keys: everything})
	nodes := c.workload.Nodes()
	err := eventually("every lease to expire", func(ctx context.Context) error {
		resp, err := pb.NewLeaseClient(nodes[0].Conn).LeaseLeases(ctx, &pb.LeaseLeasesRequest{})
		if err == nil && len(resp.Leases) > 0 {
			err = fmt.Errorf("%v remain", resp.Leases)
		}
		return err
	})
	if err != nil {
		return err
	}
	var last operation
	for _, n := range nodes {
		for _, r := range []request{single(c.put(c.key())), {then: all.then, serializable: true}, all} {
			if last, err = c.insist(n, r); err != nil {
				return err
			}
		}
	}
	c.workload.left = last.reply.results[0].records
	return eventually("the watch of every key to catch up", func(context.Context) error {
		if newest, followed := c.progress(); followed < last.revision {
			return fmt.Errorf("it is at revision %d of %d", followed, newest)
		}
		return nil
	})
}

func eventually(what string, try func(context.Context) error) error {
	for deadline := time.Now().Add(stuckTimeout); ; time.Sleep(100 * time.Millisecond) {
		ctx, cancel := context.WithTimeout(context.Background(), longTimeout)
		err := try(ctx)
		cancel()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("stuck: waited %v for %s: %w", stuckTimeout, what, err)
		}
	}
}

func (r *Round) client(id int) *client {
	return &client{Round: r, id: id, random: rand.New(rand.NewPCG(r.workload.Seed, r.workload.rounds<<8|uint64(id)))}
}

// now returns the time in the round, later than any it has returned.
func (r *Round) now() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.clock = max(r.clock+1, time.Since(r.began))
	return r.clock
}

func (r *Round) progress() (newest, followed int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.newest, r.followed
}

// note changes the history.
func (r *Round) note(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}
