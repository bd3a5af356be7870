package statemachine_test

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// model is etcd's KV semantics in the plainest form: a whole map for each revision.
type model struct {
	at        []keyMap // by revision
	changes   []*wire.Change
	compacted int64
	leases    map[int64]bool

	// The request under way.
	work    keyMap
	pending []*wire.Change
}

type keyMap map[string]*mvccpb.KeyValue

func newModel() *model { return &model{at: []keyMap{{}, {}}, compacted: -1, leases: map[int64]bool{}} }

func (m *model) revision() int64 { return int64(len(m.at) - 1) }

func (m *model) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{Revision: m.revision() + int64(min(len(m.pending), 1))}
}

// atomically keeps what run changed, unless it fails.
func (m *model) atomically(run func() error) error {
	m.work = maps.Clone(m.at[m.revision()])
	err := run()
	if err == nil && len(m.pending) > 0 {
		m.at, m.changes = append(m.at, m.work), append(m.changes, m.pending...)
	}
	m.work, m.pending = m.at[m.revision()], nil
	return err
}

func (keys keyMap) list(key, end []byte) (kvs []*mvccpb.KeyValue) {
	for _, k := range slices.Sorted(maps.Keys(keys)) {
		if k == string(key) && len(end) == 0 || k >= string(key) && (k < string(end) || string(end) == "\x00") {
			kvs = append(kvs, proto.CloneOf(keys[k]))
		}
	}
	return kvs
}

func (m *model) rangeKeys(r *pb.RangeRequest) (*pb.RangeResponse, error) {
	keys := m.work
	switch {
	case r.Revision > m.revision():
		return nil, rpctypes.ErrGRPCFutureRev
	case r.Revision > 0 && r.Revision < m.compacted:
		return nil, rpctypes.ErrGRPCCompacted
	case r.Revision > 0:
		keys = m.at[r.Revision]
	}
	kvs := keys.list(r.Key, r.RangeEnd)
	resp := &pb.RangeResponse{Header: m.header(), Count: int64(len(kvs))}
	if r.CountOnly {
		return resp, nil
	}
	unfiltered := r.MinModRevision|r.MaxModRevision|r.MinCreateRevision|r.MaxCreateRevision == 0
	if r.Limit > 0 && r.SortOrder == pb.RangeRequest_NONE && unfiltered {
		kvs = kvs[:min(len(kvs), int(r.Limit)+1)]
	}
	kvs = slices.DeleteFunc(kvs, func(kv *mvccpb.KeyValue) bool {
		return kv.ModRevision < r.MinModRevision || r.MaxModRevision != 0 && kv.ModRevision > r.MaxModRevision ||
			kv.CreateRevision < r.MinCreateRevision || r.MaxCreateRevision != 0 && kv.CreateRevision > r.MaxCreateRevision
	})
	slices.SortStableFunc(kvs, func(a, b *mvccpb.KeyValue) int {
		if r.SortOrder == pb.RangeRequest_DESCEND {
			a, b = b, a
		}
		return [...]int{
			bytes.Compare(a.Key, b.Key), cmp.Compare(a.Version, b.Version), cmp.Compare(a.CreateRevision, b.CreateRevision),
			cmp.Compare(a.ModRevision, b.ModRevision), bytes.Compare(a.Value, b.Value),
		}[r.SortTarget]
	})
	if resp.More = r.Limit > 0 && len(kvs) > int(r.Limit); resp.More {
		kvs = kvs[:r.Limit]
	}
	for _, kv := range kvs {
		if r.KeysOnly {
			kv.Value = nil
			if r.SortTarget != pb.RangeRequest_VALUE {
				kv.Lease = 0
			}
		}
	}
	resp.Kvs = kvs
	return resp, nil
}

func (m *model) change(kv *mvccpb.KeyValue) {
	kv.ModRevision = m.revision() + 1
	c := &wire.Change{Op: uint32(len(m.pending)), Kv: kv}
	if kv.CreateRevision != kv.ModRevision {
		c.PrevKv = m.at[m.revision()][string(kv.Key)]
	}
	m.pending = append(m.pending, c)
	if m.work[string(kv.Key)] = kv; kv.Version == 0 {
		delete(m.work, string(kv.Key))
	}
}

func (m *model) put(p *pb.PutRequest) (*pb.PutResponse, error) {
	prev := m.work[string(p.Key)]
	if p.Lease != 0 && !m.leases[p.Lease] {
		return nil, rpctypes.ErrGRPCLeaseNotFound
	}
	if prev == nil && (p.IgnoreLease || p.IgnoreValue) {
		return nil, rpctypes.ErrGRPCKeyNotFound
	}
	kv := &mvccpb.KeyValue{
		Key: p.Key, Value: p.Value, Lease: p.Lease,
		Version: prev.GetVersion() + 1, CreateRevision: cmp.Or(prev.GetCreateRevision(), m.revision()+1),
	}
	if p.IgnoreValue {
		kv.Value = prev.Value
	}
	if p.IgnoreLease {
		kv.Lease = prev.Lease
	}
	m.change(kv)
	if !p.PrevKv {
		prev = nil
	}
	return &pb.PutResponse{Header: m.header(), PrevKv: prev}, nil
}

