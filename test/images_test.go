//go:build linux && cgo

package test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

func imageFile(t *testing.T, path string) *host.Image {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return &host.Image{Data: data}
}

func visionRequest(t *testing.T, m fixture.Vision, c fixture.VisionCase) host.Request {
	var chat host.Chat
	for _, message := range c.Messages {
		var parts []host.ContentPart
		for _, part := range message.Content {
			if part.Type == "image" {
				parts = append(parts, host.ContentPart{Image: imageFile(t, m.Path(part.Image))})
			} else {
				parts = append(parts, host.ContentPart{Text: part.Text})
			}
		}
		chat.Messages = append(chat.Messages, host.Message{Role: message.Role, Parts: parts})
	}
	return host.Request{Prompt: chat, Params: host.Params{Temperature: new(0.0), MaxTokens: len(c.Greedy), Logprobs: new(0), PromptLogprobs: new(0)}}
}

func visionRequests(t *testing.T, m fixture.Vision) (cases []fixture.VisionCase, requests []host.Request) {
	for _, name := range []string{"text", "one", "two"} {
		cases, requests = append(cases, m.Case(t, name)), append(requests, visionRequest(t, m, m.Case(t, name)))
	}
	return cases, requests
}

// visionDeviation counts the generated tokens for as long as they are transformers'.
func visionDeviation(t *testing.T, cases []fixture.VisionCase, outputs []host.Output) (d deviation) {
	for i, c := range cases {
		require.Equal(t, c.Tokens, outputs[i].PromptTokens, c.Name)
		d.add(t, c.Logprobs, outputs[i].PromptLogprobs[c.ScoredFrom-1:])
		same := 0
		for same < len(outputs[i].Tokens) && outputs[i].Tokens[same] == c.Greedy[same] {
			same++
		}
		d.add(t, c.GreedyLogprobs[:same], outputs[i].Logprobs[:same])
	}
	return d
}

// Steps of 3 tokens are shorter than any image, so each image has a chunk border inside it.
func TestImagesGiveTransformersResultsHoweverTheyAreChunked(t *testing.T) {
	for _, m := range fixture.VisionModels(t) {
		t.Run(m.Name, func(t *testing.T) {
			t.Parallel()
			cases, requests := visionRequests(t, m)
			generate := func(stepTokens int) []host.Output {
				engine := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32", MaxNumSeqs: 3, MaxNumBatchedTokens: stepTokens})
				outputs, err := engine.Generate(t.Context(), requests...)
				require.NoError(t, err)
				assert.EqualValues(t, len(cases[1].Images)+len(cases[2].Images), engine.Stats().Counters["images_encoded"], "the tower runs once for each")
				return outputs
			}
			whole, chunked := generate(1024), generate(3)
			for i, c := range cases {
				assert.Equal(t, c.Greedy, whole[i].Tokens, c.Name)
			}
			float32Tolerance.check(t, "logprobs", visionDeviation(t, cases, whole))
			assert.Equal(t, bitsOf(whole), bitsOf(chunked))
		})
	}
}

func TestImagesOnTheStandInAreNearTransformersResults(t *testing.T) {
	useStandIn(t)
	for _, m := range fixture.VisionModels(t) {
		for _, devices := range []int{1, 2} {
			t.Run(fmt.Sprint(m.Name, " on ", devices), func(t *testing.T) {
				t.Parallel()
				cfg := onStandIn(devices, false)
				cfg.Model, cfg.MaxNumBatchedTokens = m.Dir, 30
				engine := start(t, cfg)
				cases, requests := visionRequests(t, m)
				outputs, err := engine.Generate(t.Context(), requests...)
				require.NoError(t, err)
				d := visionDeviation(t, cases, outputs)
				t.Logf("%.2f times bfloat16's error, over %d logprobs", d.mean()/m.BF16Mean, d.count)
				assert.Less(t, d.mean(), 2*m.BF16Mean)
				assert.Positive(t, engine.Stats().Counters["graph_replays"])
			})
		}
	}
}

func TestAnyScheduleOfImagesGivesTheBitsOfASoloRun(t *testing.T) {
	names := []string{"qwen3-vl"}
	if !testing.Short() {
		names = append(names, "qwen3.5-vl")
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			checkAnyScheduleOfImages(t, fixture.LoadVision(t, name))
		})
	}
}

