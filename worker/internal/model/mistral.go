package model

// mistral is Llama without biases, and with a sliding window unless it is null.
func mistral() architecture {
	return architecture{
		class: "MistralForCausalLM", modelType: "mistral",
		defaults: func() settings {
			c := commonDefaults()
			c.VocabSize, c.MLPSize, c.MaxPositions = 32000, 14336, 131072
			c.KVHeads, c.SlidingWindow = new(8), new(4096)
			return c
		},
		variant: func(c *settings) variant { return variant{window: c.SlidingWindow} },
	}
}
