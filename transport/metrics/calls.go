package metrics

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

type method struct {
	handled   *prometheus.CounterVec // by code
	succeeded prometheus.Counter
	duration  prometheus.Observer
}

// ObserveCall counts a client's call, named "/package.Service/Method".
func (m *Metrics) ObserveCall(fullName string, took time.Duration, code codes.Code) {
	method := m.method(fullName)
	method.duration.Observe(took.Seconds())
	if code == codes.OK {
		method.succeeded.Inc()
	} else {
		method.handled.WithLabelValues(code.String()).Inc()
	}
}

func (m *Metrics) method(fullName string) *method {
	if known, ok := m.methods.Load(fullName); ok {
		return known.(*method)
	}
	service, name, _ := strings.Cut(strings.TrimPrefix(fullName, "/"), "/")
	labels := prometheus.Labels{"grpc_type": callType(service, name), "grpc_service": service, "grpc_method": name}
	series := &method{handled: m.calls.MustCurryWith(labels), duration: m.callDurations.With(labels)}
	series.succeeded = series.handled.WithLabelValues(codes.OK.String())
	m.methods.Store(fullName, series)
	return series
}

func callType(service, name string) string {
	// If the lookup fails, descriptor is nil and the type is "unknown".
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
