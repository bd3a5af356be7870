package watch

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// want compares replies with lines such as "0@5 a b<": watcher 0, header 5,
// an event for a, and one for b with its previous value.
func (c *client) want(lines ...string) {
	c.t.Helper()
	var got []string
	for _, r := range c.take() {
		line := fmt.Sprintf("%d@%d", r.ID, r.Revision)
		for _, e := range r.Events {
			line += " " + string(e.Kv.Key)
			if e.PrevKv != nil {
				line += "<"
			}
		}
		for _, flag := range []struct {
			set  bool
			name string
		}{
			{r.Fragment, "..."}, {r.Created, "created"}, {r.Canceled, "canceled"},
			{r.CompactRevision != 0, fmt.Sprint("compacted=", r.CompactRevision)}, {r.CancelReason != "", r.CancelReason},
		} {
			if flag.set {
				line += " " + flag.name
			}
		}
		got = append(got, line)
	}
	if !slices.Equal(got, lines) {
		c.t.Fatalf("got  %q\nwant %q", got, lines)
	}
}

func keys(start, end string, from int64) *pb.WatchCreateRequest {
	return &pb.WatchCreateRequest{Key: []byte(start), RangeEnd: []byte(end), StartRevision: from}
}

func TestCreateAndCancel(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		c := connect(t, hub, false)
		c.watch(&pb.WatchCreateRequest{Key: []byte("a"), WatchId: 1})
		c.watch(keys("b", "", 0))
		c.watch(keys("c", "", 0))
		c.watch(&pb.WatchCreateRequest{Key: []byte("a"), WatchId: 1})
		c.watch(keys("b", "a", 0))
		c.watch(keys("b", "", -1))
		c.want("1@1 created", "0@1 created", "2@1 created",
			"-1@1 created canceled "+reasonDuplicateID,
			"-1@1 created canceled "+reasonEmptyRange,
			"-1@1 created canceled etcdserver: mvcc: required revision has been compacted")
		c.must(c.Cancel(t.Context(), 1))
		c.must(c.Cancel(t.Context(), 77))
		store.put("a", "c")
		c.want("1@1 canceled", "2@2 c")
	})
}

func TestLimitSpansTheStreamsOfAConnection(t *testing.T) {
	simulate(t, func(t *testing.T, _ *memory, hub *Hub) {
		first, second := connect(t, hub, false), connect(t, hub, false)
		for range testMaxPerConnection {
			first.watch(keys("a", "", 0))
		}
		second.watch(keys("a", "", 0))
		first.must(first.Cancel(t.Context(), 3))
		second.watch(keys("a", "", 0))
		second.want("-1@1 created canceled flotilla: this connection already has 500 watches", "0@1 created")
	})
}

func TestCompactionPoint(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		for range 3 {
			store.put("a")
		}
		store.change(func() { store.at.compacted = 3 })
		c := connect(t, hub, false)
		c.watch(keys("a", "", 2))
		c.want("0@4 created", "0@0 canceled compacted=3")
		c.watch(&pb.WatchCreateRequest{Key: []byte("a"), StartRevision: 3, PrevKv: true})
		c.want("1@4 created", "1@4 a a<")
	})
}

func TestLostValueCancelsItsWatcher(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		store.put("a")
		store.lost = store.put("a")
		store.put("a")
		c := connect(t, hub, false)
		c.watch(keys("a", "", 2))
		c.want("0@4 created", "0@2 a", "0@0 canceled lost")
		c.watch(keys("a", "", 4))
		c.want("1@4 created", "1@4 a")
	})
}

func TestLargeRepliesEndBetweenRevisionsUnlessFragmented(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		large := make([]byte, replyBytes*2/5)
		store.write(large, "a", "b", "c")
		store.put("d")
		c := connect(t, hub, false)
		c.watch(keys("a", "z", 1))
		c.want("0@3 created", "0@2 a b c", "0@3 d")
		c.watch(&pb.WatchCreateRequest{Key: []byte("a"), RangeEnd: []byte("z"), StartRevision: 1, Fragment: true})
		c.want("1@3 created", "1@2 a b ...", "1@2 c", "1@3 d")
	})
}

