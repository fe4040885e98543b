package host_test

import (
	"context"
	"encoding/json"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/scripted"
	"github.com/belay-engine/belay/plugin"
)

func TestMain(m *testing.M) {
	scripted.ServeIfPlugin()
	goleak.VerifyTestMain(m)
}

func scriptedConfig(t *testing.T, script scripted.Script) host.Config {
	return host.Config{
		Model: fixture.Load(t, "llama").Dir, Device: "cpu",
		Plugins: host.PluginConfig{CPUCommand: scripted.Command(t)}, AdditionalConfig: script.String(),
	}
}

func start(t *testing.T, cfg host.Config) *host.Engine {
	t.Helper()
	engine, err := host.New(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })
	return engine
}

func write(t *testing.T, cfg host.Config, file, content string) {
	require.NoError(t, os.WriteFile(filepath.Join(cfg.Model, file), []byte(content), 0o600))
}

func seeded(seed int64, maxTokens int) host.Request {
	return host.Request{Prompt: host.Tokens{5, 6, 7}, Params: host.Params{Seed: &seed, MaxTokens: maxTokens}}
}

func generate(t *testing.T, engine *host.Engine, requests ...host.Request) []host.Output {
	t.Helper()
	outputs, err := engine.Generate(t.Context(), requests...)
	require.NoError(t, err)
	for i := range outputs {
		timing := outputs[i].Timing
		assert.True(t, !timing.Arrived.IsZero() && slices.IsSortedFunc([]time.Time{timing.Arrived, timing.Scheduled, timing.FirstToken, timing.LastToken}, time.Time.Compare))
		outputs[i].Timing = host.Timing{}
	}
	return outputs
}

func pieces(t *testing.T, engine *host.Engine, request host.Request) (texts []string, whole host.Output) {
	stream, err := engine.Stream(t.Context(), request)
	require.NoError(t, err)
	defer stream.Close()
	for {
		piece, err := stream.Recv()
		if err == io.EOF {
			return texts, whole
		}
		require.NoError(t, err)
		texts = append(texts, piece.Text)
		whole.Append(piece)
	}
}

func requireIdle(t *testing.T, engine *host.Engine) {
	t.Helper()
	require.Eventually(t, func() bool {
		s := engine.Stats()
		return s.Running == 0 && s.Waiting == 0 && s.KVUsage == 0
	}, 30*time.Second, time.Millisecond)
}

// byteTokens spells text with one token a byte.
func byteTokens(t *testing.T, text string) []int32 {
	engine := start(t, scriptedConfig(t, scripted.Script{}))
	ids := map[byte]int32{}
	for id := range int32(scripted.VocabSize) {
		if b := engine.TokenBytes(id); len(b) == 1 {
			ids[b[0]] = id
		}
	}
	tokens := make([]int32, len(text))
	for i := range tokens {
		tokens[i] = ids[text[i]]
	}
	return tokens
}

func TestStreamedTextHoldsBackPartsOfCharactersAndStopStrings(t *testing.T) {
	t.Parallel()
	tokens := byteTokens(t, "茶🍵a<END>b")
	engine := start(t, scriptedConfig(t, scripted.Script{Replies: map[uint64][]int32{1: tokens[:7], 2: tokens[7:]}}))
	for name, c := range map[string]struct {
		params host.Params
		want   []string
		finish host.FinishReason
	}{
		"characters":           {host.Params{Seed: new(int64(1)), MaxTokens: 7}, []string{"", "", "茶", "", "", "", "🍵"}, "length"},
		"cut within one":       {host.Params{Seed: new(int64(1)), MaxTokens: 5}, []string{"", "", "茶", "", "\ufffd"}, "length"},
		"stop string":          {host.Params{Seed: new(int64(2)), Stop: []string{"<END>"}}, []string{"a", "", "", "", "", ""}, "stop"},
		"stop as last token":   {host.Params{Seed: new(int64(2)), Stop: []string{"<END>"}, MaxTokens: 6}, []string{"a", "", "", "", "", ""}, "stop"},
		"held text, released":  {host.Params{Seed: new(int64(2)), Stop: []string{"<END>"}, MaxTokens: 3}, []string{"a", "", "<E"}, "length"},
		"stop string included": {host.Params{Seed: new(int64(2)), Stop: []string{"<E"}, IncludeStop: true}, []string{"a", "<", "E"}, "stop"},
		"before min tokens":    {host.Params{Seed: new(int64(2)), Stop: []string{"a", "N"}, MinTokens: 2}, []string{"a", "<", "E", ""}, "stop"},
	} {
		t.Run(name, func(t *testing.T) {
			texts, whole := pieces(t, engine, host.Request{Prompt: host.Tokens{5}, Params: c.params})
			assert.Equal(t, c.want, texts)
			assert.Equal(t, c.finish, whole.FinishReason)
			assert.Len(t, whole.Tokens, len(c.want))
		})
	}
	requireIdle(t, engine)
}

