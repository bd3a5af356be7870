package differential

import (
	"bytes"
	"cmp"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	gocmp "github.com/google/go-cmp/cmp"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// compare wants equal answers. On a split store it checks R2, R3 and R4 on the way.
func (p *pair) compare(what string, request proto.Message, answers both[answer]) {
	p.Helper()
	if answers.want.err == nil && answers.got.err == nil {
		if err := p.revisions.learn(revisionOf(answers.want.reply), p.newestRevisionIn(answers.got.reply)); err != nil {
			p.Fatalf("%s: %v", what, err)
		}
	}
	if answers.got.err == nil {
		p.revisions.rank(answers.got.reply)
	}
	p.wantSame(what, describe(request, answers.want), describe(request, answers.got))
}

func revisionOf(reply proto.Message) int64 {
	return reply.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader().GetRevision()
}

// newestRevisionIn is the header's revision, unless a read is the first to show a write made by a call that still waits.
func (p *pair) newestRevisionIn(reply proto.Message) int64 {
	if read, ok := reply.(*pb.RangeResponse); ok {
		for _, kv := range read.Kvs {
			if kv.ModRevision > p.revisions.shown {
				return kv.ModRevision
			}
		}
	}
	return revisionOf(reply)
}

func (p *pair) wantSame(what, want, got string) {
	p.Helper()
	if want == got {
		return
	}
	p.Errorf("%s\nat etcd's revision %d (-etcd +tested):\n%s", what, p.revisions.current(),
		gocmp.Diff(strings.Split(want, "\n"), strings.Split(got, "\n")))
	if p.differences++; p.differences == 8 {
		p.FailNow() // the stores have probably parted
	}
}

// describe renders all that must be equal in an answer, and nothing else.
func describe(request proto.Message, a answer) string {
	if a.err != nil {
		return a.err.Error()
	}
	reply := proto.Clone(a.reply)
	forgetTies(request, reply)
	walk(reply, func(part proto.Message) {
		switch part := part.(type) {
		case *pb.ResponseHeader:
			part.ClusterId, part.MemberId, part.RaftTerm = presence(part.ClusterId), presence(part.MemberId), presence(part.RaftTerm)
		case *pb.AuthenticateResponse:
			part.Token = fmt.Sprint(part.Token != "")
		case *pb.LeaseGrantResponse:
			if request.(*pb.LeaseGrantRequest).ID == 0 {
				part.ID = min(part.ID, 1)
			}
		case *pb.LeaseTimeToLiveResponse:
			if spent := part.GrantedTTL - part.TTL; part.TTL > 0 && spent >= 0 && spent < longTTL/2 {
				part.TTL = part.GrantedTTL
			}
			slices.SortFunc(part.Keys, bytes.Compare)
		case *pb.LeaseLeasesResponse:
			slices.SortFunc(part.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
		}
	})
	return prototext.MarshalOptions{Multiline: true, EmitUnknown: true}.Format(abridge(reply))
}

func presence(id uint64) uint64 { return min(id, 1) }

// forgetTies removes the order among keys that sort as equal, and which of them a limit kept.
func forgetTies(request, reply proto.Message) {
	switch request := request.(type) {
	case *pb.RangeRequest:
		forgetRangeTies(request, reply.(*pb.RangeResponse))
	case *pb.TxnRequest:
		reply, ops := reply.(*pb.TxnResponse), request.Failure
		if reply.Succeeded {
			ops = request.Success
		}
		for i, op := range ops[:min(len(ops), len(reply.Responses))] {
			if inner := reply.Responses[i].GetResponseRange(); inner != nil && op.GetRequestRange() != nil {
				forgetTies(op.GetRequestRange(), inner)
			}
			if inner := reply.Responses[i].GetResponseTxn(); inner != nil && op.GetRequestTxn() != nil {
				forgetTies(op.GetRequestTxn(), inner)
			}
		}
	}
}

// sortNumbers leaves out keys and values, which never tie: see value.
var sortNumbers = map[pb.RangeRequest_SortTarget]func(*mvccpb.KeyValue) int64{
	pb.RangeRequest_VERSION: (*mvccpb.KeyValue).GetVersion,
	pb.RangeRequest_CREATE:  (*mvccpb.KeyValue).GetCreateRevision,
	pb.RangeRequest_MOD:     (*mvccpb.KeyValue).GetModRevision,
}

func forgetRangeTies(request *pb.RangeRequest, reply *pb.RangeResponse) {
	number := sortNumbers[request.SortTarget]
	for rest := reply.Kvs; number != nil && len(rest) > 0; {
		tied := 1
		for tied < len(rest) && number(rest[tied]) == number(rest[0]) {
			tied++
		}
		slices.SortFunc(rest[:tied], func(a, b *mvccpb.KeyValue) int { return bytes.Compare(a.Key, b.Key) })
		if tied == len(rest) && reply.More {
			for i, kv := range rest {
				rest[i] = &mvccpb.KeyValue{Key: fmt.Appendf(nil, "any key that sorts as %d", number(kv))}
			}
		}
		rest = rest[tied:]
	}
}

// abridge replaces long byte strings with their length and checksum.
func abridge(message proto.Message) proto.Message {
	walk(message, func(m proto.Message) {
		m.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
			if long, ok := value.Interface().([]byte); ok && len(long) > 100 {
				short := fmt.Appendf(nil, "%d bytes, crc %x", len(long), crc32.ChecksumIEEE(long))
				m.ProtoReflect().Set(field, protoreflect.ValueOfBytes(short))
			}
			return true
		})
	})
	return message
}

func brief(request proto.Message) string {
	return fmt.Sprintf("%.1500v", abridge(proto.Clone(request)))
}
