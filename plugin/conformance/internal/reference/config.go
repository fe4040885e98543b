package reference

import (
	"cmp"
	"encoding/json"
	"math"
	"strings"
)

// Config is a checkpoint's config.json.
type Config struct {
	Architectures [1]string `json:"architectures"`
	ModelType     string    `json:"model_type"`
	VocabSize     int       `json:"vocab_size"`
	HiddenSize    int       `json:"hidden_size"`
	MLPSize       int       `json:"intermediate_size"`
	Layers        int       `json:"num_hidden_layers"`
	Heads         int       `json:"num_attention_heads"`
	KVHeads       int       `json:"num_key_value_heads"`
	HeadSize      int       `json:"head_dim"`
	MaxPositions  int       `json:"max_position_embeddings"`
	NormEps       float64   `json:"rms_norm_eps"`
	RoPETheta     float64   `json:"rope_theta"`
	Tied          bool      `json:"tie_word_embeddings"`
	SlidingWindow Window    `json:"sliding_window"`
	DType         string    `json:"torch_dtype"`
	// Rotary is the share of a head that RoPE turns. Zero means all of it.
	Rotary float64 `json:"partial_rotary_factor,omitempty"`
	RoPE   struct {
		Type string `json:"rope_type"`
		// Sections counts the pairs that M-RoPE turns by time, by row and by column.
		Sections [3]int `json:"mrope_section,omitzero"`
	} `json:"rope_scaling,omitzero"`
	Tower Tower `json:"vision_config,omitzero"`
	// TokenTypes and Labels are an encoder's. Without labels it has no head.
	TokenTypes int `json:"type_vocab_size,omitempty"`
	Labels     int `json:"num_labels,omitempty"`
	Multipliers
	Mixture
	Gemma
	Latent
	Delta
}

// Window is the most tokens that a token attends to, in the layers that slide. Zero means all.
type Window int

// MarshalJSON spells zero as null.
func (w Window) MarshalJSON() ([]byte, error) {
	if w == 0 {
		return json.Marshal(nil)
	}
	return json.Marshal(int(w))
}

// Gemma holds the keys of Gemma 3. The last of every Pattern layers has no window.
type Gemma struct {
	Pattern     int     `json:"sliding_window_pattern,omitempty"`
	LocalTheta  float64 `json:"rope_local_base_freq,omitempty"`
	QueryScalar float64 `json:"query_pre_attn_scalar,omitempty"`
}

// Latent describes latent attention, which is sparse if it has an IndexTopK.
type Latent struct {
	Rank            int `json:"kv_lora_rank,omitempty"`
	QueryRank       int `json:"q_lora_rank,omitempty"`
	NoPESize        int `json:"qk_nope_head_dim,omitempty"`
	RoPESize        int `json:"qk_rope_head_dim,omitempty"`
	LatentValueSize int `json:"v_head_dim,omitempty"`
	IndexTopK       int `json:"index_topk,omitempty"`
	IndexHeads      int `json:"index_n_heads,omitempty"`
	IndexSize       int `json:"index_head_dim,omitempty"`
	// IndexPattern has an S for each layer that shares the choice of the one before it.
	IndexPattern string `json:"index_topk_pattern,omitempty"`
}

// Delta describes the gated delta rule. The last of every Interval layers has gated
// attention instead.
type Delta struct {
	Interval   int `json:"full_attention_interval,omitempty"`
	KeyHeads   int `json:"linear_num_key_heads,omitempty"`
	ValueHeads int `json:"linear_num_value_heads,omitempty"`
	KeySize    int `json:"linear_key_head_dim,omitempty"`
	ValueSize  int `json:"linear_value_head_dim,omitempty"`
	ConvWidth  int `json:"linear_conv_kernel_dim,omitempty"`
}

// Multipliers are Granite's. Zero means that the model has none.
type Multipliers struct {
	Embedding     float64 `json:"embedding_multiplier,omitempty"`
	Residual      float64 `json:"residual_multiplier,omitempty"`
	Scores        float64 `json:"attention_multiplier,omitempty"`
	LogitsDivisor float64 `json:"logits_scaling,omitempty"`
}

