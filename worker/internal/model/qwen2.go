package model

// qwen2 is Qwen2 and Qwen2.5, which always have a bias on Q, K and V.
func qwen2() architecture {
	return architecture{
		class: "Qwen2ForCausalLM", modelType: "qwen2",
		defaults: qwenDefaults,
		variant: func(c *settings) variant {
			return variant{qkvBias: true, window: qwenWindow(c), firstWindowLayer: c.MaxWindowLayers}
		},
	}
}

func qwenDefaults() settings {
	c := commonDefaults()
	c.VocabSize, c.MLPSize, c.MaxPositions = 151936, 22016, 32768
	c.KVHeads, c.SlidingWindow, c.MaxWindowLayers = new(32), new(4096), 28
	return c
}

// qwenWindow returns the window in use: most Qwen checkpoints name one and
// switch it off.
func qwenWindow(c *settings) *int {
	if !c.UseSlidingWindow {
		return nil
	}
	return c.SlidingWindow
}
