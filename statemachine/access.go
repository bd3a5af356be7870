package statemachine

import (
	"bytes"
	"slices"
	"sort"
	"strings"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Root is the name of the user that must exist before auth is enabled, and of the role that may do anything.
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
	// A command that was logged before a recovery replaced the record may have been acknowledged. So the new record's epoch does not count
	// against such a command, unless the command changes auth.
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
	data := wire.Canonical(e.Access)
	if len(data) > maxAccessSize && len(data) > len(wire.Canonical(w.record)) {
		return wire.Failure_ACCESS_TOO_LARGE
	}
	w.record = e.Access
	w.batch.SetRecord(accessRecord, data)
	return wire.Failure_NO_FAILURE
}

// accessEdit is a changed copy of the Access record. It shares each user and role with the original until it changes them.
type accessEdit struct {
	*wire.Access
	changed bool
}

// editAccess starts an edit. The new epoch has the term in its high bits, so that a change after a recovery is
// newer than the lost changes, which other nodes may still hold.
func editAccess(old *wire.Access, term uint64) *accessEdit {
	return &accessEdit{Access: &wire.Access{
		Epoch:        max(old.Epoch, term<<32) + 1,
		AuthEnabled:  old.AuthEnabled,
		AuthRevision: old.AuthRevision,
		TokenKey:     old.TokenKey,
		Users:        slices.Clone(old.Users),
		Roles:        slices.Clone(old.Roles),
		Alarms:       slices.Clone(old.Alarms),
		LostInTerm:   old.LostInTerm,
	}}
}

// bumpAuthRevision ends a successful change that etcd counts in its auth revision.
func (e *accessEdit) bumpAuthRevision() wire.Failure {
	e.AuthRevision++
	e.changed = true
	return wire.Failure_NO_FAILURE
}

// mutableUser returns a copy of the user that the edit may change, or nil.
func (e *accessEdit) mutableUser(name string) *wire.User {
	i, ok := userIndex(e.Access, name)
	if !ok {
		return nil
	}
	e.Users[i] = proto.CloneOf(e.Users[i])
	return e.Users[i]
}

// mutableRole returns a copy of the role that the edit may change, or nil.
func (e *accessEdit) mutableRole(name string) *authpb.Role {
	i, ok := roleIndex(e.Access, name)
	if !ok {
		return nil
	}
	e.Roles[i] = &authpb.Role{Name: e.Roles[i].Name, KeyPermission: slices.Clone(e.Roles[i].KeyPermission)}
	return e.Roles[i]
}

// alarm returns the alarm that it raised or cleared, or nil.
func (e *accessEdit) alarm(r *pb.AlarmRequest) *pb.AlarmMember {
	alarm := &pb.AlarmMember{MemberID: r.MemberID, Alarm: r.Alarm}
	i := slices.IndexFunc(e.Alarms, func(a *pb.AlarmMember) bool { return proto.Equal(a, alarm) })
	switch {
	case r.Action == pb.AlarmRequest_ACTIVATE && r.Alarm != pb.AlarmType_NONE:
		if i < 0 {
			e.Alarms, e.changed = append(e.Alarms, alarm), true
		}
	case r.Action == pb.AlarmRequest_DEACTIVATE && i >= 0:
		e.Alarms, e.changed = slices.Delete(e.Alarms, i, i+1), true
	default:
		return nil
	}
	return alarm
}

func (e *accessEdit) auth(c *wire.AuthChange) wire.Failure {
	switch c := c.Change.(type) {
	case *wire.AuthChange_Enable:
		return e.enable(c.Enable)
	case *wire.AuthChange_Disable:
		if !e.AuthEnabled {
			return wire.Failure_NO_FAILURE
		}
		e.AuthEnabled, e.TokenKey = false, nil
		return e.bumpAuthRevision()
	case *wire.AuthChange_AddUser:
		return e.addUser(c.AddUser)
	case *wire.AuthChange_ChangePassword:
		return e.changePassword(c.ChangePassword)
	case *wire.AuthChange_DeleteUser:
		return e.deleteUser(c.DeleteUser.Name)
	case *wire.AuthChange_GrantRole:
		return e.grantRole(c.GrantRole.User, c.GrantRole.Role)
	case *wire.AuthChange_RevokeRole:
		return e.revokeRole(c.RevokeRole.Name, c.RevokeRole.Role)
	case *wire.AuthChange_AddRole:
		return e.addRole(c.AddRole.Name)
	case *wire.AuthChange_DeleteRole:
		return e.deleteRole(c.DeleteRole.Role)
	case *wire.AuthChange_GrantPermission:
		return e.grantPermission(c.GrantPermission.Name, c.GrantPermission.Perm)
	case *wire.AuthChange_RevokePermission:
		return e.revokePermission(c.RevokePermission)
	}
	return wire.Failure_UNKNOWN_COMMAND
}

func (e *accessEdit) enable(tokenKey []byte) wire.Failure {
	root := FindUser(e.Access, Root)
	switch {
	case e.AuthEnabled:
	case root == nil:
		return wire.Failure_ROOT_USER_MISSING
	case !slices.Contains(root.Roles, Root):
		return wire.Failure_ROOT_ROLE_MISSING
	default:
		e.AuthEnabled, e.TokenKey, e.changed = true, tokenKey, true
	}
	return wire.Failure_NO_FAILURE
}

