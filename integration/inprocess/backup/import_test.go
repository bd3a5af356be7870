package backup_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

func listingOf(kvs ...*mvccpb.KeyValue) string {
	return string(must.Get(json.Marshal(&clientv3.GetResponse{Kvs: kvs, Count: int64(len(kvs))}))) + "\n"
}

func importFrom(t *testing.T, client *clientv3.Client, in io.Reader) (keys int64, _ error) {
	importer := &backup.Importer{Conn: client.ActiveConnection()}
	_, err := importer.Import(t.Context(), in)
	return importer.Keys.Load(), err
}

func TestImportOverwritesInOrderAndCanRunAgain(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		const keys = 1000
		c := testcluster.Start(t, testcluster.Options{})
		client := c.Client()
		c.Split(key(333), key(666))
		before := fill(t, client, 10, 0, 0)
		var input string
		for round := range 3 {
			var kvs []*mvccpb.KeyValue
			for i := range keys {
				kvs = append(kvs, &mvccpb.KeyValue{Key: []byte(key(i * 7 % keys)), Value: fmt.Appendf(nil, "\xff%d", round), ModRevision: 1})
			}
			input += listingOf(append(kvs, kvs[keys-1])...)
		}
		input += listingOf(&mvccpb.KeyValue{Key: []byte("large"), Value: make([]byte, 1400<<10)})

		broken := errors.New("broken pipe")
		if _, err := importFrom(t, client, io.MultiReader(strings.NewReader(input[:20_000]), iotest.ErrReader(broken))); !errors.Is(err, broken) {
			t.Fatalf("got %v", err)
		}
		events := watch(t, client, 0)
		if n := must.Get(importFrom(t, client, strings.NewReader(input))); n != 3*(keys+1)+1 {
			t.Fatalf("%d keys are reported", n)
		}
		got := keysAt(t, client, 0)
		for _, kv := range got[:keys] {
			if string(kv.Value) != "\xff2" || kv.ModRevision <= before {
				t.Fatalf("got %v", kv)
			}
		}
		for seen := map[string]bool{}; len(seen) < keys+1; {
			for _, event := range must.Get(events.Recv()).Events {
				seen[string(event.Kv.Key)] = true
			}
		}
	})
}

func TestImportObeysLeasesAndPermissions(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		client, ctx := testcluster.Start(t, testcluster.Options{Nodes: 1}).Client(), t.Context()
		known := &mvccpb.KeyValue{Key: []byte("known"), Lease: int64(must.Get(client.Grant(ctx, 100)).ID)}
		unknown := &mvccpb.KeyValue{Key: []byte("orphan"), Lease: 42}
		if _, err := importFrom(t, client, strings.NewReader(listingOf(known, unknown))); !errors.Is(err, backup.ErrUnknownLease) || !strings.Contains(err.Error(), "orphan") {
			t.Fatalf("got %v", err)
		}
		must.Get(importFrom(t, client, strings.NewReader(listingOf(known))))
		must.Get((&backup.Importer{Conn: client.ActiveConnection(), DropLeases: true}).Import(ctx, strings.NewReader(listingOf(unknown))))
		if got := keysAt(t, client, 0); len(got) != 2 || got[0].Lease != known.Lease || got[1].Lease != 0 {
			t.Fatalf("got %v", got)
		}

		must.Get(client.UserAdd(ctx, "root", "secret"))
		must.Get(client.UserGrantRole(ctx, "root", "root"))
		must.Get(client.AuthEnable(ctx))
		if _, err := importFrom(t, client, strings.NewReader(listingOf(known))); !errors.Is(err, rpctypes.ErrUserEmpty) {
			t.Fatalf("without a user: got %v", err)
		}
	})
}

func TestImportOfKeysOnlyEmptiesNothing(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		client := testcluster.Start(t, testcluster.Options{Nodes: 1}).Client()
		keysOnly := listingOf(&mvccpb.KeyValue{Key: []byte("a")}, &mvccpb.KeyValue{Key: []byte("b")})
		for range 2 {
			must.Get(importFrom(t, client, strings.NewReader(keysOnly)))
		}
		must.Get(client.Put(t.Context(), "b", "precious"))
		if _, err := importFrom(t, client, strings.NewReader(keysOnly)); !errors.Is(err, backup.ErrNoValues) || string(keysAt(t, client, 0)[1].Value) != "precious" {
			t.Fatalf("got %v, and the store holds %v", err, keysAt(t, client, 0))
		}
		must.Get((&backup.Importer{Conn: client.ActiveConnection(), EmptyValues: true}).Import(t.Context(), strings.NewReader(keysOnly)))
		if got := keysAt(t, client, 0); len(got[1].Value) > 0 {
			t.Fatalf("on request, the store holds %v", got)
		}
	})
}

// manyKeys returns a listing of n keys in order, about 100 to a batch.
func manyKeys(n int) string {
	var kvs []*mvccpb.KeyValue
	for i := range n {
		kvs = append(kvs, &mvccpb.KeyValue{Key: []byte(key(i)), Value: make([]byte, 10<<10)})
	}
	return listingOf(kvs...)
}

func TestImportWaitsAMinuteForAQuorum(t *testing.T) {
	for name, input := range map[string]string{"ingests": manyKeys(300), "txns": manyKeys(3), "no values": listingOf(&mvccpb.KeyValue{Key: []byte("a")})} {
		t.Run(name, func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				c := testcluster.Start(t, testcluster.Options{})
				importer := &backup.Importer{Conn: c.Client(c.Nodes[0]).ActiveConnection()}
				c.TransferLeader(wire.FirstRange, c.Nodes[0])
				c.Nodes[1].Crash()
				c.Nodes[2].Crash()
				began := time.Now()
				outcome, err := importer.Import(t.Context(), strings.NewReader(input))
				if took := time.Since(began); !errors.Is(err, rpctypes.ErrNoLeader) || errors.Is(err, backup.ErrNoValues) || took < time.Minute || took > 70*time.Second {
					t.Fatalf("after %v: got %v", took, err)
				}
				if outcome.Written != 0 || outcome.Uncertain == 0 {
					t.Fatalf("got %+v", outcome)
				}

				done := make(chan error, 1)
				go func() {
					_, err := importer.Import(t.Context(), strings.NewReader(input))
					done <- err
				}()
				must.Await(t, "the import says why it waits", func() bool { return importer.Stalled() != nil })
				c.Nodes[1].Start()
				if err := <-done; err != nil || importer.Stalled() != nil {
					t.Fatalf("with the quorum back: got %v, stalled by %v", err, importer.Stalled())
				}
			})
		})
	}
}
