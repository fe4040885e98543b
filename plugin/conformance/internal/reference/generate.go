package reference

import (
	"cmp"
	"math"
	"math/rand/v2"
)

// Scores and logits, the router's too, have a standard deviation of about 2. Less
// would let a wrong key hide within the tolerance; more would amplify a correct
// device's rounding.
const scoreGain, logitGain = math.Sqrt2, 2

// Generate returns a model with random weights, the same at every call. Each is
// exact in bfloat16.
func Generate(c Config) *Model {
	g := generator{c, rand.New(rand.NewPCG(1, 2)), map[string]Tensor{}}
	if c.IsEncoder() {
		g.encoder()
		return New(c, g.weights)
	}
	if c.Tower.Layers > 0 {
		g.tower(c.Tower)
	}
	deviation := 1.0
	if c.isGemma() {
		deviation /= c.embeddingScale()
	}
	g.add("model.embed_tokens.weight", 0, deviation, c.VocabSize, c.HiddenSize)
	for i := range c.Layers {
		layer := layerName(i)
		g.norm(layer+"input_layernorm", 1, c.HiddenSize)
		switch {
		case c.hasState(i):
			g.delta(layer + "linear_attn.")
		case c.Rank > 0:
			g.latent(layer+"self_attn.", c.hasIndexer(i))
		default:
			g.attention(layer + "self_attn.")
		}
		g.norm(layer+"post_attention_layernorm", 1, c.HiddenSize)
		if c.isGemma() {
			g.norm(layer+"pre_feedforward_layernorm", 1, c.HiddenSize)
			g.norm(layer+"post_feedforward_layernorm", 0.5, c.HiddenSize)
		}
		if c.NumExperts() > 0 && i >= c.DenseLayers {
			g.experts(layer)
		} else {
			g.mlp(layer+"mlp.", c.MLPSize)
		}
	}
	g.norm("model.norm", 1, c.HiddenSize)
	g.linear("lm_head", logitGain, c.VocabSize, c.HiddenSize)
	return New(c, g.weights)
}

// generator names and shapes each weight as the family's published checkpoints do.
type generator struct {
	Config
	rng     *rand.Rand
	weights map[string]Tensor
}

func (g generator) add(name string, mean, deviation float64, shape ...int) {
	t, size := Tensor{}, 1
	for _, n := range shape {
		t.Shape, size = append(t.Shape, uint64(n)), size*n
	}
	for range size {
		t.Values = append(t.Values, toBFloat16(mean+deviation*g.rng.NormFloat64()))
	}
	g.weights[name] = t
}

// toBFloat16 rounds towards zero.
func toBFloat16(v float64) float64 {
	return float64(math.Float32frombits(math.Float32bits(float32(v)) &^ 0xffff))
}

// linear adds a layer whose inputs are the last dimension.
func (g generator) linear(name string, gain float64, shape ...int) {
	g.add(name+".weight", 0, gain/math.Sqrt(float64(shape[len(shape)-1])), shape...)
}

func (g generator) norm(name string, gain float64, size int) {
	g.add(name+".weight", gain-g.normOffset(name), 0.1, size)
}

func (g generator) attention(at string) {
	q, kv := g.Heads*g.HeadSize, g.KVHeads*g.HeadSize
	if g.ModelType == "phi3" {
		g.linear(at+"qkv_proj", scoreGain, q+2*kv, g.HiddenSize)
	} else {
		gates := min(g.KeyHeads, 1) * q
		g.linear(at+"q_proj", scoreGain, q+gates, g.HiddenSize)
		g.linear(at+"k_proj", scoreGain, kv, g.HiddenSize)
		g.linear(at+"v_proj", 1, kv, g.HiddenSize)
	}
	g.linear(at+"o_proj", 1, g.HiddenSize, q)
	switch g.ModelType {
	case "gpt_oss":
		// A sink takes about as much weight as the rest of a window.
		g.add(at+"sinks", 3, 1, g.Heads)
		g.add(at+"o_proj.bias", 0, 0.3, g.HiddenSize)
		fallthrough
	case "qwen2", "qwen2_moe", "qwen2_5_vl":
		g.add(at+"q_proj.bias", 0, 0.3, q)
		g.add(at+"k_proj.bias", 0, 0.3, kv)
		g.add(at+"v_proj.bias", 0, 0.3, kv)
	case "qwen3", "qwen3_moe", "gemma3_text", "qwen3_5_text":
		g.norm(at+"q_norm", scoreGain, g.HeadSize)
		g.norm(at+"k_norm", scoreGain, g.HeadSize)
	case "minimax_m2":
		g.norm(at+"q_norm", scoreGain, q)
		g.norm(at+"k_norm", scoreGain, kv)
	}
}

