package etcdapi

import (
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
)

// NewStorelessPort returns the client port of a node that has no usable store, and the listener
// to serve it on. It speaks HTTP/1 only, so no gRPC connection completes (K5). config may be nil.
func NewStorelessPort(listener net.Listener, config *tls.Config, pages http.Handler, log *slog.Logger) (*http.Server, net.Listener) {
	if config != nil {
		listener = tls.NewListener(listener, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			settings, err := config.GetConfigForClient(hello)
			if err == nil {
				settings = settings.Clone()
				settings.NextProtos = []string{"http/1.1"}
			}
			return settings, err
		}})
	}
	return &http.Server{
		Handler:           pages,
		ReadHeaderTimeout: greetingTimeout,
		IdleTimeout:       greetingTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		// Every gRPC client that is turned away would be logged.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}, listener
}
