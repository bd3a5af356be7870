package main

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// noop is three tuned gRPC servers that do nothing: the most that any store could reach with this client.
const noop cluster.System = "noop"

// noopVariable makes this program one of them, at the address that it holds.
const noopVariable = "BENCH_SERVE_NOOP"

func (t *trial) startNoop() {
	self, err := os.Executable()
	t.must(err)
	log := filepath.Join(cluster.Dir(t, "noop"), "log")
	var processes []*cluster.Process
	for range 3 {
		addr, cmd := cluster.FreeAddr(t), exec.Command(self)
		cmd.Env = append(os.Environ(), noopVariable+"="+addr)
		processes, t.endpoints = append(processes, cluster.StartProcess(t, cmd, log)), append(t.endpoints, addr)
	}
	t.processes = func() []*cluster.Process { return processes }
}

func serveNoop(addr string) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.NumStreamWorkers(128), grpc.StaticStreamWindowSize(4<<20), grpc.StaticConnWindowSize(16<<20))
	pb.RegisterKVServer(server, noopKV{})
	return server.Serve(listener)
}

type noopKV struct{ pb.UnimplementedKVServer }

var (
	noopHeader = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: 1, RaftTerm: 1}
	noopKVs    = []*mvccpb.KeyValue{{Key: []byte(key(0)), Value: []byte(value(0, 256))}}
)

func (noopKV) Put(context.Context, *pb.PutRequest) (*pb.PutResponse, error) {
	return &pb.PutResponse{Header: noopHeader}, nil
}

func (noopKV) Txn(context.Context, *pb.TxnRequest) (*pb.TxnResponse, error) {
	return &pb.TxnResponse{Header: noopHeader}, nil
}

func (noopKV) Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error) {
	return &pb.RangeResponse{Header: noopHeader, Kvs: noopKVs, Count: 1}, nil
}
