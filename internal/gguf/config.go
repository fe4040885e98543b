package gguf

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"math"
	"os"
	"slices"
)

// These tensors hold settings of RoPE, and not weights.
const (
	ropeFactors      = "rope_freqs.weight"
	ropeShortFactors = "rope_factors_short.weight"
	ropeLongFactors  = "rope_factors_long.weight"
)

// config gathers the keys of a config.json from those of the file's architecture.
type config struct {
	*fields
	file            *File
	keys            map[string]any
	heads, headSize int64
}

// Config returns the config.json that transformers would have for the model.
func (f *File) Config() ([]byte, error) {
	a := f.architecture
	c := f.newConfig()
	c.keys = map[string]any{
		"architectures":           []string{a.class},
		"model_type":              a.modelType,
		"hidden_size":             need[int64](c.fields, "embedding_length"),
		"intermediate_size":       need[int64](c.fields, "feed_forward_length"),
		"num_hidden_layers":       need[int64](c.fields, "block_count"),
		"num_attention_heads":     c.heads,
		"num_key_value_heads":     get(c.fields, "attention.head_count_kv", c.heads),
		"head_dim":                c.headSize,
		"max_position_embeddings": need[int64](c.fields, "context_length"),
		"rms_norm_eps":            need[float32](c.fields, "attention.layer_norm_rms_epsilon"),
		"is_causal":               get(c.fields, "attention.causal", true),
		"vocab_size":              c.shape("token_embd")[0],
		"tie_word_embeddings":     !f.hasTensor("output.weight"),
		"attention_bias":          f.hasTensor("blk.0.attn_q.bias"),
		"mlp_bias":                f.hasTensor("blk.0.ffn_up.bias"),
		"sliding_window":          nil,
	}
	if window := get(c.fields, "attention.sliding_window", int64(0)); window != 0 {
		c.keys["sliding_window"] = window
	}
	c.addExperts()
	c.addRoPE()
	if a.configure != nil {
		a.configure(c)
	}
	data, err := json.Marshal(c.keys)
	if err != nil {
		c.fail("a setting is not a finite number: %w", err)
	}
	return data, f.explain(c.err)
}

func (f *File) newConfig() *config {
	c := &config{fields: f.fields(f.architecture.name + "."), file: f}
	if c.heads = need[int64](c.fields, "attention.head_count"); c.heads < 1 {
		c.fail("%sattention.head_count is %d, and must be positive", c.prefix, c.heads)
		c.heads = 1
	}
	width := need[int64](c.fields, "embedding_length")
	if q, ok := f.tensor("blk.0.attn_q.weight"); ok { // Older files do not state a head's size.
		width = int64(q.Shape[0])
	}
	c.headSize = get(c.fields, "attention.key_length", width/c.heads)
	return c
}

func (c *config) scoreScale() float64 { return 1 / math.Sqrt(float64(c.headSize)) }

// shape returns that of the first layer with that name, for a size that some files have no key for.
func (c *config) shape(layer string) []int {
	for _, t := range c.file.Tensors {
		if _, name, suffix := splitName(t.Name); name == layer && suffix == "weight" {
			return t.Shape
		}
	}
	c.fail("tensor %q is missing", layer+".weight")
	return []int{0}
}

func (c *config) addExperts() {
	count := get(c.fields, "expert_count", int64(0))
	if count == 0 {
		return
	}
	c.keys["num_local_experts"], c.keys["num_experts_per_tok"] = count, need[int64](c.fields, "expert_used_count")
	const softmax = 1
	if function := get(c.fields, "expert_gating_func", int64(softmax)); function != softmax {
		c.fail("%sexpert_gating_func %d is not supported, only softmax", c.prefix, function)
	}
	if groups := get(c.fields, "expert_group_count", int64(0)); groups > 1 {
		c.keys["n_group"] = groups
	}
}

