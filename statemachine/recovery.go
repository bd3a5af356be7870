package statemachine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/authpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// This file recovers from damage to a range's header, and to its records outside KV.

// ErrAccessLost means that a replica has lost its Access record, and so does not even know whether auth is on.
var ErrAccessLost = errors.New("the record of users and roles is lost")

// StoredAccess reads the Access record of a replica of range 1, even a quarantined one. It returns the initial
// record only if none has ever been stored.
func StoredAccess(ctx context.Context, view *storage.View) (*wire.Access, error) {
	if lost, err := view.LostBucket(accessBucket); err != nil {
		return nil, readError(err)
	} else if lost {
		return nil, ErrAccessLost
	}
	access := initialAccess()
	err := readRecord(ctx, view, storage.ForRead, accessRecord, access)
	if asUnreadable(err) != nil {
		return nil, ErrAccessLost
	} else if err != nil {
		return nil, err
	}
	return access, nil
}

// Dispensable reports whether every request can be served without the record's value.
func Dispensable(treeKey string) bool {
	bucket, _, _ := strings.Cut(treeKey, "\x00")
	return bucket == mergeBucket || bucket == directoryBucket
}

// Remembered encodes a record from the state's copy in memory, so that a damaged one can be rebuilt. It returns
// nil for a record that is not kept in memory.
func (s *State) Remembered(treeKey string) []byte {
	var m proto.Message
	switch id, isLease := leaseOf(treeKey); {
	case treeKey == accessRecord:
		m = s.access
	case treeKey == clusterRecord:
		m = s.cluster
	case isLease:
		m = s.Lease(id)
	default:
		return nil
	}
	return wire.Canonical(m)
}

// ReplaceUnreadable removes the unreadable records outside KV from stage, which is a copy of view, so that the
// state can be opened. A lost lease gets a substitute. A lost Access record is replaced by one with auth on and
// root as the only user, whose password hash must be given.
func ReplaceUnreadable(ctx context.Context, view *storage.View, stage *storage.Stage, rootPassword []byte) error {
	accessLost, err := view.LostBucket(accessBucket)
	if err != nil {
		return err
	}
	accessLost = accessLost && view.State().Desc.ID() == wire.FirstRange
	start, end := Span{}.inTree()
	for _, outside := range [][2]string{{"", start}, {end, ""}} {
		err := view.Tree().Ascend(outside[0], outside[1], func(item mst.Item) error {
			_, err := view.ValueFor(ctx, storage.ForApply, item.Key(), item.Latest()) // ForRead would wait for dead voters.
			if asUnreadable(err) == nil {
				return err
			}
			accessLost = accessLost || item.Key() == accessRecord
			return replaceRecord(ctx, view.State(), stage, &item)
		})
		if err != nil {
			return err
		}
	}
	if !accessLost {
		return nil
	}
	if len(rootPassword) == 0 {
		return fmt.Errorf("%w, or the damaged data cannot prove that there was none; "+
			"run `flotilla recover` again with `--root-password PASSWORD` to go on with auth enabled and root as the only user; "+
			"if auth was off, then run `etcdctl --user root:PASSWORD auth disable` once the node serves", ErrAccessLost)
	}
	return stage.SetRecord(ctx, accessRecord, wire.Canonical(rootOnly(rootPassword, view.Replica().HardState().GetTerm())))
}

// replaceRecord removes a record. Acknowledged writes in the log may still name a lost lease, so a lease is
// replaced by one that never expires and may hold any key.
func replaceRecord(ctx context.Context, state *wire.RangeState, stage *storage.Stage, item *mst.Item) error {
	if err := item.All(func(v mst.Version) error { return stage.Remove(ctx, item.Key(), v) }); err != nil {
		return err
	}
	id, isLease := leaseOf(item.Key())
	if !isLease {
		return nil
	}
	var header wire.Header
	if err := proto.Unmarshal(state.Machine, &header); err != nil {
		return err
	}
	lease := &wire.Lease{Id: id, Ttl: maxTTL, Deadline: maxTTL * 1000}
	if state.Desc.ID() != wire.FirstRange {
		lease = &wire.Lease{Id: id, Spans: []*wire.KeySpan{{Start: state.Desc.Start, End: state.Desc.End}}}
	} else if header.Sharding.GetSharded() {
		lease.Spans = []*wire.KeySpan{{}}
	}
	return stage.SetRecord(ctx, item.Key(), wire.Canonical(lease))
}

