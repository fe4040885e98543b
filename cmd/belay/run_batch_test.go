package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

func TestRunBatchResumesAfterAKill(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	prompt := m.Prompts[0]
	ids, err := json.Marshal(prompt.Tokens)
	require.NoError(t, err)
	input := "not JSON\n" + `{"custom_id":"chat","method":"POST","url":"/v1/chat/completions","body":{"messages":[{"role":"user","content":"a"}],"max_tokens":2}}` + "\n"
	const completions = 20
	for i := range completions {
		input += fmt.Sprintf(`{"custom_id":"r%d","method":"POST","url":"/v1/completions","body":{"model":"tiny","prompt":%s,"max_tokens":4,"temperature":0,"logprobs":0,"echo":true}}`+"\n", i, ids)
	}
	m.WriteFile(t, "in.jsonl", []byte(input))
	args := []string{"run-batch", "-i", m.Path("in.jsonl"), "-o", m.Path("out.jsonl"), "--model", m.Dir, "--served-model-name", "tiny", "--max-num-seqs", "1"}
	output := func() string {
		text, _ := os.ReadFile(m.Path("out.jsonl")) // It may not be there yet.
		return string(text)
	}

	killed := belayCommand(t, args...)
	require.NoError(t, killed.Start())
	require.Eventually(t, func() bool { return strings.Count(output(), "\n") >= 3 }, time.Minute, time.Millisecond)
	require.NoError(t, killed.Process.Kill())
	_ = killed.Wait()
	kept := output()
	kept = kept[:strings.LastIndexByte(kept, '\n')+1]

	assert.Regexp(t, `^belay: .*is not empty; add --resume.*\n$`, belay(t, args...).stderr)
	r := belay(t, append(args, "--resume")...)
	require.Zero(t, r.status, r.stderr)
	assert.Contains(t, r.stderr, "22 requests, of which 21 succeeded and 1 failed")
	assert.True(t, strings.HasPrefix(output(), kept), "the earlier answers stay")

	lines := strings.Split(strings.TrimSuffix(output(), "\n"), "\n")
	require.Len(t, lines, 2+completions)
	assert.Contains(t, lines[0], "line 1: not valid JSON")
	assert.Regexp(t, `"custom_id":"chat".*"chat.completion"`, lines[1])
	for i, text := range lines[2:] {
		var line struct {
			CustomID string `json:"custom_id"`
			Response struct {
				Body struct {
					Choices []struct {
						Logprobs struct {
							Values []float32 `json:"token_logprobs"`
						}
					}
				}
			}
		}
		require.NoError(t, json.Unmarshal([]byte(text), &line))
		assert.Equal(t, fmt.Sprint("r", i), line.CustomID)
		assert.InDeltaSlice(t, prompt.Logprobs, line.Response.Body.Choices[0].Logprobs.Values[1:len(prompt.Tokens)], 0.05)
	}
}

// flipLastWeight changes one bit of a checkpoint.
func flipLastWeight(t *testing.T, m fixture.Model) {
	weights, err := os.ReadFile(m.Path("model.safetensors"))
	require.NoError(t, err)
	weights[len(weights)-2] ^= 1
	m.WriteFile(t, "model.safetensors", weights)
}

func TestRunBatchResumesAMovedModelButNotOtherWeights(t *testing.T) {
	t.Parallel()
	m, moved := fixture.Load(t, "llama"), fixture.Load(t, "llama")
	runBatch := func(model fixture.Model, lines int) (r result, output string) {
		m.WriteFile(t, "in.jsonl", []byte(strings.Repeat(`{"url":"/v1/completions","body":{"prompt":"a","max_tokens":1}}`+"\n", lines)))
		r = belay(t, "run-batch", model.Dir, "-i", m.Path("in.jsonl"), "-o", m.Path("out.jsonl"), "--resume")
		text, err := os.ReadFile(m.Path("out.jsonl"))
		require.NoError(t, err, r.stderr)
		return r, string(text)
	}
	runBatch(m, 1)
	r, before := runBatch(moved, 2)
	assert.Contains(t, r.stderr, "already answers 1 of 2")
	assert.Contains(t, r.stderr, "2 succeeded")

	flipLastWeight(t, m)
	r, after := runBatch(m, 2)
	assert.Equal(t, exitFailure, r.status)
	assert.Regexp(t, `belay: cannot resume .* line 1 of .* was answered with weights \w+ \(now \w+\); .* choose another output\n$`, r.stderr)
	assert.Equal(t, before, after)
}