func (g generator) latent(at string, indexed bool) {
	g.linear(at+"q_a_proj", 1, g.QueryRank, g.HiddenSize)
	g.norm(at+"q_a_layernorm", 1, g.QueryRank)
	g.linear(at+"q_b_proj", scoreGain*scoreGain, g.Heads*(g.NoPESize+g.RoPESize), g.QueryRank)
	g.linear(at+"kv_a_proj_with_mqa", 1, g.Rank+g.RoPESize, g.HiddenSize)
	g.norm(at+"kv_a_layernorm", 1, g.Rank)
	g.linear(at+"kv_b_proj", 1, g.Heads*(g.NoPESize+g.LatentValueSize), g.Rank)
	g.linear(at+"o_proj", 1, g.HiddenSize, g.Heads*g.LatentValueSize)
	if indexed {
		g.linear(at+"indexer.wq_b", scoreGain, g.IndexHeads*g.IndexSize, g.QueryRank)
		g.linear(at+"indexer.wk", 1, g.IndexSize, g.HiddenSize)
		g.norm(at+"indexer.k_norm", 1, g.IndexSize)
		g.add(at+"indexer.k_norm.bias", 0, 0.3, g.IndexSize)
		g.linear(at+"indexer.weights_proj", 2, g.IndexHeads, g.HiddenSize)
	}
}

func (g generator) delta(at string) {
	values := g.ValueHeads * g.ValueSize
	channels := 2*g.KeyHeads*g.KeySize + values
	g.linear(at+"in_proj_qkv", 1, channels, g.HiddenSize)
	g.linear(at+"in_proj_z", 1, values, g.HiddenSize)
	g.linear(at+"in_proj_b", 1, g.ValueHeads, g.HiddenSize)
	g.linear(at+"in_proj_a", 1, g.ValueHeads, g.HiddenSize)
	g.linear(at+"conv1d", 1, channels, 1, g.ConvWidth)
	// A state lasts for some tens of tokens, so that a wrong one shows.
	g.add(at+"A_log", -3, 1, g.ValueHeads)
	g.add(at+"dt_bias", 0, 0.5, g.ValueHeads)
	g.norm(at+"norm", 1, g.ValueSize)
	g.linear(at+"out_proj", 1, g.HiddenSize, values)
}

func (g generator) mlp(at string, size int) {
	gate, up, down := "gate_proj", "up_proj", "down_proj"
	if g.ModelType == "mixtral" || g.ModelType == "minimax_m2" {
		gate, up, down = "w1", "w3", "w2"
	}
	if g.ModelType == "phi3" {
		g.linear(at+"gate_up_proj", 1, 2*size, g.HiddenSize)
	} else {
		g.linear(at+gate, 1, size, g.HiddenSize)
		g.linear(at+up, 1, size, g.HiddenSize)
	}
	g.linear(at+down, 1, g.HiddenSize, size)
}

func (g generator) experts(layer string) {
	const biasDeviation = 0.2
	n, size, at := g.NumExperts(), cmp.Or(g.ExpertSize, g.MLPSize), layer+"mlp."
	if g.LocalExperts > 0 && g.ModelType != "gpt_oss" {
		at = layer + "block_sparse_moe."
	}
	switch g.ModelType {
	case "gpt_oss":
		g.linear(at+"router", 1, n, g.HiddenSize)
		g.add(at+"router.bias", 0, 0.5, n)
		g.add(at+"experts.gate_up_proj", 0, 1/math.Sqrt(float64(g.HiddenSize)), n, g.HiddenSize, 2*size)
		g.add(at+"experts.gate_up_proj_bias", 0, 0.3, n, 2*size)
		g.add(at+"experts.down_proj", 0, 1/math.Sqrt(float64(size)), n, size, g.HiddenSize)
		g.add(at+"experts.down_proj_bias", 0, 0.3, n, g.HiddenSize)
		return
	case "granitemoe":
		g.linear(at+"router.layer", logitGain, n, g.HiddenSize)
		g.linear(at+"input_linear", 1, n, 2*size, g.HiddenSize)
		g.linear(at+"output_linear", 1, n, g.HiddenSize, size)
		return
	case "qwen2_moe":
		g.mlp(at+"shared_expert.", g.SharedSize)
		g.linear(at+"shared_expert_gate", logitGain, 1, g.HiddenSize)
	case "glm4_moe":
		g.mlp(at+"shared_experts.", g.SharedExperts*size)
		g.add(at+"gate.e_score_correction_bias", 0, biasDeviation, n)
	case "minimax_m2":
		g.add(at+"e_score_correction_bias", 0, biasDeviation, n)
	}
	g.linear(at+"gate", logitGain, n, g.HiddenSize)
	for i := range n {
		g.mlp(expertName(at, i), size)
	}
}
