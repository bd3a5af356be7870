package etcdapi

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"

	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

// httpHandler admits each HTTP request of the client port, and charges it to its connection.
type httpHandler struct {
	gate           *joinGate
	admit          func(remote net.Addr) error
	pages, waiting *http.ServeMux
}

func newHTTPServer(handler httpHandler, log *slog.Logger) *http.Server {
	// The acceptor has already terminated any TLS.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler:           handler,
		Protocols:         &protocols,
		ReadHeaderTimeout: handshakeTimeout,
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: maxStreamsPerConnection},
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			client := conn.(*clientConn)
			close(client.adopted)
			return peer.NewContext(ctx, client.peer())
		},
	}
}

func (h httpHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	client := connOf(r.Context())
	ctx, err := client.memory.Open(r.Context(), client.lastRequest.Add(1), headerBytes(r.Header))
	if err != nil {
		writeError(w, err)
		return
	}
	c := clientmem.CallOf(ctx)
	defer c.End()
	_ = c.Start(false, nil) // Start fails only if a request was refused, and none has been read yet.
	if h.gate.get() == Waiting {
		if page, pattern := h.waiting.Handler(r); pattern != "" {
			page.ServeHTTP(w, r)
			return
		}
	}
	if err := h.admit(client.RemoteAddr()); err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
		return
	}
	r = r.WithContext(withMetadata(ctx, r.Header))
	r.TLS, r.Body = client.tls, countedBody{r.Body, c}
	h.pages.ServeHTTP(w, r)
}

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
		ReadHeaderTimeout: handshakeTimeout,
		IdleTimeout:       handshakeTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		// Log at debug level, since every gRPC client that is turned away causes a line.
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}, listener
}