func (e *accessEdit) addUser(u *wire.User) wire.Failure {
	if u.Name == "" {
		return wire.Failure_USER_NAME_EMPTY
	}
	i, exists := userIndex(e.Access, u.Name)
	if exists {
		return wire.Failure_USER_EXISTS
	}
	e.Users = slices.Insert(e.Users, i, &wire.User{Name: u.Name, Password: u.Password, NoPassword: u.NoPassword, PasswordEpoch: e.Epoch})
	return e.bumpAuthRevision()
}

func (e *accessEdit) changePassword(to *wire.User) wire.Failure {
	u := e.mutableUser(to.Name)
	if u == nil {
		return wire.Failure_USER_NOT_FOUND
	}
	if !u.NoPassword {
		u.Password, u.PasswordEpoch = to.Password, e.Epoch
	}
	return e.bumpAuthRevision()
}

func (e *accessEdit) deleteUser(name string) wire.Failure {
	if e.AuthEnabled && name == Root {
		return wire.Failure_INVALID_AUTH_CHANGE
	}
	i, exists := userIndex(e.Access, name)
	if !exists {
		return wire.Failure_USER_NOT_FOUND
	}
	e.Users = slices.Delete(e.Users, i, i+1)
	return e.bumpAuthRevision()
}

func (e *accessEdit) grantRole(user, role string) wire.Failure {
	u := e.mutableUser(user)
	if u == nil {
		return wire.Failure_USER_NOT_FOUND
	}
	if role != Root && FindRole(e.Access, role) == nil {
		return wire.Failure_ROLE_NOT_FOUND
	}
	i, granted := slices.BinarySearch(u.Roles, role)
	if granted {
		return wire.Failure_NO_FAILURE
	}
	u.Roles = slices.Insert(u.Roles, i, role)
	return e.bumpAuthRevision()
}

func (e *accessEdit) revokeRole(user, role string) wire.Failure {
	if e.AuthEnabled && user == Root && role == Root {
		return wire.Failure_INVALID_AUTH_CHANGE
	}
	u := e.mutableUser(user)
	if u == nil {
		return wire.Failure_USER_NOT_FOUND
	}
	i, granted := slices.BinarySearch(u.Roles, role)
	if !granted {
		return wire.Failure_ROLE_NOT_GRANTED
	}
	u.Roles = slices.Delete(u.Roles, i, i+1)
	return e.bumpAuthRevision()
}

func (e *accessEdit) addRole(name string) wire.Failure {
	if name == "" {
		return wire.Failure_ROLE_NAME_EMPTY
	}
	i, exists := roleIndex(e.Access, name)
	if exists {
		return wire.Failure_ROLE_EXISTS
	}
	e.Roles = slices.Insert(e.Roles, i, &authpb.Role{Name: []byte(name)})
	return e.bumpAuthRevision()
}

func (e *accessEdit) deleteRole(name string) wire.Failure {
	if e.AuthEnabled && name == Root {
		return wire.Failure_INVALID_AUTH_CHANGE
	}
	i, exists := roleIndex(e.Access, name)
	if !exists {
		return wire.Failure_ROLE_NOT_FOUND
	}
	e.Roles = slices.Delete(e.Roles, i, i+1)
	for _, u := range e.Users {
		if j, granted := slices.BinarySearch(u.Roles, name); granted {
			u = e.mutableUser(u.Name)
			u.Roles = slices.Delete(u.Roles, j, j+1)
		}
	}
	return e.bumpAuthRevision()
}

func (e *accessEdit) grantPermission(role string, p *authpb.Permission) wire.Failure {
	if p == nil {
		return wire.Failure_PERMISSION_NOT_GIVEN
	}
	if len(p.Key) == 0 || SpanOf(p.Key, p.RangeEnd).Empty() {
		return wire.Failure_INVALID_AUTH_CHANGE
	}
	r := e.mutableRole(role)
	if r == nil {
		return wire.Failure_ROLE_NOT_FOUND
	}
	// As in etcd, only the first permission that starts at the key can be replaced. Granting any other again lists it twice.
	granted := r.KeyPermission
	first := sort.Search(len(granted), func(i int) bool { return bytes.Compare(granted[i].Key, p.Key) >= 0 })
	if first < len(granted) && sameKeys(granted[first], p.Key, p.RangeEnd) {
		granted[first] = p
		return e.bumpAuthRevision()
	}
	after := sort.Search(len(granted), func(i int) bool { return bytes.Compare(granted[i].Key, p.Key) > 0 })
	r.KeyPermission = slices.Insert(granted, after, p)
	return e.bumpAuthRevision()
}

func (e *accessEdit) revokePermission(req *pb.AuthRoleRevokePermissionRequest) wire.Failure {
	r := e.mutableRole(req.Role)
	if r == nil {
		return wire.Failure_ROLE_NOT_FOUND
	}
	before := len(r.KeyPermission)
	r.KeyPermission = slices.DeleteFunc(r.KeyPermission, func(p *authpb.Permission) bool { return sameKeys(p, req.Key, req.RangeEnd) })
	if len(r.KeyPermission) == before {
		return wire.Failure_PERMISSION_NOT_GRANTED
	}
	return e.bumpAuthRevision()
}

func sameKeys(p *authpb.Permission, key, rangeEnd []byte) bool {
	return bytes.Equal(p.Key, key) && bytes.Equal(p.RangeEnd, rangeEnd)
}
