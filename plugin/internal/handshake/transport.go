package handshake

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"

	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
)

const (
	// maxMessageBytes is protobuf's own limit. gRPC's default is 4 MiB, which
	// one step's masks can pass.
	maxMessageBytes = math.MaxInt32

	// windowBytes is the flow-control window. Fixing it turns off the ping with
	// which gRPC would follow each step to estimate bandwidth. Its size makes
	// window updates rare, and lets both sides send while neither reads.
	windowBytes = 1 << 30

	// maxSocketParent leaves room for three generated names, of 64 bytes in
	// all, in the 103 bytes that macOS allows a socket's path.
	maxSocketParent = 39
)

// DialOptions returns the host's gRPC settings.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes), grpc.MaxCallSendMsgSize(maxMessageBytes)),
	}
}

// NewServer returns a gRPC server with the plugin's settings.
func NewServer(opts []grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(opts,
		grpc.StaticStreamWindowSize(windowBytes),
		grpc.StaticConnWindowSize(windowBytes),
		grpc.MaxRecvMsgSize(maxMessageBytes))...)
}

// SocketParent returns the temporary directory, or /tmp if a socket beneath
// that would have too long a path.
func SocketParent() string {
	if dir := os.TempDir(); filepath.IsAbs(dir) && len(dir) <= maxSocketParent {
		return dir
	}
	return "/tmp"
}

// NewSocketDir makes a folder for a socket, which only this user can enter.
func NewSocketDir(prefix string) (string, error) {
	dir, err := os.MkdirTemp(SocketParent(), prefix)
	if err != nil {
		return "", fmt.Errorf("no folder for the plugin's socket: %w; set TMPDIR to a writable one", err)
	}
	return dir, nil
}

// PluginSet returns a go-plugin set whose server side calls register, and whose
// client side dispenses the *grpc.ClientConn.
func PluginSet(register func(*grpc.Server)) goplugin.PluginSet {
	return goplugin.PluginSet{PluginName: services{register: register}}
}

type services struct {
	goplugin.NetRPCUnsupportedPlugin
	register func(*grpc.Server)
}

func (s services) GRPCServer(_ *goplugin.GRPCBroker, server *grpc.Server) error {
	s.register(server)
	return nil
}

func (services) GRPCClient(_ context.Context, _ *goplugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	return conn, nil
}
