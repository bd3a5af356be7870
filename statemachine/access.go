package statemachine

import (
	"bytes"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Root is the name of the user that auth needs, and of the role that may do anything.
const Root = "root"

// maxAccessSize bounds the Access record, which every change rewrites.
const maxAccessSize = 8 << 20

// FindUser returns the user with the given name, or nil.
func FindUser(access *wire.Access, name string) *wire.User {
	if i, ok := userIndex(access, name); ok {
		return access.Users[i]
	}
	return nil
}

// FindRole returns the role with the given name, or nil.
func FindRole(access *wire.Access, name string) *authpb.Role {
	if i, ok := roleIndex(access, name); ok {
		return access.Roles[i]
	}
	return nil
}

func userIndex(access *wire.Access, name string) (int, bool) {
	return slices.BinarySearchFunc(access.GetUsers(), name, func(u *wire.User, name string) int {
		return strings.Compare(u.Name, name)
	})
}

func roleIndex(access *wire.Access, name string) (int, bool) {
	return slices.BinarySearchFunc(access.Roles, []byte(name), func(r *authpb.Role, name []byte) int {
		return bytes.Compare(r.Name, name)
	})
}

// initialAccess is the record of a cluster that has never stored one.
func initialAccess() *wire.Access { return &wire.Access{Epoch: 1, AuthRevision: 1} }

// accessWriter writes range 1's Access record: users, roles and alarms.
type accessWriter struct {
	batch  *storage.Batch
	record *wire.Access
}

// isStale reports whether c was authorized under an Access record that has since changed.
// Ranges other than range 1 have no record, and learn its epoch from the entry's stamp.
func (w *accessWriter) isStale(term uint64, stamp *wire.Stamp, c *wire.Command) bool {
	epoch := stamp.GetAccessEpoch()
	// A command that was logged before a recovery replaced the record may have been
	// acknowledged, so the new record refuses it only if it changes auth.
	if term > w.record.LostInTerm || c.GetAuth() != nil {
		epoch = max(epoch, w.record.Epoch)
	}
	return c.AccessEpoch != 0 && c.AccessEpoch < epoch
}

func (w *accessWriter) changeAuth(term uint64, c *wire.AuthChange) wire.Failure {
	edit := editAccess(w.record, term)
	if failure := edit.auth(c); failure != wire.Failure_NO_FAILURE {
		return failure
	}
	return w.save(edit)
}

func (w *accessWriter) changeAlarm(term uint64, r *pb.AlarmRequest) (*pb.AlarmMember, wire.Failure) {
	edit := editAccess(w.record, term)
	alarm := edit.alarm(r)
	return alarm, w.save(edit)
}

// save stores an edit. A record that is already over the size limit may still shrink.
func (w *accessWriter) save(e *accessEdit) wire.Failure {
	if !e.changed {
		return wire.Failure_NO_FAILURE
	}
	if size := proto.Size(e.Access); size > maxAccessSize && size > proto.Size(w.record) {
		return wire.Failure_ACCESS_TOO_LARGE
	}
	w.record = e.Access
	w.batch.SetRecord(accessRecord, encode(w.record))
	return wire.Failure_NO_FAILURE
}
