package main

import (
	"bufio"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"io"
	"math"
	"math/rand/v2"
	"os/exec"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// dataset is any number of keys, which are computed and never held. Like key's, they are 32 random
// hexadecimal digits. They are numbered in key order, which is the order of a listing.
type dataset struct{ keys, valueSize int }

func (d dataset) key(i int) string {
	random, gap := rand.NewPCG(uint64(i), 0), math.MaxUint64/uint64(d.keys)
	var raw [keySize / 2]byte
	binary.BigEndian.PutUint64(raw[:], uint64(i)*gap+random.Uint64()%gap)
	binary.BigEndian.PutUint64(raw[8:], random.Uint64())
	return hex.EncodeToString(raw[:])
}

func (d dataset) value(i int) string { return value(i, d.valueSize) }

func (d dataset) holds(i int, kv *mvccpb.KeyValue) bool {
	return string(kv.Key) == d.key(i) && string(kv.Value) == d.value(i)
}

// writeListing writes what `etcdctl get --write-out json` would.
func (d dataset) writeListing(w io.Writer) error {
	out := bufio.NewWriterSize(w, mebibyte)
	for i, before := 0, `{"kvs":[`; i < d.keys; i, before = i+1, "," {
		entry := append(append(out.AvailableBuffer(), before...), `{"key":"`...)
		entry = append(base64.StdEncoding.AppendEncode(entry, []byte(d.key(i))), `","value":"`...)
		entry = append(base64.StdEncoding.AppendEncode(entry, []byte(d.value(i))), `"}`...)
		if _, err := out.Write(entry); err != nil {
			return err
		}
	}
	_, _ = out.WriteString("]}") // Flush reports the error.
	return out.Flush()
}

// load stores a dataset by `flotilla import`, or in etcd by Txns.
func (t *trial) load(d dataset) {
	if t.system == cluster.Etcd {
		t.fillWith(d.keys, func(i int) clientv3.Op { return clientv3.OpPut(d.key(i), d.value(i)) })
	} else {
		listing, w := io.Pipe()
		defer listing.Close()
		go func() { w.CloseWithError(d.writeListing(w)) }()
		cmd := t.flotilla("import", "-")
		cmd.Stdin = listing
		t.finish(cmd)
	}
	t.wantKeys(d.keys)
}

// flotilla returns a command for the trial's cluster, which may take as long as the trial.
func (t *trial) flotilla(args ...string) *exec.Cmd {
	return exec.CommandContext(t.ctx, cluster.Flotilla.Binary(t), append(args, "--endpoints", strings.Join(t.endpoints, ","))...)
}

func (t *trial) finish(cmd *exec.Cmd) {
	if out, err := cluster.Output(cmd); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

// overwrites puts random keys of a dataset again, with the same values.
func (t *trial) overwrites(d dataset) func(int) operation {
	return func(client int) operation {
		return func() error {
			i := rand.IntN(d.keys)
			_, err := t.client(client).Put(t.ctx, d.key(i), d.value(i))
			return err
		}
	}
}

func (t *trial) lookups(d dataset) func(int) operation {
	return func(client int) operation {
		return func() error { return t.getStored(t.client(client), d.key(rand.IntN(d.keys))) }
	}
}
