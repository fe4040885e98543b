package server

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin/internal/handshake"
	"github.com/belay-engine/belay/plugin/internal/revision"
	"github.com/belay-engine/belay/plugin/internal/session"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// serveDebug serves every revision, to one host after another, until it is
// interrupted. The socket's folder keeps other users out.
func serveDebug(s *session.Session, revisions []revision.Revision) error {
	dir, err := handshake.NewSocketDir("belay-debug-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	socket := filepath.Join(dir, "socket")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}

	server := handshake.NewServer(nil)
	shim.RegisterPlatform(server, s)
	for _, r := range revisions {
		r.Register(firstWins{server}, s)
	}
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(interrupted, func() {
		stop() // a second signal ends a worker that is stuck
		server.Stop()
	})

	fmt.Fprintln(os.Stderr, "Serving until interrupted. To attach a host, run it with this in its environment:")
	fmt.Printf("%s=%s\n", handshake.AttachEnv,
		handshake.Attachment{PID: os.Getpid(), Revisions: revision.Numbers(revisions), Socket: socket})
	return run(s, func() error { return server.Serve(listener) })
}

// firstWins keeps the first of two services with one name. A revision may serve part of an
// earlier one's service, and that one serves all of it.
type firstWins struct{ *grpc.Server }

func (s firstWins) RegisterService(service *grpc.ServiceDesc, impl any) {
	if _, taken := s.GetServiceInfo()[service.ServiceName]; !taken {
		s.Server.RegisterService(service, impl)
	}
}
