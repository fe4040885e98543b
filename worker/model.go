package worker

import (
	"fmt"
	"log/slog"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/models"
	"github.com/belay-engine/belay/worker/internal/nn"
)

// model is a loaded model. [nn.Program] has the contract.
type model interface {
	Forward(b nn.Batch) device.Tensor
	Gather(hidden, rows device.Tensor) device.Tensor
	Logits(hidden device.Tensor) device.Tensor
	Err() error
}

// loader puts a rank's share of an inspected checkpoint on a device.
type loader func(dev device.Device, rank int, backends []attention.Group, limits nn.Limits) (model, error)

func inspect(cfg plugin.Config, layout nn.Layout) (models.Summary, loader, error) {
	spec, err := models.Inspect(cfg.ModelDir, cfg.HFOverrides, layout)
	if err != nil {
		return models.Summary{}, nil, err
	}
	return spec.Summary, func(dev device.Device, rank int, backends []attention.Group, limits nn.Limits) (model, error) {
		return spec.Load(dev, rank, backends, limits)
	}, nil
}

// architectures lists the families that the platform can run, with the fallback's help.
func (r *Registration[D]) architectures() []string {
	return models.Architectures(func(shape *nn.Shape) bool {
		_, err := r.fallbacks(shape)
		return err == nil
	})
}

// inspectModel checks the checkpoint, and that the platform's devices can run it.
func (p *platform[D]) inspectModel(s *settings) (err error) {
	if err := s.checkRanks(); err != nil {
		return err
	}
	layout := nn.Layout{Place: device.Place{Size: s.cfg.TensorParallelSize}, ExpertParallel: s.cfg.ExpertParallel}
	if padding, ok := p.Platform.(PaddingPlatform); ok {
		layout.PadHead = padding.PaddedHeadSize
	}
	if s.model, s.load, err = p.inspect(s.cfg, layout); err != nil {
		return err
	}
	if s.fallbacks, err = p.fallbacks(&s.model.Shape); err != nil {
		return fmt.Errorf("the %s platform cannot run %s: %w", s.description.Name, s.model.Architecture, err)
	}
	if err := p.planGroups(s); err != nil {
		return err
	}
	if reason := p.mustRunEagerly(s); reason != "" && !s.cfg.EnforceEager {
		s.cfg.EnforceEager = true
		s.changes = append(s.changes, plugin.Change{Setting: "enforce-eager", Old: "false", New: "true", Reason: reason})
	}
	return nil
}

// logModel tells the user of what will make the model slow, or differ from transformers.
func (s *settings) logModel() {
	if len(s.fallbacks) > 0 {
		slog.Warn("the device lacks optional operators, which will run slowly in plain Go", "operators", fmt.Sprint(s.fallbacks))
	}
	if short := s.model.ShortPositions; short > 0 && s.cfg.MaxModelLen > short {
		slog.Warn(fmt.Sprintf("LongRoPE's long factors apply to every request, as in vLLM; --max-model-len %d or less selects the short ones", short))
	}
}
