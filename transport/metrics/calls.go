package metrics

import (
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// calls counts client calls by method.
type calls struct {
	handled   *prometheus.CounterVec
	durations *prometheus.HistogramVec
	// methods caches the series of each method, so that a call need not hash its labels.
	methods sync.Map // full name to *method
}

type method struct {
	handled   *prometheus.CounterVec // by code
	succeeded prometheus.Counter
	duration  prometheus.Observer
}

func newCalls(with promauto.Factory) *calls {
	return &calls{
		handled: with.NewCounterVec(prometheus.CounterOpts{
			Name: "grpc_server_handled_total",
			Help: "Client calls that have ended, over gRPC or JSON.",
		}, []string{"grpc_type", "grpc_service", "grpc_method", "grpc_code"}),
		durations: with.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "grpc_server_handling_seconds",
			Help:    "Time from a client call's arrival to its end.",
			Buckets: latencyBuckets(),
		}, []string{"grpc_type", "grpc_service", "grpc_method"}),
	}
}

// ObserveCall counts a client's call, named "/package.Service/Method".
func (m *Metrics) ObserveCall(fullName string, took time.Duration, code codes.Code) {
	method := m.calls.method(fullName)
	method.duration.Observe(took.Seconds())
	if code == codes.OK {
		method.succeeded.Inc()
	} else {
		method.handled.WithLabelValues(code.String()).Inc()
	}
}

func (c *calls) method(fullName string) *method {
	if known, ok := c.methods.Load(fullName); ok {
		return known.(*method)
	}
	service, name, _ := strings.Cut(strings.TrimPrefix(fullName, "/"), "/")
	labels := prometheus.Labels{"grpc_type": callType(service, name), "grpc_service": service, "grpc_method": name}
	m := &method{handled: c.handled.MustCurryWith(labels), duration: c.durations.With(labels)}
	m.succeeded = m.handled.WithLabelValues(codes.OK.String())
	c.methods.Store(fullName, m)
	return m
}

func callType(service, name string) string {
	// A method that is not registered is of no known type.
	descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + name))
	method, ok := descriptor.(protoreflect.MethodDescriptor)
	switch {
	case !ok:
		return "unknown"
	case method.IsStreamingClient() && method.IsStreamingServer():
		return "bidi_stream"
	case method.IsStreamingClient():
		return "client_stream"
	case method.IsStreamingServer():
		return "server_stream"
	default:
		return "unary"
	}
}
