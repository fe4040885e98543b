package model

// qwen3 normalises each head of Q and K, and makes Qwen2's biases optional.
func qwen3() architecture {
	return architecture{
		class: "Qwen3ForCausalLM", modelType: "qwen3",
		defaults: func() settings {
			c := qwenDefaults()
			c.HeadSize = new(128)
			return c
		},
		variant: func(c *settings) variant {
			return variant{
				qkNorm: true, qkvBias: c.AttentionBias, outBias: c.AttentionBias,
				window: qwenWindow(c), firstWindowLayer: c.MaxWindowLayers,
			}
		},
	}
}
