package auth

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// electionWait is how long a login waits for a quorum before it issues a rescue token. It outlasts
// an election, since some clients log in only once and could not use a rescue token.
const electionWait = 3 * time.Second

var errNoPermissions = status.Error(codes.FailedPrecondition,
	"flotilla: no node that answers has a copy of the users and roles, so nobody can be let in; "+
		"start the nodes that hold range 1, or restore a backup if they are lost; "+
		"if they run but are damaged, stop one and run `flotilla recover --config FILE` on its host. "+
		"This can happen even if auth was never enabled, when damaged data cannot prove that")

// Rescue is the Gate for the calls that an operator needs when there is no quorum (K3). Without a
// quorum, it checks callers against the newest copy of the access record among the nodes that answer.
type Rescue struct {
	*Gate
	leaderless func() time.Duration
	newestCopy func(context.Context) *wire.Access
}

// NewRescue wraps gate. leaderless returns how long range 1 has had no leader. newestCopy returns the
// newest access record among the nodes that answer, or nil if none has one.
func NewRescue(gate *Gate, leaderless func() time.Duration, newestCopy func(context.Context) *wire.Access) *Rescue {
	return &Rescue{gate, leaderless, newestCopy}
}

// RequireRescuer is like RequireRoot, but also accepts a rescue token, which Authenticate issues when there is no quorum.
func (r *Rescue) RequireRescuer(ctx context.Context) error {
	var p *policy
	if r.backend.HasLeader() {
		p = r.confirmedPolicy(ctx, freshWait)
	}
	if p == nil {
		p = &policy{Access: r.newestCopy(ctx)}
	}
	if p.Access == nil {
		return errNoPermissions
	}
	err := r.check(ctx, p, rootRole)
	if errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken) {
		forRescue := proto.CloneOf(p.Access)
		forRescue.TokenKey = rescueKey(p)
		return r.check(ctx, &policy{Access: forRescue}, rootRole)
	}
	return err
}

// Authenticate is the Gate's, except that without a quorum a user with the root
// role gets a rescue token, which nothing but RequireRescuer accepts.
func (r *Rescue) Authenticate(ctx context.Context, login *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	wait := electionWait - r.leaderless()
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	if wait > 0 && r.confirmedPolicy(ctx, wait) != nil {
		return r.Gate.Authenticate(ctx, login)
	}
	p := &policy{Access: r.newestCopy(ctx)}
	if p.Access == nil {
		return nil, errNoPermissions
	}
	if !p.AuthEnabled {
		return nil, rpctypes.ErrGRPCAuthNotEnabled
	}
	user := statemachine.FindUser(p.Access, login.Name)
	err := r.passwords.verify(ctx, user, login.Password)
	if err != nil && login.Name == statemachine.Root {
		return nil, err
	} else if err != nil || !slices.Contains(user.Roles, statemachine.Root) {
		// This copy of the access record may be too old to know the user. "No leader" makes the client try another node.
		return nil, rpctypes.ErrGRPCNoLeader
	}
	return &pb.AuthenticateResponse{Header: r.backend.Header(0), Token: issueToken(rescueKey(p), user, time.Now().Add(tokenTTL))}, nil
}

// rescueKey derives the key that signs rescue tokens. "rescue" is too short to be a token's claims, so no token's signature is this key.
func rescueKey(p *policy) []byte { return sign(p.TokenKey, []byte("rescue")) }
