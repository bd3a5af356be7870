package watch

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/statemachine"
)

func (c *client) countEvents() (events int) {
	for _, r := range c.take() {
		events += len(r.Events)
	}
	return events
}

// K4: stalled streams stay within the hub's memory, hold up no reader, and lose no event.
func TestStalledStreamsShareBoundedMemory(t *testing.T) {
	const streams, writes, limit = 200, 100, 32 << 20
	for _, connections := range []int{1, streams} {
		simulateWithin(t, limit, func(t *testing.T, store *memory, hub *Hub) {
			value := make([]byte, 100<<10)
			for range writes {
				store.write(value, "a")
			}
			var stalled []*client
			for i := range streams {
				c := connectAs(t, hub, fmt.Sprint(i%connections), Client{})
				c.watch(keys("b", "", 0))
				c.take()
				c.stall()
				c.watch(keys("a", "", 1))
				stalled = append(stalled, c)
			}
			reader := connectAs(t, hub, "0", Client{})
			reader.watch(keys("a", "", 1))
			for range 20 {
				time.Sleep(stallTime)
				synctest.Wait()
				if hub.memory.events.used > hub.memory.events.limit+2*readMemory {
					t.Fatalf("on %d connections the hub holds %+v", connections, hub.memory.events)
				}
			}
			store.write(value, "a")
			time.Sleep(2 * stallTime)
			if got := reader.countEvents(); got != writes+1 {
				t.Fatalf("the reader got %d events", got)
			}
			for _, c := range stalled {
				c.resume()
			}
			time.Sleep(time.Minute)
			for i, c := range stalled {
				if got := c.countEvents(); got != writes+1 {
					t.Fatalf("stream %d got %d events", i, got)
				}
			}
		})
	}
}

// laterRoom has none until it is closed.
type laterRoom chan struct{}

func (r laterRoom) ReserveMessage(int64) bool {
	select {
	case <-r:
		return true
	default:
		return false
	}
}