func (m *model) deleteRange(d *pb.DeleteRangeRequest) *pb.DeleteRangeResponse {
	kvs := m.work.list(d.Key, d.RangeEnd)
	for _, kv := range kvs {
		m.change(&mvccpb.KeyValue{Key: kv.Key})
	}
	resp := &pb.DeleteRangeResponse{Header: m.header(), Deleted: int64(len(kvs))}
	if d.PrevKv {
		resp.PrevKvs = kvs
	}
	return resp
}

func (m *model) holds(c *pb.Compare) bool {
	kvs := m.at[m.revision()].list(c.Key, c.RangeEnd)
	if len(kvs) == 0 && c.Target != pb.Compare_VALUE {
		kvs = []*mvccpb.KeyValue{{}}
	}
	return len(kvs) > 0 && !slices.ContainsFunc(kvs, func(kv *mvccpb.KeyValue) bool {
		sign := [...]int{
			cmp.Compare(kv.Version, c.GetVersion()), cmp.Compare(kv.CreateRevision, c.GetCreateRevision()),
			cmp.Compare(kv.ModRevision, c.GetModRevision()), bytes.Compare(kv.Value, c.GetValue()), cmp.Compare(kv.Lease, c.GetLease()),
		}[c.Target]
		return ![...]bool{sign == 0, sign > 0, sign < 0, sign != 0}[c.Result]
	})
}

func (m *model) txn(txn *pb.TxnRequest) (*pb.TxnResponse, error) {
	resp := &pb.TxnResponse{Header: &pb.ResponseHeader{}}
	branch := txn.Failure
	if resp.Succeeded = !slices.ContainsFunc(txn.Compare, func(c *pb.Compare) bool { return !m.holds(c) }); resp.Succeeded {
		branch = txn.Success
	}
	for _, op := range branch {
		var (
			out pb.ResponseOp
			err error
		)
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			r := &pb.ResponseOp_ResponseRange{}
			r.ResponseRange, err = m.rangeKeys(op.RequestRange)
			out.Response = r
		case *pb.RequestOp_RequestPut:
			r := &pb.ResponseOp_ResponsePut{}
			r.ResponsePut, err = m.put(op.RequestPut)
			out.Response = r
		case *pb.RequestOp_RequestDeleteRange:
			out.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: m.deleteRange(op.RequestDeleteRange)}
		case *pb.RequestOp_RequestTxn:
			r := &pb.ResponseOp_ResponseTxn{}
			r.ResponseTxn, err = m.txn(op.RequestTxn)
			out.Response = r
		}
		if err != nil {
			return nil, err
		}
		resp.Responses = append(resp.Responses, &out)
	}
	return resp, nil
}

func (m *model) leaseKeys(id int64) (keys [][]byte) {
	for _, kv := range m.work.list(nil, []byte{0}) {
		if kv.Lease == id {
			keys = append(keys, kv.Key)
		}
	}
	return keys
}

// apply returns what a command should answer.
func (m *model) apply(c *wire.Command) (*wire.Result, error) {
	res := &wire.Result{}
	err := m.atomically(func() (err error) {
		switch op := c.Op.(type) {
		case *wire.Command_Put:
			var resp *pb.PutResponse
			resp, err = m.put(op.Put)
			res.PrevKv = resp.GetPrevKv()
		case *wire.Command_DeleteRange:
			res.DeleteRange = m.deleteRange(op.DeleteRange)
		case *wire.Command_Txn:
			if res.Txn, err = m.txn(op.Txn); err == nil {
				res.Txn.Header = m.header()
			}
		case *wire.Command_Compact:
			err = m.compact(op.Compact.Revision)
		case *wire.Command_GrantLease:
			if m.leases[op.GrantLease.ID] {
				return rpctypes.ErrGRPCLeaseExist
			}
			m.leases[op.GrantLease.ID], res.Ttls = true, []int64{op.GrantLease.TTL}
		case *wire.Command_RevokeLease:
			if !m.leases[op.RevokeLease.Id] {
				return rpctypes.ErrGRPCLeaseNotFound
			}
			delete(m.leases, op.RevokeLease.Id)
			for _, key := range m.leaseKeys(op.RevokeLease.Id) {
				m.change(&mvccpb.KeyValue{Key: key})
			}
		}
		return err
	})
	res.Revision = m.revision()
	return res, err
}

func (m *model) compact(revision int64) error {
	if revision <= m.compacted {
		return rpctypes.ErrGRPCCompacted
	}
	if revision > m.revision() {
		return rpctypes.ErrGRPCFutureRev
	}
	m.compacted = revision
	return nil
}
