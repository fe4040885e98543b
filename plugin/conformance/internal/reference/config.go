package reference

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
	SlidingWindow *int      `json:"sliding_window"`
	DType         string    `json:"torch_dtype"`
	// Rotary is the share of a head that RoPE turns. Zero means all of it.
	Rotary float64 `json:"partial_rotary_factor,omitempty"`
	Multipliers
	Mixture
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
}

// NumExperts returns the number of routed experts in a layer, or 0 for a dense model.
func (m Mixture) NumExperts() int { return max(m.Experts, m.LocalExperts, m.RoutedExperts) }

// Configs returns a small model of each architecture that the package knows, the
// dense ones first.
func Configs() []Config {
	config := func(class, modelType string, heads, headSize int) Config {
		return Config{
			Architectures: [1]string{class}, ModelType: modelType,
			// The vocabulary ends within a word of a mask.
			VocabSize: 300, HiddenSize: 64, MLPSize: 96, Layers: 2,
			Heads: heads, KVHeads: 2, HeadSize: headSize,
			MaxPositions: 1 << 15, NormEps: 1e-5, RoPETheta: 10000, DType: "bfloat16",
		}
	}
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