func TestABatchKnowsAGGUFModelByAllItsParts(t *testing.T) {
	t.Parallel()
	settings := func(stem, second, neighbour string) map[string]string {
		var info host.Info
		info.Config = plugin.Config{ModelDir: t.TempDir(), WeightsFile: stem + "-00001-of-00002.gguf"}
		info.TokenizerDir = info.Config.ModelPath()
		for name, content := range map[string]string{info.Config.WeightsFile: "first", stem + "-00002-of-00002.gguf": second, "config.json": neighbour} {
			require.NoError(t, os.WriteFile(filepath.Join(info.Config.ModelDir, name), []byte(content), 0o600))
		}
		values, err := answerSettings(t.Context(), apiConfig{}, info)
		require.NoError(t, err)
		return values
	}
	assert.Equal(t, settings("a", "1", "1"), settings("b[", "1", "2"))
	assert.NotEqual(t, settings("a", "1", "1"), settings("a", "2", "1"))
}

func TestABatchsSettingsChangeWithItsAnswers(t *testing.T) {
	t.Parallel()
	type setup struct {
		model fixture.Model
		apiConfig
		host.Info
	}
	settings := func(change func(*setup)) map[string]string {
		s := setup{model: fixture.Load(t, "llama")}
		s.Config = plugin.Config{ModelDir: s.model.Dir, DType: "float32"}
		s.TokenizerDir = s.model.Dir
		s.engine.OverrideGenerationConfig = `{"top_k":1,"top_p":1}`
		change(&s)
		values, err := answerSettings(t.Context(), s.apiConfig, s.Info)
		require.NoError(t, err)
		return values
	}
	base := settings(func(*setup) {})
	assert.Equal(t, base, settings(func(s *setup) {
		s.Config.MaxNumSeqs, s.Config.Threads, s.Config.MaxModelLen = 3, 1, 64
		s.engine.OverrideGenerationConfig, s.engine.GenerationConfig, s.api.TemplateArgs = `{"top_p": 1.0, "top_k": 1}`, "auto", "{}"
		s.engine.HFOverrides, s.Config.ExpertParallel = "{}", true
		s.model.WriteFile(t, "results.json", nil)
	}))
	for name, change := range map[string]func(*setup){
		"weights":                          func(s *setup) { flipLastWeight(t, s.model) },
		"model-files":                      func(s *setup) { s.model.SetConfig(t, map[string]any{"rope_theta": 5}) },
		"hf-overrides":                     func(s *setup) { s.engine.HFOverrides = `{"rope_theta": 5}` },
		"tokenizer":                        func(s *setup) { s.TokenizerDir = fixture.Load(t, "llama").Dir },
		"device":                           func(s *setup) { s.Platform.Name = "other" },
		"dtype":                            func(s *setup) { s.Config.DType = "bfloat16" },
		"quantization":                     func(s *setup) { s.Config.Quantization = "none" },
		"max-model-len":                    func(s *setup) { s.engine.MaxModelLen = 64 },
		"seed":                             func(s *setup) { s.engine.Seed = new(int64(0)) },
		"chat-template":                    func(s *setup) { s.engine.ChatTemplate = "{{ 1 }}" },
		"allow-special-tokens-in-messages": func(s *setup) { s.engine.AllowSpecialTokensInMessages = true },
		"generation-config":                func(s *setup) { s.engine.GenerationConfig = s.model.Dir },
		"override-generation-config":       func(s *setup) { s.engine.OverrideGenerationConfig = "" },
		"default-chat-template-kwargs":     func(s *setup) { s.api.TemplateArgs = `{"a":1}` },
		"tool-call-parser":                 func(s *setup) { s.api.ToolCallParser = "hermes" },
		"reasoning-parser":                 func(s *setup) { s.api.ReasoningParser = "qwen3" },
	} {
		got, rest := settings(change), maps.Clone(base)
		assert.NotEqual(t, base[name], got[name], name)
		delete(got, name)
		delete(rest, name)
		assert.Equal(t, rest, got, name)
	}
}