func rootOnly(password []byte, term uint64) *wire.Access {
	// The new epoch must exceed the lost record's, which other nodes may hold from a term that this replica never saw. See editAccess.
	const unseenTerms = 1000
	epoch := (term + unseenTerms) << 32
	tokenKey := make([]byte, 32)
	_, _ = rand.Read(tokenKey) // It never fails.
	return &wire.Access{
		Epoch: epoch, AuthEnabled: true, AuthRevision: 1, TokenKey: tokenKey, LostInTerm: term,
		Users: []*wire.User{{Name: Root, Password: password, Roles: []string{Root}, PasswordEpoch: epoch}},
		Roles: []*authpb.Role{{Name: []byte(Root)}},
	}
}

// RevisionJump is how many revisions range 1 skips in a recovery, to pass all that the lost replicas may have granted.
const RevisionJump = 1_000_000_000

// Revive returns the header with which a range restarts after losing its quorum. machine is the survivor's header,
// or empty if no replica is left.
func Revive(machine []byte, revival *wire.Revival) ([]byte, error) {
	header := &wire.Header{}
	if len(machine) == 0 {
		header = &wire.Header{Compaction: neverCompacted(), Sharding: &wire.Sharding{Sharded: true}}
	} else if err := proto.Unmarshal(machine, header); err != nil {
		return nil, fmt.Errorf("decode range header: %w", err)
	}
	if revival.Desc.ID() != wire.FirstRange {
		return wire.Canonical(header), nil
	}
	// A bounded span shows that the store has split, even if the survivor missed the first split.
	if header.Sharding.GetSharded() || len(revival.Desc.End) > 0 {
		header.Sharding = &wire.Sharding{
			Sharded: true, Lock: header.Sharding.GetLock(), Ceiling: header.Sharding.GetCeiling(),
			LastRangeId: max(header.Sharding.GetLastRangeId(), revival.LastRangeId),
		}
	}
	skipRevisions(header)
	return wire.Canonical(header), nil
}

// SkipRevisionsAfter returns range 1's header, changed to skip revisions at the first entry after index. To skip at once would give the
// acknowledged writes that are still in the log other revisions, and perhaps other outcomes.
func SkipRevisionsAfter(machine []byte, index uint64) ([]byte, error) {
	header := &wire.Header{}
	if err := proto.Unmarshal(machine, header); err != nil {
		return nil, fmt.Errorf("decode range header: %w", err)
	}
	header.SkipAfter = index
	return wire.Canonical(header), nil
}

func skipRevisions(header *wire.Header) {
	now := max(header.Revision, header.Sharding.GetCeiling()) + RevisionJump
	if header.Sharding.GetSharded() {
		header.Sharding.Ceiling = now
	} else {
		header.Revision = now
	}
	// Clients that saw a lost write must list again, and a compaction tells them so.
	header.Compaction.Point = now
}

// RebuildHeader returns a header for a range that has kept its records but lost its header. It is unknown how much
// of the history is complete, so all of it counts as compacted.
func RebuildHeader(lost storage.LostRange) ([]byte, error) {
	header := &wire.Header{Revision: max(lost.Revision, 1), Compaction: neverCompacted()}
	header.Compaction.Point = header.Revision
	if lost.LastRangeID > wire.FirstRange || lost.Desc.ID() != wire.FirstRange {
		header.Sharding = &wire.Sharding{Sharded: true}
	}
	// The lease clock was at least at the time of the newest grant or renewal.
	for key, value := range lost.Records {
		var l wire.Lease
		if start, _ := bucketSpan(leaseBucket); strings.HasPrefix(key, start) && proto.Unmarshal(value, &l) == nil {
			header.LeaseClock = &wire.LeaseClock{Now: max(header.LeaseClock.GetNow(), l.Deadline-l.Ttl*1000)}
		}
	}
	const unseenRanges = 1000
	return Revive(wire.Canonical(header), &wire.Revival{Desc: lost.Desc, LastRangeId: uint64(lost.LastRangeID) + unseenRanges})
}
