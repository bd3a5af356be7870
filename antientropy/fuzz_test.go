package antientropy

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// fixedSource is a source that gives one answer to every request for versions.
type fixedSource struct {
	wire.ReconcileClient
	reply *wire.PullHistories
	calls int
}

func (p *fixedSource) Versions(context.Context, *wire.PullWants, ...grpc.CallOption) (*wire.PullHistories, error) {
	p.calls++
	return p.reply, nil
}

// FuzzPullReply checks that no reply keeps a pull going for ever, or answers what was not asked.
func FuzzPullReply(f *testing.F) {
	history := &wire.PullHistory{Listed: []*wire.VersionRef{refOf(mst.Version{Rev: 5})}}
	for _, seed := range []*wire.PullHistories{
		{Histories: []*wire.PullHistory{history, history}},
		{Histories: []*wire.PullHistory{history}, More: true},
		{Histories: []*wire.PullHistory{{}}, More: true},
		{Histories: []*wire.PullHistory{history, history, history}},
	} {
		data, err := proto.Marshal(seed)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(data, uint64(0))
	}
	f.Fuzz(func(t *testing.T, data []byte, limit uint64) {
		source := &fixedSource{reply: &wire.PullHistories{}}
		if proto.Unmarshal(data, source.reply) != nil {
			return
		}
		wants := []*wire.PullWant{{Key: []byte("a"), Limit: limit}, {Key: []byte("b")}}
		r := &remote{peer: source, offer: &wire.PullOffer{}, progress: &progress{}}
		err := r.list(t.Context(), wants, func(want int, _ mst.Version) error {
			if want >= len(wants) || source.calls > 2*len(wants) {
				t.Fatalf("call %d answers want %d of %d", source.calls, want, len(wants))
			}
			return nil
		})
		if err != nil && !errors.Is(err, errBadReply) {
			t.Fatalf("got %v, want errBadReply", err)
		}
	})
}
