package host_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func useHub(t *testing.T, m fixture.Model) *fixture.Hub {
	hub := m.Serve(t)
	for _, entry := range hub.Env(t.TempDir()) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	return hub
}

func TestTheTokenizerAndTemplateMayComeFromElsewhere(t *testing.T) {
	other := fixture.Load(t, "llama")
	other.WriteFile(t, "chat_template.jinja", []byte(`other: {{ messages[0].content }}`))
	other.WriteFile(t, "generation_config.json", []byte(`{"max_new_tokens": 1}`))
	hub := useHub(t, other)

	cfg := scriptedConfig(t, scripted.Script{})
	write(t, cfg, "chat_template.jinja", "own")
	write(t, cfg, "generation_config.json", `{"max_new_tokens": 3}`)
	require.NoError(t, os.Remove(cfg.Model+"/tokenizer.json"))
	_, err := host.New(t.Context(), cfg)
	require.ErrorContains(t, err, "Use --tokenizer")

	for _, cfg.Tokenizer = range []string{other.Dir, fixture.HubName} {
		engine, chat := start(t, cfg), host.Chat{Messages: []host.Message{{Role: "user", Content: "hi"}}}
		text, err := engine.RenderChat(t.Context(), chat)
		require.NoError(t, err)
		assert.Equal(t, "other: hi", text)
		assert.Len(t, generate(t, engine, host.Request{Prompt: chat})[0].Tokens, 3, "the sampling defaults stay the model's")
	}
	assert.Zero(t, hub.WeightDownloads.Load())
}

func TestAModelOnTheHubNeedsNoTokenizerButOneThatFits(t *testing.T) {
	model, cfg := fixture.Load(t, "llama"), scriptedConfig(t, scripted.Script{})
	require.NoError(t, os.Remove(model.Path("tokenizer.json")))
	hub := useHub(t, model)
	cfg.Model, cfg.Tokenizer = fixture.HubName, cfg.Model

	cfg.Tokenizer += "/absent"
	_, err := host.New(t.Context(), cfg)
	require.ErrorContains(t, err, "--tokenizer: tokenizer folder")
	cfg.Tokenizer = strings.TrimSuffix(cfg.Tokenizer, "/absent")
	assert.Zero(t, hub.WeightDownloads.Load())
	start(t, cfg)

	model.SetConfig(t, map[string]any{"vocab_size": 300})
	hub = useHub(t, model)
	_, err = host.New(t.Context(), cfg)
	require.ErrorContains(t, err, "tokens, but the model has 300: they belong to different models")
	assert.Zero(t, hub.WeightDownloads.Load())
}

func TestAPluginThatWouldIgnoreOverridesIsRefused(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{})
	for overrides, want := range map[string]string{
		`{"rope_theta": 5}`: "--hf-overrides needs the capability hf_overrides, which the scripted platform lacks",
		`[1]`:               "--hf-overrides must be a JSON object",
		`{"num_experts": 1, "num_local_experts": 2}`: "--hf-overrides: num_experts and num_local_experts are the same setting",
	} {
		cfg.HFOverrides = overrides
		_, err := host.New(t.Context(), cfg)
		assert.ErrorContains(t, err, want)
	}

	cfg.HFOverrides, cfg.ExpertParallel = " { } ", true
	got := start(t, cfg).Info().Config
	assert.Empty(t, got.HFOverrides)
	assert.False(t, got.ExpertParallel)
}

func TestAPluginThatWouldIgnoreAGGUFFileIsRefused(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{})
	cfg.Quantization = "gguf"
	_, err := host.New(t.Context(), cfg)
	assert.ErrorContains(t, err, "--quantization is gguf, but")
	cfg.LoadFormat = "gguf"
	_, err = host.New(t.Context(), cfg)
	assert.ErrorContains(t, err, "--load-format is gguf, but")

	cfg.Model = fixture.Load(t, "llama").GGUF(t, "BF16")
	_, err = host.New(t.Context(), cfg)
	assert.ErrorContains(t, err, "a GGUF file needs the capability gguf, which the scripted platform lacks")
}
