// Package rev3 is the shim for host API revision 3, in both directions.
package rev3

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/pb/commonv1"
	pb "github.com/belay-engine/belay/plugin/internal/pb/workerv3"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// LifeCycle is the host's end of the calls before the first step, which revision 4 keeps.
type LifeCycle struct {
	rpc         pb.WorkerServiceClient
	speculative atomic.Bool
}

// NewLifeCycle returns those calls on a connection.
func NewLifeCycle(conn grpc.ClientConnInterface) *LifeCycle {
	return &LifeCycle{rpc: pb.NewWorkerServiceClient(conn)}
}

type host struct {
	*LifeCycle
	stream pb.WorkerService_StepClient
}

// Connect returns the host's end, with a step stream that lasts as long as ctx.
func Connect(ctx context.Context, conn grpc.ClientConnInterface) (shim.Host, error) {
	calls := NewLifeCycle(conn)
	stream, err := calls.rpc.Step(ctx)
	if err != nil {
		return nil, shim.Broken(err)
	}
	return &host{calls, stream}, nil
}

// InitWorker implements [shim.Host].
func (h *LifeCycle) InitWorker(ctx context.Context, cfg plugin.Config) error {
	if _, err := h.rpc.InitWorker(ctx, &pb.InitWorkerRequest{Config: shim.EncodeConfig(cfg)}); err != nil {
		return shim.DecodeStatus(err)
	}
	h.speculative.Store(cfg.NumSpeculativeTokens > 0)
	return nil
}

// LoadModel implements [shim.Host].
func (h *LifeCycle) LoadModel(ctx context.Context) ([]plugin.CacheGroup, error) {
	resp, err := h.rpc.LoadModel(ctx, &pb.LoadModelRequest{})
	if err != nil {
		return nil, shim.DecodeStatus(err)
	}
	groups, sizes := shim.Map(resp.GetGroups(), shim.DecodeGroup), resp.GetKernelBlockSizes()
	if len(sizes) != len(groups) {
		return nil, shim.Malformed("%d groups have %d kernel_block_sizes", len(groups), len(sizes))
	}
	for i, size := range sizes {
		groups[i].KernelBlockSize = int(size)
	}
	return groups, nil
}

// InitCache implements [shim.Host].
func (h *LifeCycle) InitCache(ctx context.Context, cfg plugin.CacheConfig) (plugin.Limits, error) {
	resp, err := h.rpc.InitCache(ctx, &pb.InitCacheRequest{
		NumBlocks:   int64(cfg.NumBlocks),
		GroupBlocks: shim.Integers[int64](cfg.GroupBlocks),
		Batch: &pb.BatchSetup{
			MaxNumSeqs:          int64(cfg.MaxNumSeqs),
			MaxModelLen:         int64(cfg.MaxModelLen),
			MaxNumBatchedTokens: int64(cfg.MaxNumBatchedTokens),
			BlockSizes:          shim.Integers[int64](cfg.BlockSizes),
			KernelBlockSizes:    shim.Integers[int64](cfg.KernelBlockSizes),
		},
	})
	return shim.DecodeLimits(resp.GetLimits()), shim.DecodeStatus(err)
}

// Submit puts all of a step's calls in one message, unless it has masks: then
// Execute goes ahead, so that the model runs while they are computed.
func (h *host) Submit(step *plugin.Step, masks func() []plugin.Mask) (shim.Await, error) {
	id, sampled := step.ID, !step.Empty()
	split := sampled && masks != nil
	req := &pb.StepRequest{StepId: id, Execute: EncodeExecute(step)}
	if split {
		if err := h.stream.Send(req); err != nil {
			return nil, shim.Broken(err)
		}
		req = &pb.StepRequest{StepId: id}
	}
	if sampled {
		req.Sample = &pb.Sample{Masks: shim.EncodeMasks(step, masks)}
		if h.speculative.Load() {
			req.TakeDrafts = &pb.TakeDrafts{}
		}
	}
	if err := h.stream.Send(req); err != nil {
		return nil, shim.Broken(err)
	}
	return func() (*plugin.Output, error) {
		if split {
			if _, err := shim.Receive(h.stream.Recv, id, false); err != nil {
				// Sample's answer only repeats that there is nothing to sample.
				_, _ = h.stream.Recv()
				return nil, err
			}
		}
		return shim.Receive(h.stream.Recv, id, sampled)
	}, nil
}

// EncodeExecute returns the wire form of a step, without its id.
func EncodeExecute(step *plugin.Step) *pb.Execute {
	return &pb.Execute{
		Requires:    shim.Strings[string](step.Requires),
		FinishedIds: shim.Integers[uint64](step.Finished),
		Controls:    shim.EncodeControls(step.Controls),
		NewRequests: shim.Map(step.New, func(r plugin.NewRequest) *pb.NewRequest {
			return &pb.NewRequest{Request: shim.EncodeRequest(r), Blocks: shim.EncodeBlocks(r.Blocks)}
		}),
		Cached: encodeCached(step.Cached),
	}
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
		NumOutput:    make([]int64, n),
		NewBlocks:    map[uint64]*commonv1.Blocks{},
		Drafts:       map[uint64]*commonv1.Ids{},
		AllTokens:    map[uint64]*commonv1.Ids{},
	}
	for i, r := range requests {
		id := uint64(r.ID)
		c.Ids[i] = id
		c.NumComputed[i] = int64(r.NumComputed)
		c.NumScheduled[i] = int64(r.NumScheduled)
		c.NumOutput[i] = int64(r.NumOutput)
		if shim.HasBlocks(r.Blocks) {
			c.NewBlocks[id] = shim.EncodeBlocks(r.Blocks)
		}
		if len(r.Drafts) > 0 {
			c.Drafts[id] = &commonv1.Ids{Ids: r.Drafts}
		}
		if r.Resumed {
			c.ResumedIds = append(c.ResumedIds, id)
			c.AllTokens[id] = &commonv1.Ids{Ids: r.Tokens}
		}
	}
	return c
}
