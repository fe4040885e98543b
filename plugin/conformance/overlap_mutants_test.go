package conformance_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/handshake"
	"github.com/belay-engine/belay/plugin/internal/pb/commonv1"
	"github.com/belay-engine/belay/plugin/internal/pb/workerv3"
	"github.com/belay-engine/belay/plugin/internal/pb/workerv4"
	"github.com/belay-engine/belay/plugin/internal/rev4"
	"github.com/belay-engine/belay/plugin/internal/session"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// wrongServer stands for a plugin in another language, which completes the steps itself. It
// edits the messages on their way to and from Belay's server, so that the whole gets a rule wrong.
type wrongServer struct {
	grpc.ServerStream
	fault
	groups *[]*commonv1.CacheGroup
	// accepted counts the drafts that each request's last step accepted.
	accepted map[uint64]int
	held     any
}

// serveWrongly is a plugin under --debug, with a wrong server for revision 4.
func serveWrongly(p plugin.Platform, f fault) error {
	dir, err := handshake.NewSocketDir("belay-debug-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	if err != nil {
		return err
	}
	var groups []*commonv1.CacheGroup
	s, server := session.New(p), handshake.NewServer([]grpc.ServerOption{
		grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, call grpc.UnaryHandler) (any, error) {
			resp, err := call(ctx, req)
			if loaded, ok := resp.(*workerv3.LoadModelResponse); ok {
				groups = loaded.GetGroups()
			}
			return resp, err
		}),
		grpc.StreamInterceptor(func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, call grpc.StreamHandler) error {
			return call(srv, &wrongServer{ServerStream: stream, fault: f, groups: &groups, accepted: map[uint64]int{}})
		}),
	})
	shim.RegisterPlatform(server, s)
	rev4.Register(server, s)
	go func() { _ = server.Serve(listener) }()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	fmt.Printf("%s=%s\n", handshake.AttachEnv, handshake.Attachment{PID: os.Getpid(), Revisions: []int{4}, Socket: listener.Addr().String()})
	return s.Run(ctx)
}

func (s *wrongServer) RecvMsg(m any) error {
	err := s.ServerStream.RecvMsg(m)
	if err == nil {
		s.request(s, m.(*workerv4.StepRequest))
	}
	return err
}

func (s *wrongServer) SendMsg(m any) error {
	resp := m.(*workerv4.StepResponse)
	for _, r := range resp.GetOutput().GetRequests() {
		s.accepted[r.GetId()] = max(len(r.GetTokens())-1, 0)
	}
	if s.answersLate && resp.GetStepId() == 1 {
		s.held = m
		return nil
	}
	err := s.ServerStream.SendMsg(m)
	if held := s.held; err == nil && held != nil {
		s.held = nil
		return s.ServerStream.SendMsg(held)
	}
	return err
}

// eachAhead returns a fault that edits the entry of each request that is ahead.
func eachAhead(edit func(s *wrongServer, c *workerv3.CachedRequests, id uint64, entry *int32)) fault {
	return fault{request: func(s *wrongServer, req *workerv4.StepRequest) {
		cached := req.GetExecute().GetCached()
		for i := range req.GetAhead() {
			if req.Ahead[i] >= 0 {
				edit(s, cached, cached.GetIds()[i], &req.Ahead[i])
			}
		}
	}}
}

func overlapMutants() []mutant {
	entries := func(edit func(accepted int, entry *int32)) fault {
		return eachAhead(func(s *wrongServer, _ *workerv3.CachedRequests, id uint64, entry *int32) { edit(s.accepted[id], entry) })
	}
	ordinary := entries(func(_ int, entry *int32) { *entry = -1 })
	late := ordinary
	late.answersLate = true
	const notAsDrafted = "goes on exactly as long as its tokens equal the drafts.*Suspect proposals that are not fed forward"
	return []mutant{
		{"answers out of order", "overlap/decode", "it is for step 2, not step 1.*answers out of order", late},
		{"accepted drafts ignored", "overlap/accepted_drafts", "Suspect accepted drafts that are not added", entries(func(accepted int, entry *int32) {
			if accepted > 0 {
				*entry = -1
			}
		})},
		{"proposals not fed forward", "overlap/own_drafts", notAsDrafted, entries(func(_ int, entry *int32) { *entry = 0 })},
		{"proposals not cut", "overlap/own_drafts", notAsDrafted, entries(func(_ int, entry *int32) { *entry = 3 })},
		{"stopped request runs on", "overlap/stop_token", "schedules 1 requests, but its output has 2.*not left out", ordinary},
		{"failed request runs on", "overlap/failure", "not left out after it has failed", ordinary},
		{"ahead is not checked", "overlap/refusals", "was accepted, although a request is ahead in the middle of its prompt", ordinary},
		{"state blocks not swapped", "cache/state/overlap", wrongLogprob + "not swapped", eachAhead(func(s *wrongServer, c *workerv3.CachedRequests, id uint64, _ *int32) {
			// The server's own swap undoes this one.
			g := slices.IndexFunc(*s.groups, func(g *commonv1.CacheGroup) bool { return g.GetKind() == string(plugin.RecurrentState) })
			blocks, at := c.GetNewBlocks()[id].GetGroups()[g].GetIds(), s.accepted[id]
			blocks[0], blocks[at] = blocks[at], blocks[0]
		})},
		{"tokens that depend on the overlap", "overlap/against_in_turn", "the same seed gives .* with overlap", fault{added: func(n *plugin.NewRequest) {
			n.Sampling.Seed += uint64(n.ID) / 9 // The first eight requests run in turn.
		}}},
	}
}

func drafterMutants() []mutant {
	drafts := func(edit func(*plugin.Draft)) fault { return fault{draft: edit} }
	return []mutant{
		{"false claim of a drafter", "drafter/greedy", `has the drafts \[\], but its blocks hold 3`, fault{mute: true}},
		{"drafts out of order", "drafter/greedy", "its own drafter, which proposes token .* the pick is greedy", drafts(func(d *plugin.Draft) { slices.Reverse(d.Tokens) })},
		{"greedy drafts at a temperature", "drafter/seeded", "gave only .* the target's random number", drafts(func(d *plugin.Draft) { d.Tokens = []int32{4, 4, 4} })},
		{"drafts past the blocks", "drafter/blocks", "its blocks have room for 2", drafts(func(d *plugin.Draft) { d.Tokens = append(d.Tokens, 0, 0)[:3] })},
	}
}
