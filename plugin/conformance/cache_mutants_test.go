package conformance_test

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func windowMutants() []mutant {
	wider := func(by int) fault { return fault{spec: func(s *attention.Spec) { s.Window += by * min(s.Window, 1) }} }
	dropSinks := func(when func(*attention.CommonMetadata) bool) fault {
		return fault{sinks: func(m *attention.CommonMetadata, logits []float32) {
			if when(m) {
				each(logits, func(v *float32) { *v = float32(math.Inf(-1)) })
			}
		}}
	}
	return []mutant{
		{"window one too wide", "cache/window/prefill", "at position 8 .*" + wrongLogprob + "the edge of the window", wider(1)},
		{"window one too narrow", "cache/window/decode", "at position 7 .*" + wrongLogprob + "the edge of the window", wider(-1)},
		{"window within a block", "cache/window/wider_than_a_block", wrongLogprob + "within two blocks", fault{spec: func(s *attention.Spec) {
			s.Window = min(s.Window, s.BlockSize)
		}}},
		{"freed block kept as a ring", "cache/window/freed_blocks", wrongLogprob + "another request has it", ring()},
		{"NoBlock entries dropped", "cache/window/no_block", "is valid, but was refused.*keep their places", fault{added: func(n *plugin.NewRequest) {
			n.Blocks[0] = slices.DeleteFunc(n.Blocks[0], func(block int32) bool { return block == plugin.NoBlock })
		}}},
		{"one table for all groups", "cache/window_and_full/mixed_workload", wrongLogprob + "the layers of another", fault{
			added:  func(n *plugin.NewRequest) { firstTableForAll(n.Blocks) },
			cached: func(c *plugin.CachedRequest) { firstTableForAll(c.Blocks) },
		}},
		{"sink dropped", "cache/sinks/one_token", wrongLogprob + "the sinks", dropSinks(func(*attention.CommonMetadata) bool { return true })},
		{"sink dropped in decode", "cache/sinks/decode", wrongLogprob + "the decode path", dropSinks(func(m *attention.CommonMetadata) bool {
			return m.State == attention.DecodeOnly
		})},
		{"host's capability assumed", "cache/plain_host/window", "Kind:sliding_window.*not one of 2 full-attention layers", fault{asked: func(cfg *plugin.Config) {
			cfg.HostCapabilities = []plugin.Capability{plugin.CacheGroups}
		}}},
		{"window ignored for a plain host", "cache/plain_host/window", wrongLogprob + "must then still slide", fault{asked: func(cfg *plugin.Config) {
			cfg.HFOverrides = `{"sliding_window": null}`
		}}},
	}
}

// ring stores a request's later tokens in its first block once that has left the window,
// and not in the block that it is given.
func ring() fault {
	first := map[plugin.RequestID]int32{}
	return fault{
		added: func(n *plugin.NewRequest) { first[n.ID] = n.Blocks[0][0] },
		cached: func(c *plugin.CachedRequest) {
			if c.NumComputed == 32 {
				c.Blocks[0][0] = first[c.ID]
			}
		},
	}
}

// firstTableForAll gives every group the first one's blocks.
func firstTableForAll(groups [][]int32) {
	for _, blocks := range groups {
		for i := range blocks {
			blocks[i] = max(groups[0][i], 0)
		}
	}
}

func latentMutants() []mutant {
	inputs := func(edit func(attention.LatentInputs)) fault { return fault{latentInputs: edit} }
	const pastTopK = "cache/sparse/past_top_k"
	return []mutant{
		{"rotated key dropped", "cache/latent/causal_mask", wrongLogprob + "the rotated key", inputs(func(in attention.LatentInputs) { clear(all(in.KRoPE)) })},
		{"scale of the absorbed head", "cache/latent/causal_mask", wrongLogprob + "LatentSpec.Scale", fault{latentSpec: func(s *attention.LatentSpec) {
			s.Scale = float32(1 / math.Sqrt(float64(s.Rank+s.RoPESize)))
		}}},
		{"indexer ignored", pastTopK, "at position 6 .*" + wrongLogprob + "the indexer", fault{attendsToAll: func(attention.LatentInputs) bool { return true }}},
		{"one position too many", pastTopK, wrongLogprob + "the TopK positions", fault{latentSpec: func(s *attention.LatentSpec) { s.TopK++ }}},
		{"indexer's weights ignored", pastTopK, wrongLogprob + "the indexer", inputs(func(in attention.LatentInputs) {
			each(all(in.IndexWeights), func(v *float32) { *v = 1 })
		})},
		{"shared choice forgotten", "cache/sparse/shared_indexer", wrongLogprob + "a layer without an indexer", fault{
			attendsToAll: func(in attention.LatentInputs) bool { return in.IndexQ.Rows == 0 },
		}},
		{"LayerNorm without its bias", pastTopK, wrongLogprob + "LayerNorm", fault{normBias: func(bias device.Tensor) { clear(all(bias)) }}},
	}
}

func stateMutants() []mutant {
	// eachSlot calls f with each slot that gets a state, and its request's initial state.
	eachSlot := func(f func(m *attention.CommonMetadata, token int, slot, initial *int32)) fault {
		return fault{states: func(m *attention.CommonMetadata) {
			eachToken(m, func(token, request int) {
				if m.SlotMapping[token] != attention.PaddingSlot {
					f(m, token, &m.SlotMapping[token], &m.InitialStates[request])
				}
			})
		}}
	}
	return []mutant{
		{"state not cleared on reuse", "cache/state/reuse", wrongLogprob + "not cleared", eachSlot(func(_ *attention.CommonMetadata, _ int, slot, initial *int32) {
			if *initial == attention.PaddingSlot {
				*initial = *slot
			}
		})},
		{"chunk starts from zeros", "cache/state/chunks", wrongLogprob + "starts from zeros", eachSlot(func(m *attention.CommonMetadata, _ int, _, initial *int32) {
			if m.MaxQueryLen > 1 {
				*initial = attention.PaddingSlot
			}
		})},
		{"state always updated in place", "cache/state/copy", wrongLogprob + "written where it was read", eachSlot(func(_ *attention.CommonMetadata, _ int, slot, initial *int32) {
			if *initial != attention.PaddingSlot {
				*slot = *initial
			}
		})},
		{"checkpoint not written", "cache/state/checkpoint", wrongLogprob + "a checkpoint that is not written", ownStates()},
		{"draft's state not written", "cache/state/drafts", wrongLogprob + "after each draft", eachSlot(func(m *attention.CommonMetadata, token int, slot, _ *int32) {
			if m.State == attention.SpecDecoding && token > 0 {
				*slot = attention.PaddingSlot
			}
		})},
		{"state never decays", "cache/state/prefill", wrongLogprob + "the decay", fault{deltaWeights: func(w *attention.DeltaWeights) {
			w.ALog = device.NewArray(plugin.Float32, w.ALog.Cols, slices.Repeat([]float32{-100}, w.ALog.Cols))
		}}},
		{"sigmoid for SiLU", "cache/state/one_token", wrongLogprob + "SiLUGate", fault{sigmoidForSiLU: true}},
	}
}

// ownStates keeps each request's state in the first block that it was given. That is
// right until another request reads a checkpoint.
func ownStates() fault {
	own := map[plugin.RequestID]int32{}
	return fault{
		added: func(n *plugin.NewRequest) { own[n.ID] = n.Blocks[0][1] },
		cached: func(c *plugin.CachedRequest) {
			if !c.Resumed {
				c.Blocks[0][0], c.Blocks[0][1] = own[c.ID], own[c.ID]
			}
		},
	}
}
