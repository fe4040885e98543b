package configjson

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoOverridesLeaveTheBytesAlone(t *testing.T) {
	got, err := Override([]byte(`{"b": 1.0,  "a"`), "")
	require.NoError(t, err)
	assert.Equal(t, `{"b": 1.0,  "a"`, string(got))
}

func TestAnOverrideWinsOverEverySpellingInTheFile(t *testing.T) {
	const (
		saved4 = `{"rope_theta": 1e6, "partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}}`
		saved5 = `{"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 1e6, "partial_rotary_factor": 0.5}}`
		yarn   = `{"rope_theta": 1e6, "partial_rotary_factor": 0.5, "rope_parameters": {"rope_type": "yarn", "type": "yarn"}}`
	)
	for name, c := range map[string]struct{ file, overrides, want string }{
		"a member":            {`{"a": 1, "b": [1, 2], "c": 3}`, `{"b": [7], "c": null, "d": "x"}`, `{"a": 1, "b": [7], "c": null, "d": "x"}`},
		"an object":           {`{"quantization_config": {"a": 1}, "id2label": {"0": "x"}}`, `{"quantization_config": {"b": 2}, "id2label": {}}`, `{"quantization_config": {"b": 2}, "id2label": {}}`},
		"a sub-config merges": {`{"text_config": {"a": 1, "b": {"c": 2}}}`, `{"text_config": {"b": {"d": 3}}}`, `{"text_config": {"a": 1, "b": {"c": 2, "d": 3}}}`},
		"a sub-config's RoPE merges": {
			`{"text_config": {"rope_scaling": {"type": "default", "mrope_section": [1]}}}`, `{"text_config": {"rope_parameters": {"rope_type": "yarn"}}}`,
			`{"text_config": {"rope_parameters": {"type": "yarn", "rope_type": "yarn", "mrope_section": [1]}}}`,
		},
		"the language model's keys reach text_config": {
			`{"model_type": "a", "text_config": {"model_type": "a_text", "sliding_window": 1024, "rope_parameters": {"rope_theta": 9}}}`,
			`{"model_type": "b", "sliding_window": 8, "rope_parameters": {"factor": 4}, "quantization_config": null}`,
			`{"model_type": "b", "sliding_window": 8, "rope_parameters": {"factor": 4}, "quantization_config": null,
			  "text_config": {"model_type": "a_text", "sliding_window": 8, "rope_theta": 9, "rope_parameters": {"rope_theta": 9, "factor": 4}}}`,
		},
		"4 over 4":   {saved4, `{"rope_scaling": {"type": "yarn"}}`, yarn},
		"4 over 5":   {saved5, `{"rope_scaling": {"type": "yarn"}}`, yarn},
		"5 over 4":   {saved4, `{"rope_parameters": {"rope_type": "yarn"}}`, yarn},
		"5 over 5":   {saved5, `{"rope_parameters": {"rope_type": "yarn"}}`, yarn},
		"no scaling": {saved5, `{"rope_scaling": null}`, `{"rope_theta": 1e6, "partial_rotary_factor": 0.5, "rope_parameters": null}`},
		"theta inside": {
			saved4, `{"rope_parameters": {"rope_theta": 5}}`, `{"rope_theta": 5, "partial_rotary_factor": 0.5, "rope_parameters": {"rope_theta": 5}}`,
		},
		"theta and the factor beside": {
			saved5, `{"rope_theta": 5, "partial_rotary_factor": 1}`, `{"rope_theta": 5, "partial_rotary_factor": 1, "rope_parameters": {"rope_type": "linear", "factor": 2}}`,
		},
		"theta beside new parameters": {
			saved5, `{"rope_theta": 5, "rope_scaling": {"factor": 4}}`, `{"rope_theta": 5, "partial_rotary_factor": 0.5, "rope_parameters": {"factor": 4}}`,
		},
		"the original context, where the one beside wins": {
			`{"original_max_position_embeddings": 4096}`, `{"rope_scaling": {"original_max_position_embeddings": 8}}`,
			`{"original_max_position_embeddings": 8, "rope_parameters": {"original_max_position_embeddings": 8}}`,
		},
		"rotary_dim": {
			`{"head_dim": 128, "rope_parameters": {"partial_rotary_factor": 0.5}}`, `{"rotary_dim": 32}`,
			`{"head_dim": 128, "rotary_dim": 32, "partial_rotary_factor": 0.25, "rope_parameters": {}}`,
		},
		"one type of layer": {
			`{"rope_parameters": {"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 1}}}`, `{"rope_scaling": {"full_attention": {"type": "yarn"}}}`,
			`{"rope_parameters": {"full_attention": {"rope_theta": 9, "type": "yarn", "rope_type": "yarn"}, "sliding_attention": {"rope_theta": 1}}}`,
		},
		"experts":     {`{"num_local_experts": 8}`, `{"num_experts": 4}`, `{"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4}`},
		"dtype":       {`{"dtype": "bfloat16"}`, `{"torch_dtype": "float16"}`, `{"dtype": "float16", "torch_dtype": "float16"}`},
		"layer types": {`{"use_sliding_window": false, "layer_types": ["full_attention"]}`, `{"use_sliding_window": true}`, `{"use_sliding_window": true}`},
	} {
		got, err := Override([]byte(c.file), c.overrides)
		require.NoError(t, err, name)
		assert.JSONEq(t, c.want, string(got), name)
	}
}

func TestNewKeysAreThoseThatMayBeMisspelled(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"head_dim": 8, "text_config": {"vocab_size": 9}}`), 0o600))
	assert.Equal(t, []string{"max_model_len", "rope_scalling"},
		NewKeys(dir, `{"rope_scalling": {}, "rope_scaling": {}, "rope_theta": 1, "num_experts": 2, "head_dim": 4, "vocab_size": 1, "max_model_len": 9}`))
	assert.Empty(t, NewKeys(dir, ""))
}

func TestAnOverrideThatWouldBeLostIsRefused(t *testing.T) {
	for _, c := range []struct{ file, overrides, want string }{
		{`{}`, `[1]`, "--hf-overrides: it must be a JSON object, not a JSON array"},
		{`{`, `{}`, "not valid JSON"},
		{`{}`, `{"num_experts": 4, "n_routed_experts": 8}`, "num_experts and n_routed_experts are the same setting"},
		{`{}`, `{"rope_scaling": {"factor": 2}, "rope_parameters": {"factor": 4}}`, "rope_scaling and rope_parameters are the same setting"},
		{`{}`, `{"rope_scaling": {"type": "yarn", "rope_type": "linear"}}`, "rope_type and type are the same setting"},
		{`{}`, `{"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}`, "rope_theta is 5, but 6 among the RoPE parameters"},
		{`{}`, `{"rope_scaling": "yarn"}`, "must be a JSON object or null, not yarn"},
		{`{"text_config": {}}`, `{"text_config": {"dtype": "a", "torch_dtype": "b"}}`, "--hf-overrides: text_config: dtype and torch_dtype"},
		{`{"rope_parameters": {"full_attention": {}}}`, `{"rope_theta": 5}`, "for each type of layer"},
		{`{"rope_parameters": {"full_attention": {}}}`, `{"rope_scaling": {"factor": 2}}`, "for each type of layer"},
	} {
		_, err := Override([]byte(c.file), c.overrides)
		assert.ErrorContains(t, err, c.want, c.overrides)
	}
}