// Mixture describes a mixture of experts. Families differ in which keys they use.
type Mixture struct {
	Experts       int `json:"num_experts,omitempty"`
	LocalExperts  int `json:"num_local_experts,omitempty"`
	RoutedExperts int `json:"n_routed_experts,omitempty"`
	TopK          int `json:"num_experts_per_tok,omitempty"`
	// ExpertSize is MLPSize if it is zero.
	ExpertSize int     `json:"moe_intermediate_size,omitempty"`
	Normalize  bool    `json:"norm_topk_prob,omitempty"`
	Scale      float64 `json:"routed_scaling_factor,omitempty"`
	Groups     int     `json:"n_group,omitempty"`
	TopGroups  int     `json:"topk_group,omitempty"`
	// SharedSize is the width of a gated shared expert. SharedExperts counts ungated ones.
	SharedSize    int `json:"shared_expert_intermediate_size,omitempty"`
	SharedExperts int `json:"n_shared_experts,omitempty"`
	// DenseLayers counts the leading layers that have no experts.
	DenseLayers int `json:"first_k_dense_replace,omitempty"`
	// Limit clips the inputs of gpt-oss's activation.
	Limit float64 `json:"swiglu_limit,omitempty"`
}

// NumExperts returns the number of routed experts in a layer, or 0 for a dense model.
func (m Mixture) NumExperts() int { return max(m.Experts, m.LocalExperts, m.RoutedExperts) }

// Chooses reports whether the model has a router or an indexer that leaves something out.
func (c Config) Chooses() bool { return c.TopK < c.NumExperts() || c.IndexTopK > 0 }

// Ordinary reports whether every layer has the attention that all plugins have.
func (c Config) Ordinary() bool {
	return c.SlidingWindow == 0 && c.Limit == 0 && c.Rank == 0 && c.KeyHeads == 0
}

// IsEncoder reports whether the model is for [Model.Encode], and has no cache.
func (c Config) IsEncoder() bool { return c.TokenTypes > 0 }

// StateLayers counts the layers of the delta rule.
func (c Config) StateLayers() int { return c.count(c.hasState) }

// WindowLayers counts the layers with a sliding window.
func (c Config) WindowLayers() int { return c.count(c.slides) }

func (c Config) count(is func(layer int) bool) (n int) {
	for layer := range c.Layers {
		if is(layer) {
			n++
		}
	}
	return n
}

func (c Config) hasState(layer int) bool { return c.Interval > 0 && (layer+1)%c.Interval != 0 }

func (c Config) hasIndexer(layer int) bool {
	return c.IndexTopK > 0 && (c.IndexPattern == "" || c.IndexPattern[layer] != 'S')
}

func (c Config) slides(layer int) bool {
	switch c.ModelType {
	case "mistral":
		return c.SlidingWindow > 0
	case "gemma3_text", "gpt_oss":
		return (layer+1)%cmp.Or(c.Pattern, 2) != 0
	}
	return false
}

func (c Config) isGemma() bool { return c.ModelType == "gemma3_text" }

func (c Config) embeddingScale() float64 {
	if c.isGemma() {
		return math.Sqrt(float64(c.HiddenSize))
	}
	return cmp.Or(c.Embedding, 1)
}

// normOffset returns what a norm adds to its weights.
func (c Config) normOffset(name string) float64 {
	if c.isGemma() || c.KeyHeads > 0 && !strings.HasSuffix(name, "linear_attn.norm") {
		return 1
	}
	return 0
}

func config(class, modelType string, heads, headSize int) Config {
	return Config{
		Architectures: [1]string{class}, ModelType: modelType,
		// The vocabulary ends within a word of a mask.
		VocabSize: 300, HiddenSize: 64, MLPSize: 96, Layers: 2,
		Heads: heads, KVHeads: 2, HeadSize: headSize,
		MaxPositions: 1 << 15, NormEps: 1e-5, RoPETheta: 10000, DType: "bfloat16",
	}
}

// Configs returns a small model of each architecture that the package knows, the
// ordinary dense ones first.
func Configs() []Config { return append(ordinaryConfigs(), otherConfigs()...) }

// The architectures of [FeatureConfigs].
const (
	BERT   = "BertModel"
	QwenVL = "Qwen2_5_VLForConditionalGeneration"
)

