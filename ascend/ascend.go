//go:build linux && cgo

package ascend

import (
	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker"
)

// New returns the Ascend platform, which reports version as its own.
func New(version string) plugin.Platform { return register(newPlatform(version, cann.Roots())) }

func register(p *platform) plugin.Platform {
	return worker.New(worker.Registration[*dev]{
		Names: plugin.Parts{
			Platform:         "AscendPlatform",
			ModelRunner:      "AscendGraphRunner",
			AttentionBackend: "AscendAttentionBackend",
			BatchAdapter:     "AscendBatchAdapter",
		},
		Platform:          p,
		NewGroupExecutor:  newGraphRunner,
		NewAttention:      newBackend,
		AttentionFeatures: []attention.Feature{attention.SlidingWindow, attention.Sinks, attention.Sparse},
		NewAdapter:        newAdapter,
		NewLatent:         newLatentBackend,
		NewDelta:          newDelta,
	})
}