func TestEveryEOSStopsUnlessIgnored(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{Replies: map[uint64][]int32{1: {40, 41, 9, 42, 2, 43}, 2: {40, 2, 41}}})
	write(t, cfg, "generation_config.json", `{"eos_token_id": [9]}`)
	engine := start(t, cfg)

	ignoring, ownStop := seeded(1, 6), seeded(1, 6)
	ignoring.Params.IgnoreEOS, ownStop.Params.IgnoreEOS, ownStop.Params.StopTokens = true, true, []int32{42}
	out := generate(t, engine, seeded(1, 6), seeded(2, 6), ignoring, ownStop)
	for i, want := range []struct {
		tokens int
		finish host.FinishReason
		stop   *int32
	}{{3, "stop", nil}, {2, "stop", nil}, {6, "length", nil}, {4, "stop", new(int32(42))}} {
		assert.Len(t, out[i].Tokens, want.tokens)
		assert.Equal(t, want.finish, out[i].FinishReason)
		assert.Equal(t, want.stop, out[i].StopToken)
	}
	text, err := engine.Detokenize([]int32{40, 41})
	require.NoError(t, err)
	assert.Equal(t, text, out[0].Text, "a stop token adds no text")
}

func TestZeroIsAValueAndAbsentTakesTheModelsDefault(t *testing.T) {
	t.Parallel()
	record := filepath.Join(t.TempDir(), "record")
	cfg := scriptedConfig(t, scripted.Script{Record: record})
	write(t, cfg, "generation_config.json", `{"temperature": 0.7, "top_k": 20, "top_p": null, "repetition_penalty": 1.5, "max_new_tokens": 3}`)
	engine := start(t, cfg)

	out := generate(t, engine,
		host.Request{Prompt: host.Tokens{5}},
		host.Request{Prompt: host.Tokens{5}},
		host.Request{Prompt: host.Tokens{5}, Params: host.Params{
			Temperature: new(0.0), TopK: new(-1), Seed: new(int64(0)), MaxTokens: 5, LogitBias: map[int32]float64{7: 1e9},
		}})
	assert.Len(t, out[0].Tokens, 3)
	assert.Len(t, out[2].Tokens, 5)

	data, err := os.ReadFile(record)
	require.NoError(t, err)
	var got []plugin.Sampling
	require.NoError(t, json.Unmarshal([]byte("["+strings.ReplaceAll(strings.TrimSpace(string(data)), "\n", ",")+"]"), &got))
	assert.NotEqual(t, got[0].Seed, got[1].Seed, "the host seeds each request")
	assert.Equal(t, plugin.Sampling{Temperature: 0.7, TopK: 20, TopP: 1, RepetitionPenalty: 1.5, StopTokens: []int32{2}, Seed: got[0].Seed}, got[0])
	assert.Equal(t, plugin.Sampling{TopP: 1, RepetitionPenalty: 1.5, StopTokens: []int32{2}, LogitBias: map[int32]float32{7: 100}}, got[2])
}

func TestBOSAppearsOnce(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{})
	data, err := os.ReadFile(filepath.Join(cfg.Model, "tokenizer.json"))
	require.NoError(t, err)
	var file map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(data, &file))
	file["post_processor"] = json.RawMessage(`{"type": "TemplateProcessing", "pair": [],
		"single": [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
		"special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}}`)
	data, err = json.Marshal(file)
	require.NoError(t, err)
	write(t, cfg, "tokenizer.json", string(data))
	write(t, cfg, "tokenizer_config.json", `{"bos_token": "<|im_start|>", "chat_template": "{{ bos_token }}{{ messages[0].content }}"}`)
	engine := start(t, cfg)

	kettle, err := engine.Tokenize(host.RawText("kettle"))
	require.NoError(t, err)
	require.NotContains(t, kettle, int32(1))
	out := generate(t, engine,
		host.Request{Prompt: host.Text("kettle")},
		host.Request{Prompt: host.Chat{Messages: []host.Message{{Role: "user", Content: "kettle"}}}},
		host.Request{Prompt: host.Tokens{30, 31}},
		host.Request{Prompt: host.Text("")})
	assert.Equal(t, append([]int32{1}, kettle...), out[0].PromptTokens)
	assert.Equal(t, append([]int32{1}, kettle...), out[1].PromptTokens)
	assert.Equal(t, []int32{30, 31}, out[2].PromptTokens)
	assert.Equal(t, []int32{1}, out[3].PromptTokens)
}