// FeatureConfigs returns an encoder, and a model with a vision tower.
func FeatureConfigs() []Config {
	bert, vl := config(BERT, "bert", 4, 32), config(QwenVL, "qwen2_5_vl", 4, 128)
	bert.HiddenSize, bert.MaxPositions, bert.TokenTypes = 128, 512, 2
	// With a usual theta, the pairs for rows and columns would hardly turn within a small image.
	vl.RoPETheta, vl.RoPE.Type, vl.RoPE.Sections = 10, "default", [3]int{16, 24, 24}
	vl.Tower = Tower{HiddenSize: 160, MLPSize: 96, Layers: 2, Heads: 2, Outputs: vl.HiddenSize, Patch: 14, Window: 56, Merge: 2, Frames: 2, FullLayer: [1]int{1}}
	return []Config{bert, vl}
}

// otherConfigs have published head sizes. None has a choice of experts, so that only
// an indexer can come near a tie.
func otherConfigs() []Config {
	gemma, oss := config("Gemma3ForCausalLM", "gemma3_text", 4, 256), config("GptOssForCausalLM", "gpt_oss", 4, 64)
	gemma.SlidingWindow, gemma.Gemma = 19, Gemma{Pattern: 2, LocalTheta: 500, QueryScalar: 200}
	// Without a RoPE type gpt-oss would have YaRN.
	oss.SlidingWindow, oss.RoPE.Type, oss.Mixture = 11, "default", Mixture{LocalExperts: 4, TopK: 4, Limit: 1.5}
	latent := func(class, modelType string) Config {
		c := config(class, modelType, 2, 64)
		c.DenseLayers, c.Latent = c.Layers, Latent{Rank: 512, QueryRank: 32, NoPESize: 128, RoPESize: 64, LatentValueSize: 128}
		return c
	}
	v32, glm := latent("DeepseekV32ForCausalLM", "deepseek_v32"), latent("GlmMoeDsaForCausalLM", "glm_moe_dsa")
	v32.IndexTopK, v32.IndexHeads, v32.IndexSize = 5, 8, 128
	glm.Latent = v32.Latent
	glm.NoPESize, glm.LatentValueSize, glm.IndexPattern = 192, 256, "FS"
	qwen := config("Qwen3_5ForCausalLM", "qwen3_5_text", 2, 256)
	qwen.Layers, qwen.KVHeads, qwen.Rotary = 3, 1, 0.25
	qwen.Delta = Delta{Interval: 2, KeyHeads: 2, ValueHeads: 4, KeySize: 128, ValueSize: 128, ConvWidth: 4}
	return []Config{gemma, oss, latent("DeepseekV3ForCausalLM", "deepseek_v3"), v32, glm, qwen}
}

func ordinaryConfigs() []Config {
	sparse := func(class, modelType string, m Mixture) Config {
		c := config(class, modelType, 4, 64)
		c.Mixture = m
		return c
	}
	phi3, granite := config("Phi3ForCausalLM", "phi3", 4, 128), config("GraniteForCausalLM", "granite", 4, 64)
	graniteMoE := sparse("GraniteMoeForCausalLM", "granitemoe", Mixture{LocalExperts: 8, TopK: 3})
	miniMax := sparse("MiniMaxM2ForCausalLM", "minimax_m2", Mixture{LocalExperts: 8, TopK: 2})
	glm := sparse("Glm4MoeForCausalLM", "glm4_moe", Mixture{
		RoutedExperts: 16, TopK: 3, ExpertSize: 64, Normalize: true, Scale: 2.5, Groups: 4, TopGroups: 2, SharedExperts: 1, DenseLayers: 1,
	})
	phi3.Rotary, miniMax.Rotary, glm.Rotary = 0.75, 0.5, 0.5
	granite.Multipliers = Multipliers{Embedding: 1.5, Residual: 0.6, Scores: 0.1, LogitsDivisor: 1.25}
	graniteMoE.Multipliers = granite.Multipliers
	return []Config{
		config("LlamaForCausalLM", "llama", 4, 64),
		config("MistralForCausalLM", "mistral", 4, 128),
		config("Qwen2ForCausalLM", "qwen2", 6, 64),
		config("Qwen3ForCausalLM", "qwen3", 4, 128),
		phi3, granite, graniteMoE,
		sparse("MixtralForCausalLM", "mixtral", Mixture{LocalExperts: 8, TopK: 2}),
		sparse("Qwen2MoeForCausalLM", "qwen2_moe", Mixture{Experts: 8, TopK: 2, ExpertSize: 64, SharedSize: 128}),
		sparse("Qwen3MoeForCausalLM", "qwen3_moe", Mixture{Experts: 16, TopK: 2, ExpertSize: 64, Normalize: true}),
		glm, miniMax,
	}
}
