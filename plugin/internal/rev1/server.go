package rev1

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin"
	pb "github.com/belay-engine/belay/plugin/internal/pb/workerv1"
	"github.com/belay-engine/belay/plugin/internal/session"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

type server struct {
	pb.UnimplementedWorkerServiceServer
	session *session.Session

	// The worker sets its batch up at InitCache, from what earlier calls said.
	mu    sync.Mutex
	cache plugin.CacheConfig
}

// Register serves the revision from a session.
func Register(r grpc.ServiceRegistrar, s *session.Session) {
	pb.RegisterWorkerServiceServer(r, &server{session: s})
}

func (s *server) InitWorker(ctx context.Context, req *pb.InitWorkerRequest) (*pb.InitWorkerResponse, error) {
	cfg, err := shim.DecodeConfig(req.GetConfig())
	if err == nil {
		err = checkBatch(req.GetBatch(), cfg.BlockSize)
	}
	if err == nil {
		err = s.session.InitWorker(ctx, cfg)
	}
	if err != nil {
		return nil, shim.EncodeStatus(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cache = plugin.CacheConfig{
		MaxNumSeqs:  int(req.GetBatch().GetMaxNumSeqs()),
		MaxModelLen: int(req.GetBatch().GetMaxModelLen()),
		// The batch set-up has no token budget, but the scheduler's settings do.
		MaxNumBatchedTokens: cfg.MaxNumBatchedTokens,
	}
	return &pb.InitWorkerResponse{}, nil
}

func checkBatch(batch *pb.BatchSetup, blockSize int) error {
	if batch == nil {
		return plugin.Refuse("InitWorker has no batch set-up")
	}
	if blocks, tokens := int(batch.GetMaxNumBlocksPerReq()), int(batch.GetMaxModelLen()); blocks < blocksFor(tokens, blockSize) {
		return plugin.Refuse("%d blocks of %d tokens cannot hold a request of %d", blocks, blockSize, tokens)
	}
	return nil
}

func (s *server) LoadModel(ctx context.Context, _ *pb.LoadModelRequest) (*pb.LoadModelResponse, error) {
	groups, err := s.session.LoadModel(ctx)
	if err != nil {
		return nil, shim.EncodeStatus(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cache.BlockSizes = shim.Map(groups, func(g plugin.CacheGroup) int { return g.BlockSize })
	if len(groups) != 1 {
		return nil, refuseGroups(len(groups))
	}
	return &pb.LoadModelResponse{Cache: shim.EncodeGroup(groups[0])}, nil
}

func refuseGroups(n int) error {
	return shim.EncodeStatus(plugin.Refuse("the model has %d KV cache groups, but host API revision 1 carries one: use a later revision", n))
}

func (s *server) InitCache(ctx context.Context, req *pb.InitCacheRequest) (*pb.InitCacheResponse, error) {
	s.mu.Lock()
	cfg := s.cache
	s.mu.Unlock()
	if len(cfg.BlockSizes) > 1 {
		return nil, refuseGroups(len(cfg.BlockSizes))
	}
	cfg.NumBlocks = int(req.GetNumBlocks())
	limits, err := s.session.InitCache(ctx, cfg)
	return &pb.InitCacheResponse{Limits: shim.EncodeLimits(limits)}, shim.EncodeStatus(err)
}

func (s *server) Execute(stream pb.WorkerService_ExecuteServer) error {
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

func decodeStep(req *pb.ExecuteRequest) (*plugin.Step, error) {
	requests, err := shim.TryMap(req.GetNewRequests(), func(r *pb.NewRequest) (plugin.NewRequest, error) {
		return shim.DecodeRequest(r.GetRequest(), asGroupZero(r.GetBlockIds()))
	})
	return &plugin.Step{
		ID:       req.GetStepId(),
		Requires: shim.Strings[plugin.Capability](req.GetRequires()),
		Finished: shim.Integers[plugin.RequestID](req.GetFinishedIds()),
		Controls: shim.DecodeControls(req.GetControls()),
		New:      requests,
		Cached:   shim.Map(req.GetCachedRequests(), decodeCached),
	}, err
}

// decodeCached gives the echo its position, so that the worker can tell the
// tokens it has already stored from new ones.
func decodeCached(r *pb.CachedRequest) plugin.CachedRequest {
	cached := plugin.CachedRequest{
		ID:        plugin.RequestID(r.GetId()),
		Work:      shim.DecodeWork(r.GetNumComputed(), r.GetNumScheduled(), r.GetDrafts()),
		Resumed:   r.GetResumed(),
		Blocks:    asGroupZero(r.GetNewBlockIds()),
		Tokens:    r.GetNewTokenIds(),
		NumOutput: plugin.NotCarried,
	}
	if len(cached.Tokens) > 0 {
		cached.TokenStart = cached.NumComputed
	}
	return cached
}

func asGroupZero(blocks []int32) [][]int32 {
	if len(blocks) == 0 {
		return nil
	}
	return [][]int32{blocks}
}
