package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

var diskPerByte = measure{"disk per byte", ""}

// The targets are 25%, 10% and 10% above format 1, which stored no index.
var diskLoads = []load{diskLoad("disk-100", 100, 2.37), diskLoad("disk-1k", 1<<10, 1.38), diskLoad("disk-4k", 4<<10, 1.63)}

func diskLoad(name string, valueSize int, most float64) load {
	return load{
		name: name, about: fmt.Sprintf("the size of one node's database, for each byte of 128 MiB of keys and %d-byte values", valueSize),
		slow: true, targets: targets{diskPerByte: {Below: most}},
		run: func(t *trial) {
			n := t.start(cluster.Options{Nodes: 1}).Nodes[0]
			keys := t.scaled(128 * mebibyte / (keySize + valueSize))
			t.fill(keys, valueSize)
			t.wantKeys(keys)
			_ = n.Stop() // etcd's status is that of the signal.
			t.record(diskPerByte, float64(t.databaseSize(n))/float64(keys*(keySize+valueSize)))
		},
	}
}

// databaseSize leaves out the journal and etcd's log, which do not grow with the store.
func (t *trial) databaseSize(n *cluster.Node) int64 {
	path := filepath.Join(n.DataDir, "store.db")
	if t.system == cluster.Etcd {
		path = filepath.Join(n.DataDir, "member", "snap", "db")
	}
	info, err := os.Stat(path)
	t.must(err)
	return info.Size()
}
