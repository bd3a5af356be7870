package differential

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

var (
	seed  = flag.Uint64("seed", 1, "seed of the random requests")
	scale = flag.Int("scale", 1, "multiplies the number of random requests")
)

// both holds etcd's thing and that of the system under test.
type both[T any] struct{ want, got T }

// pair is one etcd node and a three-node cluster under test, which have been sent the same requests.
// Scenarios speak in etcd's revisions.
type pair struct {
	*testing.T
	*rand.Rand
	clusters  both[*cluster.Cluster]
	revisions *revisions

	gateway bool                    // send JSON instead of gRPC
	user    string                  // whose token to send
	tokens  map[string]both[string] // by user
	leases  []int64                 // the IDs that random requests may name

	requests, values, differences int
}

// scenario runs on a whole store and on one with gaps in its revisions, which the scenario splits.
func scenario(t *testing.T, run func(*pair)) {
	t.Parallel()
	for _, store := range []string{"whole", "split"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			run(newPair(t, store == "split"))
		})
	}
}

func newPair(t *testing.T, gaps bool) *pair {
	t.Logf("seed %d", *seed)
	quick := []string{"--unsafe-no-fsync", "--bcrypt-cost=4", "--log-level=error"}
	p := &pair{
		T:    t,
		Rand: rand.New(rand.NewPCG(*seed, 0)),
		clusters: both[*cluster.Cluster]{
			cluster.New(t, cluster.Options{System: cluster.Etcd, Nodes: 1, EtcdFlags: quick}),
			cluster.New(t, cluster.Options{EtcdFlags: quick}),
		},
		revisions: newRevisions(gaps),
		tokens:    map[string]both[string]{},
	}
	p.clusters.want.Start()
	p.clusters.got.Start()
	p.clusters.want.WaitReady()
	p.clusters.got.WaitReady()
	return p
}

// split cuts the split store inside and between the prefixes that requests use.
func (p *pair) split() {
	if p.revisions.gaps {
		p.clusters.got.Split("a/3", "b", "b/5", "c/2")
	}
}

// repeat runs random steps. It splits the store early on, so that history lies on both sides of the first split.
func (p *pair) repeat(steps int, step func()) {
	for i := range steps * *scale {
		if i == steps/8 {
			p.split()
		}
		step()
	}
}

// routes picks a random node of the cluster under test.
func (p *pair) routes() both[route] {
	token := p.tokens[p.user]
	return both[route]{
		route{p.clusters.want.Nodes[0], token.want, p.gateway},
		route{pick(p, p.clusters.got.Nodes...), token.got, p.gateway},
	}
}

// catchUp brings a node up to date, so that a call that is allowed to be stale has only one right answer.
func (p *pair) catchUp(node *cluster.Node) {
	p.Helper()
	request := &pb.RangeRequest{Key: everything, RangeEnd: everything, CountOnly: true}
	err := p.call(route{node: node, token: p.tokens["root"].got}, methodFor(request), request).err
	if err != nil && !errors.Is(err, rpctypes.ErrGRPCUserEmpty) { // root has yet to log in
		p.Fatalf("reading from %s: %v", node.Name, err)
	}
}

func mayBeStale(request proto.Message) bool {
	switch request := request.(type) {
	case *pb.PutRequest, *pb.DeleteRangeRequest:
		return cluster.SystemUnderTest() == cluster.Etcd // whose followers may hold an old auth revision
	case *pb.RangeRequest:
		return request.Serializable
	}
	return true
}

// answer is a reply or an error.
type answer struct {
	reply proto.Message
	err   error
}

// call returns a method's first reply, or RangeStream's merged ones.
func (p *pair) call(r route, m method, request proto.Message) answer {
	ctx, cancel := context.WithTimeout(p.Context(), must.Timeout)
	defer cancel()
	receive, err := r.start(ctx, m, request)
	if err != nil {
		return answer{err: err}
	}
	if m.Name() == "RangeStream" {
		return mergeChunks(receive)
	}
	reply, err := receive()
	if err != nil {
		return answer{err: err}
	}
	return answer{reply: reply}
}

func mergeChunks(receive receiver) answer {
	whole := &pb.RangeResponse{}
	for {
		chunk, err := receive()
		if errors.Is(err, io.EOF) {
			return answer{reply: whole}
		}
		if err != nil {
			return answer{err: err}
		}
		if whole.Header != nil || whole.Count != 0 || whole.More {
			return answer{err: errors.New("a chunk before the last has a header, a count or more")}
		}
		proto.Merge(whole, chunk.(*pb.RangeStreamResponse).RangeResponse)
	}
}

// begin sends a request to both systems. The function it returns waits for their answers.
func (p *pair) begin(m method, request proto.Message) (what string, wait func() both[answer]) {
	p.Helper()
	p.requests++
	routes, translated := p.routes(), p.revisions.translate(request, p.Uint64())
	if mayBeStale(request) {
		p.catchUp(routes.got.node)
	}
	want, got := make(chan answer, 1), make(chan answer, 1)
	go func() { want <- p.call(routes.want, m, request) }()
	go func() { got <- p.call(routes.got, m, translated) }()
	what = fmt.Sprintf("request %d, to %s as %q: %s {%s}", p.requests, routes.got.node.Name, p.user, m.Name(), brief(request))
	return what, func() both[answer] { return both[answer]{<-want, <-got} }
}

// do sends each request to both systems and compares the answers.
func (p *pair) do(requests ...proto.Message) {
	p.Helper()
	for _, request := range requests {
		p.doMethod(methodFor(request), request)
	}
}

// doMethod returns etcd's reply, or nil for an error.
func (p *pair) doMethod(m method, request proto.Message) proto.Message {
	p.Helper()
	what, wait := p.begin(m, request)
	answers := wait()
	p.compare(what, request, answers)
	return answers.want.reply
}

// attempt compares only errors, for calls whose replies describe the server and not its contents.
func (p *pair) attempt(requests ...proto.Message) {
	p.Helper()
	for _, request := range requests {
		what, wait := p.begin(methodFor(request), request)
		answers := wait()
		p.wantSame(what, fmt.Sprint(answers.want.err), fmt.Sprint(answers.got.err))
	}
}

// compareContents reads every key.
func (p *pair) compareContents() {
	p.Helper()
	p.do(&pb.RangeRequest{Key: everything, RangeEnd: everything})
}
