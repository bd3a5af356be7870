package workload

import (
	"context"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// A watch lasts for a while, and then its client tries another node.
const (
	followFor = time.Second
	watchFor  = 8 * time.Second
)

// follow extends the record of all events.
func (c *client) follow(ctx context.Context) {
	_, followed := c.progress()
	c.watch(ctx, &watch{keys: everything, from: followed + 1}, followFor, func(d delivery) {
		c.note(func() {
			if d.compacted == 0 {
				c.events, c.followed = append(c.events, d.events...), max(c.followed, d.revision)
			}
		})
	})
}

func (c *client) useWatch(ctx context.Context) {
	w := &watch{keys: c.span(Keys)}
	if !c.oneIn(3) {
		w.from = c.pastRevision() + 1 + c.random.Int64N(10)
	}
	c.watch(ctx, w, time.Duration(c.random.Int64N(int64(watchFor))), func(delivery) {})
}

func (c *client) watch(ctx context.Context, w *watch, limit time.Duration, delivered func(delivery)) {
	n := c.node()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	w.call = call{client: c.id, node: n.Name, began: c.now()}
	if err := c.receive(ctx, n, w, delivered); ctx.Err() == nil {
		w.err = err
	}
	w.returned = c.now()
	if w.created > 0 || w.err != nil {
		c.note(func() { c.watches = append(c.watches, w) })
	}
}

func (c *client) receive(ctx context.Context, n Node, w *watch, delivered func(delivery)) error {
	stream, err := pb.NewWatchClient(n.Conn).Watch(ctx)
	if err != nil {
		return err
	}
	// Recv reports what went wrong with a Send.
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{
		Key: []byte(w.keys.start), RangeEnd: []byte(w.keys.end), StartRevision: w.from, PrevKv: true,
	}}})
	for {
		resp, err := stream.Recv()
		switch {
		case err != nil:
			return err
		case resp.Canceled && resp.CompactRevision == 0:
			return fmt.Errorf("cancelled: %s", resp.CancelReason)
		case resp.Created:
			w.created = resp.Header.Revision
		default:
			d := delivery{at: c.now(), revision: resp.Header.Revision, compacted: resp.CompactRevision}
			for _, e := range resp.Events {
				d.events, d.previous = append(d.events, recordsOf(e.Kv)...), append(d.previous, recordsOf(e.PrevKv)...)
			}
			w.deliveries = append(w.deliveries, d)
			delivered(d)
		}
		if resp.Canceled {
			return nil
		}
		if resp.Created || c.oneIn(10) {
			_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
		}
	}
}
