package conformance

import (
	"context"
	"errors"
	"strings"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

// modelSlim is the scheme of ModelSlim's checkpoints.
const modelSlim = "ascend"

// What rounding weights and inputs to integers of 8 and of 16 bits may add to a logprob's error.
const errorOf8Bits, errorOf16Bits = 0.4, 0.01

// quantizationChecks cover ModelSlim's checkpoints, weight-only ones, and each declared scheme that
// quantizes an ordinary one at load.
func quantizationChecks(d plugin.Description) (checks []check) {
	add := func(scheme, name, architecture string, label reference.Label, suspect string) {
		checks = append(checks, check{
			name: "quantization/" + scheme + "/" + name, needs: plugin.Quantizes(scheme), once: true, suspect: suspect, run: shortRun,
			settings: settings{architecture: architecture, quantization: scheme, label: label},
		})
	}
	for _, c := range d.Capabilities {
		if scheme, ok := strings.CutPrefix(string(c), string(plugin.Quantizes(""))); ok && scheme != modelSlim {
			add(scheme, "dense", "", "", "the scale of a row or a group, or a code that overflows")
			add(scheme, "experts", qwen3MoE, "", "the scales of another expert, or a router that is quantized")
		}
	}
	const llama = "LlamaForCausalLM"
	add(modelSlim, "w8a8_dynamic", llama, reference.W8A8Dynamic, "Int8Weight.Scales, or a token's own scale")
	add(modelSlim, "w8a8", llama, reference.W8A8, "Int8Weight.Input or Offsets")
	add(modelSlim, "w8a8_experts", qwen3MoE, reference.W8A8Dynamic, "the scales of another expert, or of another token")
	add(modelSlim, "w4a8_experts", qwen3MoE, reference.W4A8Dynamic, "the packing of weights whose Int8Weight.Bits is 4: their order or their sign")
	return append(checks, weightOnlyChecks(d)...)
}

// weightOnlyChecks need no capability, as a plugin may widen such weights. They run in the
// plugin's preferred type, in which it is likeliest not to.
func weightOnlyChecks(d plugin.Description) (checks []check) {
	add := func(name, architecture string, packing reference.Packing, suspect string) {
		checks = append(checks, check{
			name: "quantization/weight_only/" + name, once: true, suspect: suspect, run: shortRun,
			settings: settings{architecture: architecture, packing: packing, dtype: d.DTypes[0]},
		})
	}
	const llama = "LlamaForCausalLM"
	add("w4a16", llama, reference.Packing{Bits: 4}, "the packing of a QuantizedWeight's codes, their sign, or the scale of another group")
	add("w4a16_offsets", llama, reference.Packing{Bits: 4, Asymmetric: true}, "a QuantizedWeight's offsets, which are added after the scale")
	add("w8a16", llama, reference.Packing{Bits: 8}, "a QuantizedWeight of 8 bits in groups")
	add("w4a16_experts", qwen3MoE, reference.Packing{Bits: 4}, "the scales of another expert, or of another group")
	return checks
}

// skipIfRefused skips the check if Configure refuses cfg, which has what is named.
func (d *driver) skipIfRefused(cfg plugin.Config, what string) {
	err := d.try(call{"Configure", func(ctx context.Context) error {
		_, err := d.client.Configure(ctx, cfg)
		return err
	}})
	if errors.Is(err, plugin.ErrRefused) {
		d.skipf("the plugin refuses %s: %v", what, err)
	}
}

// errorOfScheme returns what cfg's quantization adds to the tolerance. It skips a
// scheme that the suite has no checkpoint or no bound for.
func (d *driver) errorOfScheme(cfg plugin.Config) float64 {
	if cfg.Quantization == modelSlim {
		return errorOf8Bits // The reference has the rounded weights, so only the inputs count.
	}
	d.skipIfRefused(cfg, "the scheme for this unquantized checkpoint")
	setup := d.configure(cfg)
	d.require(setup.Config.Quantization == cfg.Quantization, "Configure changed the quantization from %q to %q", cfg.Quantization, setup.Config.Quantization)
	switch bits := setup.Model.WeightBits; {
	case bits >= 16:
		return errorOf16Bits
	case bits == 0:
		d.skipf("the plugin does not declare the scheme's WeightBits, which set the tolerance")
	case bits < 8:
		d.skipf("the suite has no tolerance for weights of %d bits", bits)
	}
	return errorOf8Bits
}
