package models

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/worker/internal/program"
)

func TestConvertedFixturesMatchTransformers(t *testing.T) {
	// An override restores what no published model has, and the converter therefore loses.
	for file, overrides := range map[string]string{
		"llama BF16": "", "llama-linear BF16": "", "llama-llama3 BF16": "", "mistral F16": "", "mixtral BF16": "",
		"qwen2 BF16": "", "qwen2-yarn BF16": "", "qwen3 BF16": "",
		"granite BF16": "", "phi3 BF16": "", "phi4-mini BF16": "",
		"qwen2-moe BF16":   `{"decoder_sparse_step": 2}`,
		"qwen3-moe BF16":   `{"mlp_only_layers": [1]}`,
		"granite-moe BF16": `{"partial_rotary_factor": 1}`,
		"gemma3 BF16":      `{"query_pre_attn_scalar": 168, "sliding_window_pattern": 2}`,
	} {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			name, kind, _ := strings.Cut(file, " ")
			m := fixture.Load(t, name)
			spec, err := Inspect(m.GGUF(t, kind), overrides, program.Layout{})
			require.NoError(t, err)
			assert.EqualValues(t, m.DType, spec.DType)
			worst, _ := load(t, spec).deviation(m.Prompts[2])
			t.Logf("worst deviation %.1e", worst)
			assert.Less(t, worst, 1e-3)
		})
	}
}

func TestAGGUFTensorThatTheModelLacksIsRefused(t *testing.T) {
	_, err := Inspect(fixture.Load(t, "llama").GGUF(t, "BF16"), `{"num_hidden_layers": 1}`, program.Layout{})
	assert.ErrorContains(t, err, "has no place in the model that the file's header describes")
}