// R5: progress comes only after everything up to it.
func TestProgressWaitsForEvents(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		c := connect(t, hub, false)
		c.must(c.RequestProgress(t.Context()))
		c.want()

		store.put("a")
		store.put("other")
		store.change(func() { store.dead = &span{"a", "b"} })
		c.watch(keys("a", "", 1))
		c.must(c.RequestProgress(t.Context()))
		c.want("0@3 created")
		store.change(func() { store.dead = nil })
		time.Sleep(10 * time.Second)
		c.want("0@2 a", "-1@3")

		store.put("other")
		c.must(c.RequestProgress(t.Context()))
		c.want("-1@4")

		c.watch(keys("a", "", 9))
		c.must(c.RequestProgress(t.Context()))
		c.want("1@4 created")
	})
}

func TestPeriodicProgressGoesToQuietWatchersThatAsked(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		c := connect(t, hub, false)
		c.watch(&pb.WatchCreateRequest{Key: []byte("a"), ProgressNotify: true})
		c.watch(keys("b", "", 0))
		store.put("a")
		store.put("other")
		c.want("0@1 created", "1@1 created", "0@2 a")
		time.Sleep(testProgressInterval)
		c.want()
		time.Sleep(testProgressInterval)
		c.want("0@3")
	})
}

func TestLostPermissionCancelsBeforeTheNextEvent(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		var revoked atomic.Bool
		c := connect(t, hub, false)
		c.must(c.Create(t.Context(), keys("a", "", 0), authorizer(func() (Permit, error) {
			return func(context.Context) error {
				if revoked.Load() {
					return errors.New("denied")
				}
				return nil
			}, nil
		})))
		store.put("a")
		c.want("0@1 created", "0@2 a")
		revoked.Store(true)
		store.put("a")
		c.want("0@0 canceled denied")
		store.put("a")
		c.want()
	})
}

func TestDeadRangeHoldsUpOnlyItsOwnWatchers(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		store.starts = []string{"", "m", "n"}
		healthy, patient, strict := connect(t, hub, true), connect(t, hub, false), connect(t, hub, true)
		for _, key := range strings.Split("abcdefuvwxyz", "") {
			healthy.watch(keys(key, "", 0))
		}
		patient.watch(keys("m", "", 0))
		strict.watch(keys("m", "", 0))
		healthy.take()
		store.change(func() { store.dead = &span{"m", "n"} })
		store.put("m")
		time.Sleep(4 * readTimeout)
		store.put("a")
		healthy.want("0@3 a")
		time.Sleep(10 * time.Second)
		strict.want("0@1 created", "0@0 canceled etcdserver: no leader")
		store.change(func() { store.dead = nil })
		time.Sleep(10 * time.Second)
		patient.want("0@1 created", "0@2 m")
		healthy.want()
	})
}

func TestStalledClientHoldsBoundedMemory(t *testing.T) {
	for _, compact := range []bool{false, true} {
		simulate(t, func(t *testing.T, store *memory, hub *Hub) {
			const watchers, writes = 300, 200
			c := connect(t, hub, false)
			for range watchers {
				c.watch(keys("a", "", 0))
			}
			c.take()
			c.stall()
			value := make([]byte, 100<<10)
			for range writes {
				store.write(value, "a")
				time.Sleep(time.Second)
			}
			if stats := hub.Stats(); stats.Synced != 0 || c.memory.pending.bytes > maxPendingMemory+readBytes {
				t.Fatalf("%+v with %d bytes pending", stats, c.memory.pending.bytes)
			}
			if compact {
				store.change(func() { store.at.compacted = writes })
			}
			c.resume()
			events, cancelled := map[int64]int64{}, 0
			for _, r := range c.take() {
				for _, e := range r.Events {
					if events[r.ID]++; e.Kv.Version != events[r.ID] {
						t.Fatalf("watcher %d: event %d is version %d", r.ID, events[r.ID], e.Kv.Version)
					}
				}
				if r.Canceled && r.CompactRevision == writes {
					cancelled++
				}
			}
			for id := range int64(watchers) {
				if compact && cancelled != watchers || !compact && events[id] != writes {
					t.Fatalf("watcher %d got %d events; %d were cancelled", id, events[id], cancelled)
				}
			}
		})
	}
}

