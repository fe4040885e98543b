package revision_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/belay-engine/belay/plugin/internal/revision"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func eachRevision(t *testing.T, test func(*testing.T, revision.Revision)) {
	for _, r := range revision.All() {
		t.Run(fmt.Sprint("revision ", r.Number), func(t *testing.T) { test(t, r) })
	}
}

// exchange is one message from the host and the plugin's answer. They are built
// from descriptors, so no shim has a hand in them.
type exchange struct {
	method            protoreflect.MethodDescriptor
	request, response proto.Message
}

func (e exchange) path() string {
	return fmt.Sprintf("/%s/%s", e.method.Parent().FullName(), e.method.Name())
}

func newExchange(t *testing.T, revision int, method, request, response string) exchange {
	t.Helper()
	service := fmt.Sprintf("belay.worker.v%d.WorkerService.", revision)
	if revision == 4 {
		if service = "belay.worker.v3.WorkerService."; method == "Step" {
			service = "belay.worker.v4.StepService."
		}
	}
	find := protoregistry.GlobalFiles.FindDescriptorByName
	found, err := find(protoreflect.FullName(service + method))
	if err != nil {
		found, err = find(protoreflect.FullName("belay.common.v1.PlatformService." + method))
	}
	require.NoError(t, err, method)
	e := exchange{method: found.(protoreflect.MethodDescriptor)}
	e.request, e.response = dynamicpb.NewMessage(e.method.Input()), dynamicpb.NewMessage(e.method.Output())
	require.NoError(t, prototext.Unmarshal([]byte(request), e.request), request)
	require.NoError(t, prototext.Unmarshal([]byte(response), e.response), response)
	return e
}

func readTranscript(t *testing.T, revision int) []exchange {
	return readExchanges(t, revision, fmt.Sprint("revision", revision))
}

func readExchanges(t *testing.T, revision int, name string) (transcript []exchange) {
	data, err := os.ReadFile("testdata/" + name + ".textproto")
	require.NoError(t, err)
	for _, text := range strings.Split(string(data), "\n--> ")[1:] {
		text, response, _ := strings.Cut(text, "\n<--")
		method, request, _ := strings.Cut(text, "\n")
		transcript = append(transcript, newExchange(t, revision, method, request, response))
	}
	require.NotEmpty(t, transcript)
	return transcript
}

func assertMessage(t *testing.T, want, got proto.Message) {
	t.Helper()
	assert.Truef(t, proto.Equal(want, got), "%s\nwant: %v\ngot:  %v", proto.MessageName(want), want, got)
}

// connect serves in memory until the test ends.
func connect(t *testing.T, server *grpc.Server) *grpc.ClientConn {
	listener := bufconn.Listen(1 << 16)
	go func() { _ = server.Serve(listener) }()
	conn, err := grpc.NewClient("passthrough:///plugin",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = conn.Close()
		server.Stop()
	})
	return conn
}

func numbered(number int) revision.Revision { return revision.Among([]int{number})[0] }

// stepExchange is an exchange on a revision's step stream.
func stepExchange(t *testing.T, revision int, request, response string) exchange {
	t.Helper()
	return newExchange(t, revision, map[int]string{1: "Execute", 2: "Execute", 3: "Step", 4: "Step"}[revision], request, response)
}
