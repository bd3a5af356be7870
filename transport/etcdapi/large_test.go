package etcdapi

import (
	"bufio"
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestLargeRepliesAreEncodedWhole(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	keys := func() (kvs []*mvccpb.KeyValue) {
		for total := 0; total <= largeReplyBytes; {
			value := bytes.Repeat([]byte{byte(total)}, random.IntN(1<<random.IntN(20)))
			kvs, total = append(kvs, &mvccpb.KeyValue{Key: fmt.Append(nil, total), Value: value, Version: 1}), total+len(value)
		}
		return kvs
	}
	header := &pb.ResponseHeader{Revision: 7}
	deleted := &pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: &pb.DeleteRangeResponse{Deleted: 3, PrevKvs: keys()}}}
	for _, want := range []proto.Message{
		&pb.RangeResponse{Header: header, Kvs: keys(), Count: 9, More: true},
		&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Kvs: keys()}},
		&pb.TxnResponse{Header: header, Succeeded: true, Responses: []*pb.ResponseOp{
			{Response: &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{}}},
			{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: &pb.TxnResponse{Header: &pb.ResponseHeader{}, Responses: []*pb.ResponseOp{deleted}}}},
		}},
	} {
		var pieces pieceWriter
		reply, got := proto.Clone(want), want.ProtoReflect().New().Interface()
		must.Succeed(t, pieces.message(reply, proto.Size(reply)))
		if must.Succeed(t, proto.Unmarshal(bytes.Join(pieces.buffers, nil), got)); !proto.Equal(got, want) {
			t.Errorf("%T differs as protobuf", want)
		}
		var text bytes.Buffer
		out := bufio.NewWriter(&text)
		must.Succeed(t, streamJSON(out, proto.Clone(want)))
		must.Succeed(t, out.Flush())
		if must.Succeed(t, protojson.Unmarshal(text.Bytes(), got)); !proto.Equal(got, want) {
			t.Errorf("%T differs as JSON", want)
		}
	}
}
