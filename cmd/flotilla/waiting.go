package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/resolver"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// firstDialTimeout outlasts the time for which a restarted member refuses clients while it looks for its cluster.
	firstDialTimeout = 2 * time.Second
	waitingTimeout   = time.Second
	maxWaitingBytes  = 1 << 20
)

// waitingError means that a node runs, but takes no clients (K5). Its verdict always has at least one problem.
type waitingError struct {
	address string
	status  *wire.ClusterStatus
}

func (e *waitingError) Error() string {
	problem := e.status.Verdict.Problems[0]
	return fmt.Sprintf("%s takes no clients: %s; %s", e.address, printable(problem.Cause), printable(problem.Remedy))
}

// findWaiting asks the nodes over HTTP, and returns a *waitingError if one of them is waiting to join, and otherwise nil.
func findWaiting(ctx context.Context, addresses []resolver.Address, settings *tls.Config) error {
	client := &http.Client{
		Timeout:       waitingTimeout,
		Transport:     &http.Transport{TLSClientConfig: settings, DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	scheme := "http://"
	if settings != nil {
		scheme = "https://"
	}
	asking, ctx := errgroup.WithContext(ctx)
	for _, address := range addresses {
		asking.Go(func() error {
			if status, err := getStatus(ctx, client, scheme+address.Addr+admin.WaitingPath); err == nil && len(status.Verdict.GetProblems()) > 0 {
				return &waitingError{address.Addr, status}
			}
			return nil
		})
	}
	return asking.Wait()
}

func getStatus(ctx context.Context, client *http.Client, url string) (*wire.ClusterStatus, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxWaitingBytes))
	if err != nil {
		return nil, err
	}
	status := &wire.ClusterStatus{}
	return status, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(body, status)
}