func checkAnyScheduleOfImages(t *testing.T, m fixture.Vision) {
	base := host.Config{Model: m.Dir, Device: "cpu", MaxModelLen: invarianceContext}
	base.Images.ProcessorKwargs = `{"min_pixels": 4096, "max_pixels": 8192}`
	alone := base
	alone.MaxNumSeqs, alone.Threads, alone.DisablePrefixCaching, alone.DisableChunkedPrefill = 1, 1, true, true
	solo := start(t, alone)
	var engines []*host.Engine
	for i := range 2 {
		cfg := base
		cfg.Plugins.Revision, cfg.Threads, cfg.SpeculativeConfig = 2+i, 2-i, fourDrafts
		cfg.BlockSize, cfg.NumBlocks, cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens = 4, 16+4*i, 5, 7+20*i
		if m.HasState && i == 0 {
			cfg.SpeculativeConfig = speculativeConfig(fixture.Drafter{Method: "mtp"})
		}
		engines = append(engines, start(t, cfg))
	}
	// So few parts often repeat, within a prompt and between prompts.
	choices := []host.ContentPart{{Text: "a"}, {Text: "red"}}
	for _, file := range []string{"one-0.png", "two-0.png", "two-1.png"} {
		choices = append(choices, host.ContentPart{Image: imageFile(t, m.Path(file))})
	}
	ctx := t.Context()
	rapid.Check(t, func(t *rapid.T) {
		var want []host.Output
		requests := workloads().Draw(t, "workload")
		for i := range requests {
			r, message := &requests[i], host.Message{Role: "user"}
			for _, choice := range rapid.SliceOfN(rapid.IntRange(0, len(choices)-1), 1, 3).Draw(t, "parts") {
				message.Parts = append(message.Parts, choices[choice])
			}
			r.Prompt, r.Params.MaxTokens = host.Chat{Messages: []host.Message{message}, NoGenerationPrompt: true}, min(r.Params.MaxTokens, 24)
			outputs, err := solo.Generate(ctx, *r)
			require.NoError(t, err)
			want = append(want, outputs...)
		}
		got, err := rapid.SampledFrom(engines).Draw(t, "engine").Generate(ctx, requests...)
		require.NoError(t, err)
		require.Equal(t, bitsOf(want), bitsOf(got))
	})
	stats := engines[0].Stats()
	t.Logf("%d preemptions, %d drafts and %d tokens of prefix hits", stats.Preemptions, stats.Drafts, stats.PrefixHits)
	assert.Positive(t, stats.Drafts)
	assert.Zero(t, stats.PluginRestarts)
}

func TestARequestKeepsItsImagesThroughACrash(t *testing.T) {
	m := fixture.LoadVision(t, "qwen3-vl")
	engine := start(t, host.Config{Model: m.Dir, Device: "cpu", MaxNumSeqs: 2})
	request := visionRequest(t, m, m.Case(t, "two"))
	request.Params = host.Params{N: 20, MaxTokens: 40, Seed: new(int64(1)), IgnoreEOS: true, Logprobs: new(0)}
	want, err := engine.Generate(t.Context(), request)
	require.NoError(t, err)

	stream, err := engine.Stream(t.Context(), request)
	require.NoError(t, err)
	defer stream.Close()
	got, killed := make([]host.Output, len(want)), false
	for piece, err := stream.Recv(); !errors.Is(err, io.EOF); piece, err = stream.Recv() {
		require.NoError(t, err)
		if got[piece.Index].Append(piece); !killed {
			require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
			killed = true
		}
	}
	assert.Equal(t, bitsOf(want), bitsOf(got))
	assert.EqualValues(t, 1, engine.Stats().PluginRestarts)
}

// The adapter adds a constant to every weight of a layer, which is easily merged by hand.
func TestAnAdapterAppliesToAPromptWithImages(t *testing.T) {
	const layer, a, b = "model.language_model.layers.0.self_attn.o_proj", 0.25, 0.5
	floats := func(rows, columns uint64, at func(i uint64) float32) fixture.Tensor {
		tensor := fixture.Tensor{DType: "F32", Shape: []uint64{rows, columns}}
		for i := range rows * columns {
			tensor.Data = binary.LittleEndian.AppendUint32(tensor.Data, math.Float32bits(at(i)))
		}
		return tensor
	}
	m, merged, adapter := fixture.LoadVision(t, "qwen3-vl"), fixture.LoadVision(t, "qwen3-vl"), fixture.Model{Dir: t.TempDir()}
	merged.EditTensors(t, func(tensors map[string]fixture.Tensor) {
		w := tensors[layer+".weight"]
		require.EqualValues(t, "BF16", w.DType)
		tensors[layer+".weight"] = floats(w.Shape[0], w.Shape[1], func(i uint64) float32 {
			return math.Float32frombits(uint32(binary.LittleEndian.Uint16(w.Data[2*i:]))<<16) + a*b
		})
		adapter.WriteFile(t, "adapter_model.safetensors", safetensors.Encode(map[string]fixture.Tensor{
			"base_model.model." + layer + ".lora_A.weight": floats(1, w.Shape[1], func(uint64) float32 { return a }),
			"base_model.model." + layer + ".lora_B.weight": floats(w.Shape[0], 1, func(uint64) float32 { return b }),
		}))
	})
	adapter.WriteFile(t, "adapter_config.json", []byte(`{"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["`+layer+`"]}`))

	c := m.Case(t, "two")
	plain := visionRequest(t, m, c)
	adapted := plain
	adapted.Params.Adapter = "a"
	got, err := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32", EnableLoRA: true, Adapters: []host.Adapter{{Name: "a", Path: adapter.Dir}}}).
		Generate(t.Context(), plain, adapted)
	require.NoError(t, err)
	want, err := start(t, host.Config{Model: merged.Dir, Device: "cpu", DType: "float32"}).Generate(t.Context(), plain)
	require.NoError(t, err)
	float32Tolerance.check(t, "the base model", visionDeviation(t, []fixture.VisionCase{c}, got))
	assert.Greater(t, visionDeviation(t, []fixture.VisionCase{c}, got[1:]).worst, 0.01)
	for i, scores := range want[0].PromptLogprobs {
		assert.InDelta(t, scores.Logprob, got[1].PromptLogprobs[i].Logprob, float32Tolerance.worst)
	}
}