func TestWatchersShareAnEvent(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		one, other := connect(t, hub, false), connect(t, hub, false)
		one.watch(keys("a", "", 0))
		other.watch(keys("a", "z", 0))
		synctest.Wait()
		store.put("a")
		first, second := one.take()[1].Events[0].Encoded(), other.take()[1].Events[0].Encoded()
		if &first[0] != &second[0] {
			t.Error("the event was encoded twice")
		}
	})
}

// R5, with watchers of every kind joining, stalling and catching up during writes.
func TestEveryEventOnceAndInOrder(t *testing.T) {
	for seed := range uint64(30) {
		// With little memory, stalled streams lose their events again and again.
		simulateWithin(t, []int{testMemory, 8 << 20, 2 << 20}[seed%3], func(t *testing.T, store *memory, hub *Hub) {
			random := rand.New(rand.NewPCG(seed, 0))
			key := func() string { return string(rune('a' + random.IntN(26))) }
			store.page, store.starts, store.slow = 1+random.Int64N(20), []string{"", "h", "q"}, seed%2 == 0
			values := [][]byte{nil, []byte("v"), []byte("w"), make([]byte, 300<<10)}
			clients := []*client{connect(t, hub, false), connect(t, hub, false), connect(t, hub, false)}
			stalled := map[*client]bool{}
			requests := map[*client][]*pb.WatchCreateRequest{}
			for revision := int64(1); revision < 500; {
				switch c, dice := clients[random.IntN(len(clients))], random.IntN(100); {
				case dice < 8:
					r := keys(key(), "", max(0, random.Int64N(revision+40)-20))
					r.RangeEnd = [][]byte{nil, nil, nil, {0}, {r.Key[0] + 3}}[random.IntN(5)]
					r.PrevKv, r.Fragment = random.IntN(4) == 0, random.IntN(2) == 0 && seed%3 == 0
					r.Filters = []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_FilterType(random.IntN(8))}
					c.watch(r)
					requests[c] = append(requests[c], r)
				case dice < 10 && stalled[c]:
					c.resume()
					stalled[c] = false
				case dice < 10:
					c.stall()
					stalled[c] = true
				case dice < 15:
					c.must(c.RequestProgress(t.Context()))
				case dice < 30:
					time.Sleep(time.Duration(random.IntN(10)) * time.Duration(1+seed%5*4) * time.Millisecond)
				default:
					revision = store.write(values[random.IntN(len(values))], slices.Compact([]string{key(), key()})...)
				}
			}
			for _, c := range clients {
				if stalled[c] {
					c.resume()
				}
				time.Sleep(testProgressInterval)
				checkDelivery(t, store, requests[c], c.take())
			}
			if t.Failed() {
				t.Fatalf("seed %d", seed)
			}
		})
	}
}

type expectedEvent struct {
	key      string
	revision int64
	withPrev bool
}

func expectedEvents(store *memory, r *pb.WatchCreateRequest, created int64) (events []expectedEvent) {
	watched, _ := spanOf(r.Key, r.RangeEnd)
	for _, c := range store.history {
		filter := pb.WatchCreateRequest_NOPUT
		if c.Kv.Value == nil {
			filter = pb.WatchCreateRequest_NODELETE
		}
		started := c.Kv.ModRevision >= r.StartRevision && (r.StartRevision > 0 || c.Kv.ModRevision > created)
		if started && holds(watched, string(c.Kv.Key)) && r.Filters[0] != filter {
			events = append(events, expectedEvent{string(c.Kv.Key), c.Kv.ModRevision, r.PrevKv && c.PrevKv != nil})
		}
	}
	return events
}

