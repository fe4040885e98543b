//go:build linux && cgo

package ascend

import (
	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
)

// checkLatent refuses the latent attention that CANN's operators cannot compute.
func (p *platform) checkLatent(specs []attention.LatentSpec) error {
	for _, spec := range specs {
		if err := checkLatentShape(spec); err != nil {
			return err
		}
		if spec.TopK == 0 {
			continue
		}
		found, err := p.discover()
		if err != nil {
			return err
		}
		if !found.lib.HasSparseAttention() {
			return plugin.Refuse("the model has sparse attention, and the CANN in %s lacks aclnnLightningIndexer or "+
				"aclnnSparseFlashAttention; install a later release", found.lib.Root)
		}
	}
	return nil
}

func checkLatentShape(s attention.LatentSpec) error {
	switch {
	case s.Rank != cann.LatentSize || s.RoPESize != cann.LatentRoPESize:
		return plugin.Refuse("the model's latent attention has a rank of %d and a RoPE size of %d, and Ascend's takes only %d and %d"+
			otherDevice, s.Rank, s.RoPESize, cann.LatentSize, cann.LatentRoPESize)
	case s.Heads > cann.MaxLatentHeads:
		return plugin.Refuse("the model's latent attention has %d heads on a device, and Ascend's takes %d at most; "+
			"raise --tensor-parallel-size", s.Heads, cann.MaxLatentHeads)
	case s.TopK > 0 && (s.IndexSize != cann.IndexSize || s.IndexHeads > cann.MaxIndexHeads):
		return plugin.Refuse("the model's indexer has %d heads of size %d, and Ascend's takes up to %d, of size %d only"+
			otherDevice, s.IndexHeads, s.IndexSize, cann.MaxIndexHeads, cann.IndexSize)
	case s.TopK > cann.MaxChosen:
		return plugin.Refuse("the model's indexer chooses %d positions, and Ascend's chooses %d at most"+otherDevice, s.TopK, cann.MaxChosen)
	}
	return nil
}
