package peer

import (
	"context"
	"net"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

type meetingServer struct {
	wire.UnimplementedMeetingServer
	network *Network
}

func (s meetingServer) Hello(ctx context.Context, req *wire.HelloRequest) (*wire.HelloResponse, error) {
	hello := s.network.hello()
	hello.MayRejoin = req.WantsRejoin && hello.Joinable && s.network.cluster.CanSpareAbsent(ctx)
	return hello, nil
}

func (n *Network) hello() *wire.HelloResponse {
	id := n.disk.Identity()
	self := n.self()
	self.Seen = nil // A position counts only once its store has been checked against the witnesses.
	seeds := n.seeds.Load()
	return &wire.HelloResponse{
		Protocol:   Protocol,
		Self:       self,
		ClusterId:  id.ClusterId,
		TreeSeed:   id.TreeSeed,
		Seeds:      n.opts.Seeds,
		HadData:    n.opts.HadData,
		Standalone: seeds != nil && seeds.solitary,
		Joinable:   seeds != nil && !seeds.outnumbered && n.cluster.HasLeader(),
		Restore:    id.Restore,
		Pledge:     id.Pledge,
	}
}

func (s meetingServer) Link(stream wire.Meeting_LinkServer) error {
	n := s.network
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	greeting := first.GetHandshake()
	if greeting.GetProtocol() != Protocol {
		return status.Errorf(codes.FailedPrecondition, "node %q speaks protocol %d, not %d", n.opts.Name, Protocol, greeting.GetProtocol())
	}
	if err := n.checkAddressee(wire.ClusterID(greeting.ClusterId), wire.StoreID(greeting.ToStore)); err != nil {
		return err
	}
	from := wire.StoreID(greeting.Self.GetStoreId())
	reply := &wire.Envelope{Handshake: n.greeting(from)}
	if reply.Handshake.Refusal != wire.Handshake_NONE {
		return stream.Send(reply)
	}
	if err := n.heedHandshake(greeting); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	l := n.learn(&wire.Peer{StoreId: uint64(from), Name: greeting.Self.GetName(), Address: greeting.Self.GetAddress()})
	if l == nil {
		return status.Errorf(codes.Unavailable, "node %q takes no link from store %v", n.opts.Name, from)
	}
	if err := stream.Send(reply); err != nil {
		return err
	}
	return l.listen(stream, greeting)
}

// bystander answers for a node whose store cannot take part.
type bystander struct {
	wire.UnimplementedMeetingServer
	opts Options
}

func (b bystander) Hello(context.Context, *wire.HelloRequest) (*wire.HelloResponse, error) {
	self := &wire.Peer{Name: b.opts.Name, Address: b.opts.Address}
	return &wire.HelloResponse{Protocol: Protocol, Self: self, Seeds: b.opts.Seeds, HadData: true}, nil
}

func (b bystander) Link(wire.Meeting_LinkServer) error {
	return status.Errorf(codes.FailedPrecondition, "node %q cannot use its data, and waits to join again", b.opts.Name)
}

// AwaitRejoin is for a node whose store must not vote (A8). It answers on listener
// as a veteran, and returns nil once a seed finds that no range needs this node,
// so that its files can be set aside. Until then it logs why it waits.
func AwaitRejoin(ctx context.Context, listener net.Listener, opts Options) error {
	server := newServer(opts)
	wire.RegisterMeetingServer(server, bystander{opts: opts})
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Stop()
	serving.Go(func() { _ = server.Serve(listener) }) // Seeds that get no answer wait, just as they do for a veteran.
	return pollSeeds(ctx, opts, &wire.HelloRequest{WantsRejoin: true}, func(answers []answer) (bool, Wait, error) {
		return slices.ContainsFunc(answers, answer.GetMayRejoin), Wait{
			Cause: "a range has no quorum without this node, or this node holds the only copy",
			Remedy: "start the other nodes, or else use `flotilla recover` on a survivor; if none has the newest writes, stop all nodes and run `flotilla recover --config FILE` on this host; " +
				"to restore a backup instead, first move this node's directory away",
		}, nil
	})
}

// RunningMember returns one of the addresses at which a member of some cluster answers, or "".
func RunningMember(ctx context.Context, opts Options, addresses []string) string {
	for _, a := range askSeeds(ctx, opts, addresses, &wire.HelloRequest{}) {
		if a.GetClusterId() != 0 || mayServe(a.err) {
			return a.seed
		}
	}
	return ""
}