func TestAWrongRequestIsRefusedByFieldAndHarmsNobody(t *testing.T) {
	t.Parallel()
	engine := start(t, scriptedConfig(t, scripted.Script{StepTime: time.Millisecond}))
	bystander, err := engine.Stream(t.Context(), seeded(1, 60))
	require.NoError(t, err)
	defer bystander.Close()

	ids := func(n int) host.Tokens { return slices.Repeat(host.Tokens{5}, n) }
	for _, c := range []struct {
		prompt      host.Prompt
		params      host.Params
		field, text string
	}{
		{nil, host.Params{}, "prompt", "no prompt"},
		{host.Text(""), host.Params{}, "prompt", "empty"},
		{host.Tokens{}, host.Params{}, "prompt", "empty"},
		{host.Chat{}, host.Params{}, "messages", "empty"},
		{ids(65), host.Params{}, "prompt", "maximum context length is 64 tokens, but the prompt has 65"},
		{ids(64), host.Params{MaxTokens: 1}, "prompt", "the prompt has 64"},
		{ids(60), host.Params{MaxTokens: 5}, "max_tokens", "the prompt has 60 and max_tokens asks for 5"},
		{ids(1), host.Params{MaxTokens: math.MaxInt}, "max_tokens", "lower max_tokens to 63"},
		{host.Text(strings.Repeat("qz ", 10_000)), host.Params{}, "prompt", "more than 128"},
		{host.Tokens{512}, host.Params{}, "prompt", "token id 512"},
		{host.Tokens{-1}, host.Params{}, "prompt", "token id -1"},
		{ids(1), host.Params{LogitBias: map[int32]float64{512: 1}}, "logit_bias", "token id 512"},
		{ids(1), host.Params{StopTokens: []int32{-1}, MinTokens: 2}, "stop_token_ids", "token id -1"},
		{ids(1), host.Params{Temperature: new(math.NaN())}, "temperature", "NaN"},
		{ids(1), host.Params{TopP: new(0.0)}, "top_p", "above 0"},
		{ids(1), host.Params{TopK: new(-2)}, "top_k", "-2"},
		{ids(1), host.Params{RepetitionPenalty: new(0.0)}, "repetition_penalty", "above 0"},
		{ids(1), host.Params{PresencePenalty: 2.5}, "presence_penalty", "-2 to 2"},
		{ids(1), host.Params{MinTokens: 5, MaxTokens: 4}, "min_tokens", "only 4"},
		{ids(1), host.Params{MinTokens: 2, AllowedTokens: []int32{fixture.EOS, 7}, StopTokens: []int32{7}}, "min_tokens", "allowed_token_ids"},
		{ids(1), host.Params{Stop: []string{""}}, "stop", "not empty"},
		{ids(1), host.Params{Logprobs: new(21)}, "logprobs", "--max-logprobs"},
	} {
		_, err := engine.Stream(t.Context(), seeded(2, 1), host.Request{Prompt: c.prompt, Params: c.params})
		var refusal *host.RequestError
		require.ErrorAs(t, err, &refusal, c.text)
		assert.Equal(t, c.field, refusal.Field)
		assert.ErrorContains(t, err, c.text)
	}

	out := generate(t, engine, host.Request{Prompt: ids(60), Params: host.Params{MaxTokens: 4}}, host.Request{Prompt: ids(60)})
	assert.Len(t, out[0].Tokens, 4)
	assert.Len(t, out[1].Tokens, 4)
	requireIdle(t, engine)
	assert.EqualValues(t, 60+4+4, engine.Stats().OutputTokens, "no part of a refused call ran")
}