func (r laterRoom) AwaitMessage(ctx context.Context, _ int64) error {
	select {
	case <-r:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// K4: streams that wait for the transport leave the hub's memory to others, and lose no event.
func TestStreamsWithoutRoomHoldNoEvents(t *testing.T) {
	simulateWithin(t, 32<<20, func(t *testing.T, store *memory, hub *Hub) {
		for range 3 {
			store.write(make([]byte, 1<<20), "a")
		}
		room := make(laterRoom)
		var waiting []*client
		for i := range 100 {
			c := connectThrough(t, hub, fmt.Sprint(i), Client{}, room)
			c.watch(keys("a", "", 2))
			waiting = append(waiting, c)
		}
		time.Sleep(3 * stallTime)
		synctest.Wait()
		if hub.memory.readsWaiting > 0 {
			t.Fatalf("%d streams still wait for the hub's memory", hub.memory.readsWaiting)
		}
		reader := connect(t, hub, false)
		reader.watch(keys("a", "", 2))
		time.Sleep(2 * stallTime)
		reader.want("0@4 created", "0@2 a", "0@3 a", "0@4 a")
		for _, c := range waiting {
			c.want("0@4 created")
		}
		close(room)
		time.Sleep(time.Minute)
		for _, c := range waiting {
			c.want("0@2 a", "0@3 a", "0@4 a")
		}
	})
}

func TestStalledFragmentsEndTheirStream(t *testing.T) {
	simulateWithin(t, 8<<20, func(t *testing.T, store *memory, hub *Hub) {
		stalled, reader := connect(t, hub, false), connect(t, hub, false)
		stalled.watch(&pb.WatchCreateRequest{Key: []byte("a"), RangeEnd: []byte("z"), Fragment: true})
		stalled.take()
		stalled.stall()
		revision := store.write(make([]byte, replyBytes*2/3), "a", "b", "c", "d")
		synctest.Wait()
		reader.watch(keys("a", "", revision))
		time.Sleep(longStall + 2*stallTime)
		reader.want("0@2 created", "0@2 a")
		stalled.resume()
		stalled.want("0@2 a ...")
		if err := <-stalled.ended; !errors.Is(err, errStalled) {
			t.Errorf("the stream ended with %v", err)
		}
	})
}

func TestRevisionLargerThanTheHubCancelsItsWatcher(t *testing.T) {
	simulateWithin(t, 8<<20, func(t *testing.T, store *memory, hub *Hub) {
		value := make([]byte, 2<<20)
		store.write(value, "a", "b", "c", "d")
		store.write(value, "a", "b", "c", "d", "e", "f")
		c := connect(t, hub, false)
		c.watch(keys("a", "z", 2))
		time.Sleep(time.Second)
		c.want("0@3 created", "0@2 a b c d", "0@0 canceled "+cancelledBy(statemachine.ErrRevisionTooLarge).CancelReason)
	})
}

// K4: a connection cannot use up the memory for watchers.
func TestWatchersLeaveRoomForOtherConnections(t *testing.T) {
	simulateWithin(t, 8<<20, func(t *testing.T, _ *memory, hub *Hub) {
		long := &pb.WatchCreateRequest{Key: make([]byte, 300<<10)}
		greedy, other := connectAs(t, hub, "greedy", Client{}), connectAs(t, hub, "other", Client{})
		for range 4 {
			greedy.watch(long)
		}
		greedy.want("0@1 created", "1@1 created", "2@1 created", "-1@1 created canceled "+reasonNoMemory)
		other.watch(long)
		other.want("0@1 created")
	})
}

func TestHubHoldsHistoryOnlyForClientsThatRead(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		wantHeld := func(want int64) {
			t.Helper()
			time.Sleep(longStall + 2*holdInterval)
			store.change(func() {
				if store.needed != want {
					t.Errorf("history is held after %d, want %d", store.needed, want)
				}
			})
		}
		reader, stalled := connect(t, hub, false), connect(t, hub, false)
		reader.watch(keys("a", "", 0))
		stalled.stall()
		stalled.watch(keys("a", "", 0))
		for range 20 {
			store.write(make([]byte, 1<<20), "a")
		}
		wantHeld(21)
		store.change(func() { store.dead = &span{"a", "b"} })
		store.put("a")
		wantHeld(21)
		reader.must(reader.Cancel(t.Context(), 0))
		stalled.must(stalled.Cancel(t.Context(), 0))
		wantHeld(NothingNeeded)
	})
}

func TestRepliesShrinkAsStreamsMultiply(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		for range 4 {
			store.write(make([]byte, 100<<10), "a")
		}
		c := connect(t, hub, false)
		c.watch(keys("a", "", 2))
		c.want("0@5 created", "0@5 a a a a")
		for range 500 {
			connect(t, hub, false)
		}
		c.watch(keys("a", "", 4))
		c.want("1@5 created", "1@4 a", "1@5 a")
	})
}

// A stream may give up its events while the read that meets a lost value is under way.
func TestRewoundWatcherGetsTheEventsBeforeALostValue(t *testing.T) {
	simulate(t, func(t *testing.T, store *memory, hub *Hub) {
		store.put("a")
		lost := store.put("a")
		c := connect(t, hub, false)
		first, second := make(chan struct{}), make(chan struct{})
		store.change(func() { store.lost, store.held = lost, first })
		c.stall()
		c.watch(keys("a", "", 2))
		synctest.Wait()
		store.change(func() { store.held = second })
		close(first)
		synctest.Wait()
		hub.mu.Lock()
		c.rewind()
		hub.mu.Unlock()
		close(second)
		synctest.Wait()
		c.resume()
		c.want("0@3 created", "0@2 a", "0@0 canceled "+cancelledBy(status.Error(codes.DataLoss, "lost")).CancelReason)
	})
}
