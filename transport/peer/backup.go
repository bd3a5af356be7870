package peer

import (
	"context"
	"errors"
	"io"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/wire"
)

// ServeBackup lets members read this node's replicas for their snapshots. It must come before Serve.
func ServeBackup(n *Network, service *backup.Service) {
	wire.RegisterBackupServer(n, backupServer{service: service})
}

type backupServer struct {
	wire.UnsafeBackupServer
	service *backup.Service
}

// Export sends each page only when the caller asks for it. With gRPC's flow control alone, each of many ranges could buffer a whole window.
func (s backupServer) Export(stream wire.Backup_ExportServer) error {
	request, err := stream.Recv()
	if err != nil {
		return err
	}
	for page, err := range s.service.Export(stream.Context(), request) {
		if err == nil {
			err = stream.Send(page)
		}
		if err == nil {
			_, err = stream.Recv()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Exporting returns a function that reads a range's snapshot pages from another member.
func Exporting(n *Network) func(context.Context, wire.StoreID, *wire.ExportRequest) backup.Pages {
	return func(ctx context.Context, store wire.StoreID, request *wire.ExportRequest) backup.Pages {
		return func(yield func(*wire.ExportPage, error) bool) {
			if err := n.export(ctx, store, request, yield); err != nil && !errors.Is(err, io.EOF) {
				yield(nil, err)
			}
		}
	}
}

func (n *Network) export(ctx context.Context, store wire.StoreID, request *wire.ExportRequest, yield func(*wire.ExportPage, error) bool) error {
	conn, err := n.Conn(store)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := wire.NewBackupClient(conn).Export(ctx)
	if err != nil {
		return err
	}
	ask := func(r *wire.ExportRequest) { _ = stream.Send(r) } // Recv reports why a stream has ended.
	ask(request)
	for {
		page, err := stream.Recv()
		if err != nil {
			return err
		}
		// After a page of rows, ask for the next at once. After other pages, wait for the consumer: the steps
		// before the rows scan the whole index, which a node should not do for all its ranges at once.
		ahead := len(page.Rows) > 0
		if ahead {
			ask(&wire.ExportRequest{})
		}
		if !yield(page, nil) {
			return nil
		}
		if !ahead {
			ask(&wire.ExportRequest{})
		}
	}
}
