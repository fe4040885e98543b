package model

// llama is Llama 2 and 3, and the many models saved in their form.
func llama() architecture {
	return architecture{
		class: "LlamaForCausalLM", modelType: "llama",
		defaults: func() settings {
			c := commonDefaults()
			c.VocabSize, c.MLPSize, c.MaxPositions = 32000, 11008, 2048
			return c
		},
		variant: func(c *settings) variant {
			return variant{
				qkvBias: c.AttentionBias, outBias: c.AttentionBias, mlpBias: c.MLPBias,
				// Llama has no window, but transformers' KV cache obeys the key.
				window: c.SlidingWindow,
			}
		},
	}
}