func TestAChatWithAnImageCanBeEmbedded(t *testing.T) {
	m := fixture.LoadVision(t, "idefics3")
	engine := start(t, host.Config{Model: m.Dir, Device: "cpu", Runner: "pooling", Convert: "embed", Images: host.ImageConfig{ProcessorKwargs: `{"do_image_splitting": false}`}})
	var prompts []host.Prompt
	for _, file := range []string{"two-0.png", "two-1.png", "two-0.png"} {
		prompts = append(prompts, host.Chat{Messages: []host.Message{{Role: "user", Parts: []host.ContentPart{{Image: imageFile(t, m.Path(file))}}}}})
	}
	got, err := engine.Embed(t.Context(), host.PoolParams{}, prompts...)
	require.NoError(t, err)
	assert.NotEqual(t, got[0].Vector, got[1].Vector)
	assert.Equal(t, got[0].Vector, got[2].Vector)
}

func TestThePrefixCacheTellsImagesApart(t *testing.T) {
	m := fixture.LoadVision(t, "idefics3")
	engine := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32", Images: host.ImageConfig{ProcessorKwargs: `{"do_image_splitting": false}`}})
	ask := func(file string) host.Output {
		parts := []host.ContentPart{{Image: imageFile(t, m.Path(file))}, {Text: fmt.Sprintf("%064d", 0)}}
		outputs, err := engine.Generate(t.Context(), host.Request{
			Prompt: host.Chat{Messages: []host.Message{{Role: "user", Parts: parts}}}, Params: host.Params{Temperature: new(0.0), MaxTokens: 2, Logprobs: new(0)},
		})
		require.NoError(t, err)
		return outputs[0]
	}
	first, other, again := ask("two-0.png"), ask("two-1.png"), ask("two-0.png")
	require.Equal(t, first.PromptTokens, other.PromptTokens)
	assert.Zero(t, other.CachedTokens)
	assert.NotEqual(t, first.Logprobs, other.Logprobs)
	assert.Positive(t, again.CachedTokens)
	assert.Equal(t, first.Logprobs, again.Logprobs)
}

const blindPlugin = "belay-platform-blind"

// blind is a platform without the capability of images.
type blind struct{ plugin.Platform }

func (p blind) Describe() plugin.Description {
	d := p.Platform.Describe()
	d.Name, d.Capabilities = "blind", slices.DeleteFunc(d.Capabilities, func(c plugin.Capability) bool { return c == plugin.Images })
	return d
}

func TestAVisionModelRunsForTextWithoutItsTower(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	m, dir := fixture.LoadVision(t, "qwen3-vl"), t.TempDir()
	require.NoError(t, os.Symlink(self, filepath.Join(dir, blindPlugin)))
	for why, cfg := range map[string]host.Config{
		"--language-model-only":                          {Device: "cpu", Images: host.ImageConfig{Disable: true}},
		"--chat-template-content-format is string":       {Device: "cpu", ContentFormat: "string"},
		`the blind plugin lacks the capability "images"`: {Device: "blind", Plugins: host.PluginConfig{Dirs: []string{dir}}},
	} {
		cfg.Model, cfg.DType = m.Dir, "float32"
		engine := start(t, cfg)
		assert.Zero(t, engine.Info().Model.ImageTokenSide)
		outputs, err := engine.Generate(t.Context(), visionRequest(t, m, m.Case(t, "text")))
		require.NoError(t, err)
		assert.Equal(t, m.Case(t, "text").Greedy, outputs[0].Tokens)
		_, err = engine.Generate(t.Context(), visionRequest(t, m, m.Case(t, "one")))
		assert.ErrorContains(t, err, why)
	}
}

func TestAProcessorOfAnotherModelStopsTheStart(t *testing.T) {
	m := fixture.LoadVision(t, "qwen3-vl")
	m.WriteFile(t, "preprocessor_config.json", []byte(`{"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14}`))
	_, err := host.New(t.Context(), host.Config{Model: m.Dir, Device: "cpu", Plugins: host.PluginConfig{Dirs: []string{pluginDir(t)}}})
	assert.ErrorContains(t, err, "28 pixels wide by the processor's settings, but 32 by config.json")
}
