package admin

import (
	_ "embed"
	"errors"
	"html/template"
	"net/http"
	"time"

	"github.com/dustin/go-humanize"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

//go:embed page.html
var pageSource string

var pageTemplate = template.Must(template.New("page").Funcs(template.FuncMap{
	"key":     QuoteKey,
	"state":   StateText,
	"summary": health.Summary,
	"size":    humanize.IBytes,
	"count":   func(n uint64) string { return humanize.Comma(int64(n)) },
	"ago":     func(unix int64) string { return humanize.Time(time.Unix(unix, 0)) },
	"replicaOn": func(r *wire.RangeSummary, n *wire.NodeSummary) *wire.ReplicaSummary {
		return slicesx.Find(r.Replicas, func(replica *wire.ReplicaSummary) bool { return replica.NodeId == n.Id })
	},
}).Parse(pageSource))

// page is what the template shows.
type page struct {
	*wire.ClusterStatus
	Taken time.Time
	// Bytes and Keys are totals, counting each range once.
	Bytes, Keys uint64
	// These set the scale of the size bars.
	LargestRange, LargestNode uint64
}

func setSecurityHeaders(header http.Header) {
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'")
}

func (s *service) servePage(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	setSecurityHeaders(header)
	if err := s.authorize(r); err != nil {
		code := http.StatusUnauthorized
		if c := status.Code(err); c == codes.Unavailable || c == codes.DeadlineExceeded || c == codes.ResourceExhausted || c == codes.FailedPrecondition {
			code = http.StatusServiceUnavailable
		} else {
			header.Set("WWW-Authenticate", `Basic realm="Flotilla", charset="UTF-8"`)
		}
		http.Error(w, "This page needs a user with the root role: "+status.Convert(err).Message(), code)
		return
	}
	writePage(w, statusOf(s.opts.Health.Look(r.Context())))
}

func writePage(w http.ResponseWriter, cluster *wire.ClusterStatus) {
	p := page{ClusterStatus: cluster, Taken: time.Now().UTC()}
	for _, rng := range p.Ranges {
		p.Bytes, p.Keys, p.LargestRange = p.Bytes+rng.Bytes, p.Keys+rng.Keys, max(p.LargestRange, rng.Bytes)
	}
	for _, n := range p.Nodes {
		p.LargestNode = max(p.LargestNode, n.Bytes)
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	_ = pageTemplate.Execute(w, p) // it fails only if the browser has gone
}

// authorize accepts the same credentials as the gRPC service, and also HTTP basic authentication.
func (s *service) authorize(r *http.Request) error {
	ctx := r.Context()
	name, password, basic := r.BasicAuth()
	if !basic {
		return s.opts.Auth.RequireRescuer(ctx)
	}
	// Try without the header, which is not a token: a certificate may name the caller, or auth may be off.
	if s.opts.Auth.RequireRescuer(metadata.NewIncomingContext(ctx, nil)) == nil {
		return nil
	}
	login, err := s.opts.Auth.Authenticate(ctx, &pb.AuthenticateRequest{Name: name, Password: password})
	if errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		return rpctypes.ErrGRPCPermissionDenied // Without a quorum, only users with the root role can log in.
	} else if err != nil {
		return err
	}
	return s.opts.Auth.RequireRescuer(metadata.NewIncomingContext(ctx, metadata.Pairs(rpctypes.TokenFieldNameGRPC, login.Token)))
}

// WaitingPath is where a node that has not joined, and so takes no gRPC connections, serves its ClusterStatus as JSON. Others answer 404.
const WaitingPath = "/status/waiting"

// RegisterWaiting adds the status of a node that has not joined (K5). Such a node has no
// permissions to check a caller against, so the status holds nothing but its verdict.
func RegisterWaiting(pages *http.ServeMux, verdict func() *wire.Verdict) {
	status := func() *wire.ClusterStatus {
		v := verdict()
		return &wire.ClusterStatus{Verdict: v, Problems: []string{v.Problems[0].Cause}}
	}
	pages.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		setSecurityHeaders(w.Header())
		writePage(w, status())
	})
	pages.HandleFunc("GET "+WaitingPath, func(w http.ResponseWriter, _ *http.Request) {
		text, err := protojson.Marshal(status())
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		setSecurityHeaders(w.Header())
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(text) // It fails only if the caller has gone.
	})
}