func checkDelivery(t *testing.T, store *memory, requests []*pb.WatchCreateRequest, replies []Reply) {
	due := map[int64][]expectedEvent{}
	var highest int64
	for _, r := range replies {
		if r.Created {
			due[r.ID] = expectedEvents(store, requests[r.ID], r.Revision)
			continue
		}
		for _, e := range r.Events {
			got := expectedEvent{string(e.Kv.Key), e.Kv.ModRevision, e.PrevKv != nil}
			if len(due[r.ID]) == 0 || due[r.ID][0] != got {
				t.Errorf("watcher %d got %v out of turn", r.ID, got)
				return
			}
			due[r.ID] = due[r.ID][1:]
		}
		if highest = max(highest, r.Revision); r.ID == noID && r.Revision < highest {
			t.Errorf("progress %d takes a watcher back from %d", r.Revision, highest)
		}
		for id, events := range due {
			if (id == r.ID || r.ID == noID) && !r.Fragment && len(events) > 0 && events[0].revision <= r.Revision {
				t.Errorf("watcher %d was told %d before %v", id, r.Revision, events[0])
			}
		}
	}
	if len(due) != len(requests) {
		t.Errorf("%d of %d watchers were created", len(due), len(requests))
	}
	for id, events := range due {
		if len(events) > 0 {
			t.Errorf("watcher %d never got %v", id, events[0])
		}
	}
}

func TestIndexAgreesWithAScan(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	key := func() string { return fmt.Sprint(random.IntN(300)) }
	x := index{groups: map[span]*group{}}
	var all []*watcher
	for range 3000 {
		if s, ok := spanOf([]byte(key()), [][]byte{nil, {0}, []byte(key())}[random.IntN(3)]); ok {
			all = append(all, &watcher{span: s})
			x.add(all[len(all)-1])
		} else if len(all) > 0 {
			i := random.IntN(len(all))
			x.remove(all[i])
			all = slices.Delete(all, i, i+1)
		}
		probe, got, want := key(), 0, 0
		x.stab([]byte(probe), func(g *group) { got += len(g.watchers) })
		for _, w := range all {
			if holds(w.span, probe) {
				want++
			}
		}
		if got != want {
			t.Fatalf("%d watchers of %q, want %d", got, probe, want)
		}
	}
}

// R5: a watcher that caught up with a revision that the hub has since left far behind.
func TestJoiningLateLeavesNoGap(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		store.page = 1
		store.put("late")
		follower, late := connect(t, hub, false), connect(t, hub, false)
		follower.watch(keys("other", "", 0))
		held := make(chan struct{})
		store.change(func() { store.held = held })
		late.watch(keys("late", "", 2))
		late.want("0@2 created")
		for range 3 {
			store.put("late")
		}
		synctest.Wait()
		close(held)
		var got []int64
		for _, r := range late.take() {
			for _, e := range r.Events {
				got = append(got, e.Kv.ModRevision)
			}
		}
		if !slices.Equal(got, []int64{2, 3, 4, 5}) {
			t.Errorf("got revisions %v", got)
		}
	})
}

// TestCompactionBelowItsStartSparesAWatcher guards R4, for a watcher made on a node that is far behind.
func TestCompactionBelowItsStartSparesAWatcher(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		c := connect(t, hub, false)
		c.watch(&pb.WatchCreateRequest{Key: []byte("k"), StartRevision: 6})
		c.take()
		held := make(chan struct{})
		store.change(func() { store.held, store.at.compacted = held, 5 })
		for range 5 {
			store.put("k")
		}
		close(held)
		time.Sleep(time.Second)
		if got := c.take(); len(got) != 1 || got[0].Revision != 6 || len(got[0].Events) != 1 {
			t.Fatalf("got %+v, want the event of revision 6", got)
		}
	})
}
