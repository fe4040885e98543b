package client

import (
	"context"
	"fmt"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/belay-engine/belay/plugin/internal/handshake"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// attach connects to a plugin that runs with --debug. That process is not the
// host's to end, so the connection stands in for it.
func attach(ctx context.Context, opts Options) (*link, error) {
	target, err := handshake.ParseAttachment(opts.Attach)
	if err != nil {
		return nil, err
	}
	rev, err := negotiate(target.Socket, target.Revisions, opts.Revisions)
	if err != nil {
		return nil, err
	}
	conn, err := grpc.NewClient("passthrough:///plugin", append(handshake.DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", target.Socket)
		}))...)
	if err != nil {
		return nil, err
	}
	hangUp := func() { _ = conn.Close() }

	// An earlier host may have died and left its worker behind.
	ctx, cancel := context.WithTimeout(ctx, opts.StartTimeout)
	defer cancel()
	if err := shim.NewPlatform(conn).CloseWorker(ctx); err != nil {
		hangUp()
		return nil, fmt.Errorf("cannot attach to the plugin at %s: %w; check that it is running and has no other host", target.Socket, err)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		// A call can succeed just before the state says Ready.
		conn.WaitForStateChange(context.Background(), connectivity.Connecting)
		conn.WaitForStateChange(context.Background(), connectivity.Ready)
	}()
	return &link{
		path:     target.Socket,
		pid:      target.PID,
		served:   target.Revisions,
		revision: rev,
		conn:     conn,
		done:     done,
		exit:     func() error { return fmt.Errorf("the plugin at %s is no longer attached", target.Socket) },
		kill:     hangUp,
		hangUp:   hangUp,
	}, nil
}