func (c *config) addRoPE() {
	c.keys["rope_theta"] = get(c.fields, "rope.freq_base", float32(1e4))
	if size := get(c.fields, "rope.dimension_count", c.headSize); size != c.headSize {
		// The product with the head's size is rounded down.
		c.keys["partial_rotary_factor"] = math.Nextafter(float64(size)/float64(c.headSize), math.Inf(1))
	}
	for _, key := range []string{"rope.dimension_sections", "rope.scaling.yarn_log_multiplier"} {
		if c.has(key) {
			c.fail("%s%s is not supported", c.prefix, key)
		}
	}
	factor := get(c.fields, "rope.scaling.factor", get(c.fields, "rope.scale_linear", float32(0)))
	short, long := c.factors(ropeShortFactors), c.factors(ropeLongFactors)
	if each := c.factors(ropeFactors); each != nil {
		// Llama 3's scaling is stored as a factor for each pair, which is LongRoPE with one list.
		short, long = each, each
	}
	kind := get(c.fields, "rope.scaling.type", "linear")
	switch scaled := kind != "none" && factor != 0 && factor != 1; {
	case !slices.Contains([]string{"none", "linear", "yarn", "longrope"}, kind):
		c.fail("%srope.scaling.type %q is not supported", c.prefix, kind)
	case (short != nil || long != nil) && scaled:
		c.fail("%srope.scaling.factor is not supported beside a tensor of RoPE factors", c.prefix)
	case short != nil || long != nil || kind == "longrope":
		c.addScaling(map[string]any{
			"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": get(c.fields, "rope.scaling.attn_factor", float32(1)),
		})
	case scaled && kind == "yarn":
		c.addScaling(c.yarn(factor))
	case scaled:
		c.keys["rope_scaling"] = map[string]any{"rope_type": "linear", "factor": factor}
	}
}

func (c *config) addScaling(scaling map[string]any) {
	if original := get(c.fields, "rope.scaling.original_context_length", int64(0)); original != 0 {
		scaling["original_max_position_embeddings"] = original
	}
	c.keys["rope_scaling"] = scaling
}

func (c *config) yarn(factor float32) map[string]any {
	scaling := map[string]any{
		"rope_type": "yarn", "factor": factor,
		"beta_fast":   get(c.fields, "rope.scaling.yarn_beta_fast", float32(32)),
		"beta_slow":   get(c.fields, "rope.scaling.yarn_beta_slow", float32(1)),
		"truncate":    get(c.fields, "rope.scaling.yarn_truncate", true),
		"attn_factor": get(c.fields, "rope.scaling.attn_factor", float32(1)),
	}
	// The converter writes a magnitude and a multiplier of it under one key. Only the second is ever below 1.
	if x := get(c.fields, "rope.scaling.yarn_attn_factor", float32(0)); x >= 1 {
		scaling["attention_factor"] = x
	} else if x != 0 {
		scaling["attn_factor"] = x
	}
	if x := get(c.fields, "rope.scaling.yarn_ext_factor", float32(1)); x != 1 {
		c.fail("%srope.scaling.yarn_ext_factor %g is not supported, only 1", c.prefix, x)
	}
	return scaling
}

// factors reads a tensor with a number for each pair that RoPE turns, or returns nil if there is none.
func (c *config) factors(name string) []float32 {
	const most = 1 << 12
	t, ok := c.file.tensor(name)
	if !ok {
		return nil
	}
	if t.Type != F32 || len(t.Shape) != 1 || t.Shape[0] > most {
		c.fail("tensor %q is %s of shape %v, but must be a short list in F32", name, t.Type, t.Shape)
		return nil
	}
	factors := make([]float32, t.Shape[0])
	file, err := os.Open(c.file.Paths[t.Part])
	if err == nil {
		err = binary.Read(io.NewSectionReader(file, t.Start, t.End-t.Start), binary.LittleEndian, factors)
		_ = file.Close()
	}
	if err != nil {
		c.fail("tensor %q: %w", name, err)
	}
	return factors
}
