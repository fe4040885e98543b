// Package rev2 is the shim for host API revision 2, in both directions.
package rev2

import (
	"context"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/pb/commonv1"
	pb "github.com/belay-engine/belay/plugin/internal/pb/workerv2"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

type host struct {
	rpc    pb.WorkerServiceClient
	stream pb.WorkerService_ExecuteClient
}

// Connect returns the host's end, with a step stream that lasts as long as ctx.
func Connect(ctx context.Context, conn grpc.ClientConnInterface) (shim.Host, error) {
	rpc := pb.NewWorkerServiceClient(conn)
	stream, err := rpc.Execute(ctx)
	if err != nil {
		return nil, shim.Broken(err)
	}
	return &host{rpc: rpc, stream: stream}, nil
}

func (h *host) InitWorker(ctx context.Context, cfg plugin.Config) error {
	_, err := h.rpc.InitWorker(ctx, &pb.InitWorkerRequest{Config: shim.EncodeConfig(cfg)})
	return shim.DecodeStatus(err)
}

func (h *host) LoadModel(ctx context.Context) ([]plugin.CacheGroup, error) {
	resp, err := h.rpc.LoadModel(ctx, &pb.LoadModelRequest{})
	return shim.Map(resp.GetGroups(), shim.DecodeGroup), shim.DecodeStatus(err)
}

func (h *host) InitCache(ctx context.Context, cfg plugin.CacheConfig) (plugin.Limits, error) {
	resp, err := h.rpc.InitCache(ctx, &pb.InitCacheRequest{
		NumBlocks:   int64(cfg.NumBlocks),
		GroupBlocks: shim.Integers[int64](cfg.GroupBlocks),
		Batch: &pb.BatchSetup{
			MaxNumSeqs:          int64(cfg.MaxNumSeqs),
			MaxModelLen:         int64(cfg.MaxModelLen),
			MaxNumBatchedTokens: int64(cfg.MaxNumBatchedTokens),
			BlockSizes:          shim.Integers[int64](cfg.BlockSizes),
		},
	})
	return shim.DecodeLimits(resp.GetLimits()), shim.DecodeStatus(err)
}

func (h *host) Submit(step *plugin.Step, masks func() []plugin.Mask) (shim.Await, error) {
	err := h.stream.Send(&pb.ExecuteRequest{
		StepId:      step.ID,
		Requires:    shim.Strings[string](step.Requires),
		FinishedIds: shim.Integers[uint64](step.Finished),
		Controls:    shim.EncodeControls(step.Controls),
		NewRequests: shim.Map(step.New, func(r plugin.NewRequest) *pb.NewRequest {
			return &pb.NewRequest{Request: shim.EncodeRequest(r), Blocks: shim.EncodeBlocks(r.Blocks)}
		}),
		Cached: encodeCached(step.Cached),
		Masks:  shim.EncodeMasks(step, masks),
	})
	if err != nil {
		return nil, shim.Broken(err)
	}
	id, sampled := step.ID, !step.Empty()
	return func() (*plugin.Output, error) { return shim.Receive(h.stream.Recv, id, sampled) }, nil
}

func encodeCached(requests []plugin.CachedRequest) *pb.CachedRequests {
	n := len(requests)
	if n == 0 {
		return nil
	}
	c := &pb.CachedRequests{
		Ids:          make([]uint64, n),
		NumComputed:  make([]int64, n),
		NumScheduled: make([]int64, n),
		Resumed:      make([]bool, n),
		NewBlocks:    make([]*commonv1.Blocks, n),
		Drafts:       make([]*commonv1.Ids, n),
	}
	for i, r := range requests {
		c.Ids[i] = uint64(r.ID)
		c.NumComputed[i] = int64(r.NumComputed)
		c.NumScheduled[i] = int64(r.NumScheduled)
		c.Resumed[i] = r.Resumed
		c.NewBlocks[i] = shim.EncodeBlocks(r.Blocks)
		c.Drafts[i] = &commonv1.Ids{Ids: r.Drafts}
	}
	return c
}
