// Package rev1 is the shim for host API revision 1, in both directions.
package rev1

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin"
	pb "github.com/belay-engine/belay/plugin/internal/pb/workerv1"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

type host struct {
	rpc      pb.WorkerServiceClient
	stream   pb.WorkerService_ExecuteClient
	settings atomic.Pointer[plugin.Config] // those that the batch was set up with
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
	_, err := h.rpc.InitWorker(ctx, &pb.InitWorkerRequest{
		Config: shim.EncodeConfig(cfg),
		Batch: &pb.BatchSetup{
			MaxNumSeqs:         int64(cfg.MaxNumSeqs),
			MaxModelLen:        int64(cfg.MaxModelLen),
			MaxNumBlocksPerReq: int64(blocksFor(cfg.MaxModelLen, cfg.BlockSize)),
		},
	})
	if err == nil {
		h.settings.Store(&cfg)
	}
	return shim.DecodeStatus(err)
}

// blocksFor leaves a block size that is not positive for the worker to refuse.
func blocksFor(tokens, blockSize int) int {
	if blockSize <= 0 {
		return 0
	}
	return (tokens + blockSize - 1) / blockSize
}

func (h *host) LoadModel(ctx context.Context) ([]plugin.CacheGroup, error) {
	resp, err := h.rpc.LoadModel(ctx, &pb.LoadModelRequest{})
	if err != nil {
		return nil, shim.DecodeStatus(err)
	}
	if resp.GetCache() == nil {
		return nil, shim.Malformed("LoadModel returned no cache")
	}
	return []plugin.CacheGroup{shim.DecodeGroup(resp.GetCache())}, nil
}

// InitCache sends the pool's size alone: the batch was set up with the worker,
// and serves any smaller one.
func (h *host) InitCache(ctx context.Context, cfg plugin.CacheConfig) (plugin.Limits, error) {
	if s := h.settings.Load(); s != nil &&
		(cfg.MaxNumSeqs > s.MaxNumSeqs || cfg.MaxModelLen > s.MaxModelLen || cfg.MaxNumBatchedTokens > s.MaxNumBatchedTokens) {
		return plugin.Limits{}, plugin.Refuse(
			"host API revision 1 sets the batch up at InitWorker: its %d requests, %d tokens a request and %d a step cannot grow to %d, %d and %d",
			s.MaxNumSeqs, s.MaxModelLen, s.MaxNumBatchedTokens, cfg.MaxNumSeqs, cfg.MaxModelLen, cfg.MaxNumBatchedTokens)
	}
	resp, err := h.rpc.InitCache(ctx, &pb.InitCacheRequest{NumBlocks: int64(cfg.NumBlocks)})
	return shim.DecodeLimits(resp.GetLimits()), shim.DecodeStatus(err)
}

func (h *host) Submit(step *plugin.Step, masks func() []plugin.Mask) (await shim.Await, err error) {
	req := &pb.ExecuteRequest{
		StepId:      step.ID,
		Requires:    shim.Strings[string](step.Requires),
		FinishedIds: shim.Integers[uint64](step.Finished),
		Controls:    shim.EncodeControls(step.Controls),
	}
	if req.NewRequests, err = shim.TryMap(step.New, encodeNew); err != nil {
		return nil, err
	}
	if req.CachedRequests, err = shim.TryMap(step.Cached, encodeCached); err != nil {
		return nil, err
	}
	req.Masks = shim.EncodeMasks(step, masks)
	if err := h.stream.Send(req); err != nil {
		return nil, shim.Broken(err)
	}
	id, sampled := step.ID, !step.Empty()
	return func() (*plugin.Output, error) { return shim.Receive(h.stream.Recv, id, sampled) }, nil
}

func encodeNew(r plugin.NewRequest) (*pb.NewRequest, error) {
	blocks, err := flatten(r.ID, r.Blocks)
	return &pb.NewRequest{Request: shim.EncodeRequest(r), BlockIds: blocks}, err
}

func encodeCached(r plugin.CachedRequest) (*pb.CachedRequest, error) {
	blocks, err := flatten(r.ID, r.Blocks)
	return &pb.CachedRequest{
		Id:           uint64(r.ID),
		NumComputed:  int64(r.NumComputed),
		NumScheduled: int64(r.NumScheduled),
		Resumed:      r.Resumed,
		NewBlockIds:  blocks,
		NewTokenIds:  echo(r),
		Drafts:       r.Drafts,
	}, err
}

// echo returns the scheduled tokens that the host knows. Counts that make no
// sense give none, and are the worker's to refuse.
func echo(r plugin.CachedRequest) []int32 {
	start := r.NumComputed
	end := min(start+r.NumScheduled-len(r.Drafts), len(r.Tokens))
	if start < 0 || start >= end {
		return nil
	}
	return r.Tokens[start:end]
}

func flatten(id plugin.RequestID, groups [][]int32) ([]int32, error) {
	switch len(groups) {
	case 0:
		return nil, nil
	case 1:
		return groups[0], nil
	}
	return nil, plugin.Refuse("request %d has blocks in %d cache groups, but host API revision 1 carries one", id, len(groups))
}