func TestSamplesDifferAndRepeat(t *testing.T) {
	t.Parallel()
	engine := start(t, scriptedConfig(t, scripted.Script{}))
	request := seeded(31, 24)
	request.Params.N, request.Params.PromptLogprobs, request.Params.Logprobs = 3, new(1), new(2)
	out := generate(t, engine, request, request)
	require.Len(t, out, 6)
	for i := range 3 {
		assert.Equal(t, out[i].Tokens, out[i+3].Tokens)
		assert.NotEqual(t, out[i].Tokens, out[(i+1)%3].Tokens)
		assert.Len(t, out[i].Logprobs, 24)
		assert.Len(t, out[i].PromptLogprobs, 2)
	}
}

func TestACallerWhoLeavesFreesEverythingAndOneWhoStallsDelaysNobody(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{StepTime: time.Millisecond})
	cfg.MaxModelLen, cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens = 60_000, 3, 8
	engine := start(t, cfg)

	ctx, leave := context.WithCancel(t.Context())
	decoding, prefilling := seeded(1, 0), host.Request{Prompt: slices.Repeat(host.Tokens{5}, 50_000)}
	decoding.Params.N = 2
	stream, err := engine.Stream(ctx, decoding, prefilling, seeded(2, 0))
	require.NoError(t, err)
	defer stream.Close()
	require.Eventually(t, func() bool { s := engine.Stats(); return s.Running == 3 && s.Waiting == 1 }, 30*time.Second, time.Millisecond)
	leave()
	_, err = stream.Recv()
	assert.ErrorIs(t, err, context.Canceled)
	requireIdle(t, engine)

	stalled, err := engine.Stream(t.Context(), seeded(1, 0))
	require.NoError(t, err)
	assert.Len(t, generate(t, engine, seeded(2, 200))[0].Tokens, 200)
	stalled.Close()
	requireIdle(t, engine)
}

func TestADTypeThatTheDeviceLacksIsRefusedBeforeLoading(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{})
	cfg.DType = "bfloat16"
	_, err := host.New(t.Context(), cfg)
	assert.EqualError(t, err, "scripted chip cannot run in bfloat16; it has [float16]. Use --dtype float16")
}

func TestABrokenTemplateFailsOnlyChat(t *testing.T) {
	t.Parallel()
	var log syncBuffer
	cfg := scriptedConfig(t, scripted.Script{})
	cfg.Logger = log.logger()
	write(t, cfg, "chat_template.jinja", "{% for %}")
	engine := start(t, cfg)
	assert.Contains(t, log.String(), "chat_template.jinja", "it is reported at start")
	_, err := engine.Tokenize(host.Chat{Messages: []host.Message{{Role: "user"}}})
	assert.ErrorContains(t, err, "chat_template.jinja")
	generate(t, engine, seeded(1, 2))
}

func TestTokenizeRefusesANilPrompt(t *testing.T) {
	t.Parallel()
	_, err := start(t, scriptedConfig(t, scripted.Script{})).Tokenize(nil)
	assert.ErrorAs(t, err, new(*host.RequestError))
}

func TestCloseEndsOpenRequests(t *testing.T) {
	t.Parallel()
	engine := start(t, scriptedConfig(t, scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Hang}}))
	stream, err := engine.Stream(t.Context(), seeded(1, 5))
	require.NoError(t, err)
	defer stream.Close()
	require.Eventually(t, func() bool { return engine.Stats().Running == 1 }, 30*time.Second, time.Millisecond)
	require.NoError(t, engine.Close())
	_, err = stream.Recv()
	assert.ErrorIs(t, err, host.ErrClosed)
	_, err = engine.Generate(t.Context(), seeded(2, 5))
	assert.ErrorIs(t, err, host.ErrClosed)
}

func TestACallThatFillsTheBatchLetsALaterOneIn(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{StepTime: 5 * time.Millisecond})
	cfg.MaxModelLen, cfg.MaxNumSeqs = 4096, 8
	engine := start(t, cfg)
	many := seeded(1, 4000)
	many.Params.N = 32
	stream, err := engine.Stream(t.Context(), many)
	require.NoError(t, err)
	defer stream.Close()
	_, err = stream.Recv()
	require.NoError(t, err)
	generate(t, engine, seeded(2, 1))
	stats := engine.Stats()
	assert.Equal(t, 32, stats.Running+stats.Waiting, "none of the many had to end first")
}
