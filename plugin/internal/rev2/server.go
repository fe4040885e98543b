package rev2

import (
	"context"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin"
	pb "github.com/belay-engine/belay/plugin/internal/pb/workerv2"
	"github.com/belay-engine/belay/plugin/internal/session"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

type server struct {
	pb.UnimplementedWorkerServiceServer
	session *session.Session
}

// Register serves the revision from a session.
func Register(r grpc.ServiceRegistrar, s *session.Session) {
	pb.RegisterWorkerServiceServer(r, server{session: s})
}

func (s server) InitWorker(ctx context.Context, req *pb.InitWorkerRequest) (*pb.InitWorkerResponse, error) {
	cfg, err := shim.DecodeConfig(req.GetConfig())
	if err == nil {
		err = s.session.InitWorker(ctx, cfg)
	}
	return &pb.InitWorkerResponse{}, shim.EncodeStatus(err)
}

func (s server) LoadModel(ctx context.Context, _ *pb.LoadModelRequest) (*pb.LoadModelResponse, error) {
	groups, err := s.session.LoadModel(ctx)
	return &pb.LoadModelResponse{Groups: shim.Map(groups, shim.EncodeGroup)}, shim.EncodeStatus(err)
}

func (s server) InitCache(ctx context.Context, req *pb.InitCacheRequest) (*pb.InitCacheResponse, error) {
	batch := req.GetBatch()
	if batch == nil {
		return nil, shim.EncodeStatus(plugin.Refuse("InitCache has no batch set-up"))
	}
	limits, err := s.session.InitCache(ctx, plugin.CacheConfig{
		NumBlocks:           int(req.GetNumBlocks()),
		GroupBlocks:         shim.Integers[int](req.GetGroupBlocks()),
		MaxNumSeqs:          int(batch.GetMaxNumSeqs()),
		MaxModelLen:         int(batch.GetMaxModelLen()),
		MaxNumBatchedTokens: int(batch.GetMaxNumBatchedTokens()),
		BlockSizes:          shim.Integers[int](batch.GetBlockSizes()),
	})
	return &pb.InitCacheResponse{Limits: shim.EncodeLimits(limits)}, shim.EncodeStatus(err)
}

func (s server) Execute(stream pb.WorkerService_ExecuteServer) error {
	return session.Serve(s.session, stream, func(r *session.Runner, req *pb.ExecuteRequest) *pb.ExecuteResponse {
		resp := &pb.ExecuteResponse{StepId: req.GetStepId()}
		step, err := decodeStep(req)
		if err == nil {
			resp.Output, resp.Drafts, err = shim.RunStep(r, step, req.GetMasks())
		}
		resp.Error = shim.EncodeError(err)
		return resp
	})
}

func decodeStep(req *pb.ExecuteRequest) (step *plugin.Step, err error) {
	step = &plugin.Step{
		ID:       req.GetStepId(),
		Requires: shim.Strings[plugin.Capability](req.GetRequires()),
		Finished: shim.Integers[plugin.RequestID](req.GetFinishedIds()),
		Controls: shim.DecodeControls(req.GetControls()),
	}
	step.New, err = shim.TryMap(req.GetNewRequests(), func(r *pb.NewRequest) (plugin.NewRequest, error) {
		return shim.DecodeRequest(r.GetRequest(), shim.DecodeBlocks(r.GetBlocks()))
	})
	if err != nil {
		return nil, err
	}
	step.Cached, err = decodeCached(req.GetCached())
	return step, err
}

func decodeCached(c *pb.CachedRequests) ([]plugin.CachedRequest, error) {
	err := shim.CheckColumns(len(c.GetIds()),
		shim.Column{Name: "num_computed", Len: len(c.GetNumComputed())},
		shim.Column{Name: "num_scheduled", Len: len(c.GetNumScheduled())},
		shim.Column{Name: "resumed", Len: len(c.GetResumed())},
		shim.Column{Name: "new_blocks", Len: len(c.GetNewBlocks())},
		shim.Column{Name: "drafts", Len: len(c.GetDrafts())})
	if err != nil || len(c.GetIds()) == 0 {
		return nil, err
	}
	requests := make([]plugin.CachedRequest, len(c.GetIds()))
	for i, id := range c.GetIds() {
		requests[i] = plugin.CachedRequest{
			ID:        plugin.RequestID(id),
			Work:      shim.DecodeWork(c.GetNumComputed()[i], c.GetNumScheduled()[i], c.GetDrafts()[i].GetIds()),
			Resumed:   c.GetResumed()[i],
			Blocks:    shim.DecodeBlocks(c.GetNewBlocks()[i]),
			NumOutput: plugin.NotCarried,
		}
	}
	return requests, nil
}
