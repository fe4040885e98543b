//go:build linux && cgo

package test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

var embedders = []string{"bert", "xlm-roberta", "qwen3-embedding"}

func inputsOf(m fixture.Pooling) (inputs []host.Prompt) {
	for _, c := range m.Cases {
		inputs = append(inputs, host.Tokens(c.Tokens))
	}
	return inputs
}

func vectorsOf(embeddings []host.Embedding) (vectors [][]float32) {
	for _, e := range embeddings {
		vectors = append(vectors, e.Vector)
	}
	return vectors
}

// unit returns a vector's first n elements, scaled to length 1.
func unit(vector []float32, n int) (scaled []float64) {
	length := 0.0
	for _, v := range vector[:n] {
		length = math.Hypot(length, float64(v))
	}
	for _, v := range vector[:n] {
		scaled = append(scaled, float64(v)/length)
	}
	return scaled
}

func TestEmbeddersMatchTransformers(t *testing.T) {
	useStandIn(t)
	for _, name := range embedders {
		m := fixture.LoadPooling(t, name)
		for label, c := range map[string]struct {
			cfg   host.Config
			worst float64
		}{
			"float32":  {host.Config{Device: "cpu", DType: "float32"}, 1e-4},
			"default":  {host.Config{Device: "cpu"}, m.BF16Worst / 4},
			"ascend":   {onStandIn(1, false), 2 * m.BF16Worst},
			"ascend/2": {onStandIn(2, false), 2 * m.BF16Worst},
		} {
			t.Run(name+"/"+label, func(t *testing.T) {
				t.Parallel()
				c.cfg.Model, c.cfg.MaxModelLen, c.cfg.MaxNumBatchedTokens = m.Dir, 301, 320
				got, err := start(t, c.cfg).Embed(t.Context(), host.PoolParams{Activate: new(false)}, inputsOf(m)...)
				require.NoError(t, err)
				for i, want := range m.Cases {
					assert.InDeltaSlice(t, want.Output, got[i].Vector, c.worst)
					assert.Equal(t, len(want.Tokens), got[i].PromptTokens)
				}
			})
		}
	}
}

// The engine scores only texts, so the fixtures' tokens and their types go to the worker itself.
func TestClassifiersMatchTransformers(t *testing.T) {
	for _, name := range []string{"bert-reranker", "xlm-roberta-reranker", "qwen3-reranker", "qwen3"} {
		m := fixture.LoadPooling(t, name)
		w, err := cpu.New("").NewWorker(plugin.Config{ModelDir: m.Dir, DType: plugin.Float32, Pooling: plugin.Classify, MaxModelLen: 301, BlockSize: 512})
		require.NoError(t, err, name)
		defer func() { assert.NoError(t, w.Close()) }()
		groups, errLoad := w.LoadModel()
		_, errMemory := w.AvailableMemory()
		_, err = w.InitCache(plugin.CacheConfig{NumBlocks: 1, MaxNumSeqs: 1, MaxModelLen: 301, MaxNumBatchedTokens: 301, BlockSizes: slices.Repeat([]int{512}, len(groups))})
		require.NoError(t, errors.Join(errLoad, errMemory, err))
		for _, c := range m.Cases {
			require.NoError(t, w.Execute(&plugin.Step{Finished: []plugin.RequestID{0}, New: []plugin.NewRequest{{
				Prompt: c.Tokens, TokenTypes: c.TokenTypes, Labels: m.Labels, Work: plugin.Work{NumScheduled: len(c.Tokens)}, Blocks: slices.Repeat([][]int32{{0}}, len(groups)),
			}}}))
			out, err := w.Sample(nil)
			require.NoError(t, err)
			assert.InDeltaSlice(t, c.Output, out.Requests[0].Vector, 1e-4, name)
		}
	}
}

func TestTheCheckpointSaysWhetherToNormalize(t *testing.T) {
	for _, name := range embedders {
		m := fixture.LoadPooling(t, name)
		engine, c := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32"}), m.Cases[2]
		for _, n := range []int{len(c.Output), 5} {
			got, err := engine.Embed(t.Context(), host.PoolParams{Dimensions: n}, host.Tokens(c.Tokens))
			require.NoError(t, err)
			if m.Normalize {
				assert.InDeltaSlice(t, unit(c.Output, n), got[0].Vector, 1e-4, name)
			} else {
				assert.InDeltaSlice(t, c.Output[:n], got[0].Vector, 1e-4, name)
			}
		}
	}
}

func TestAVectorsBitsDoNotDependOnItsBatch(t *testing.T) {
	for _, name := range embedders {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			alone := host.Config{Model: fixture.LoadPooling(t, name).Dir, Device: "cpu", MaxModelLen: 80}
			together := alone
			alone.MaxNumSeqs, alone.Threads, alone.DisablePrefixCaching = 1, 1, true
			together.MaxNumSeqs, together.Threads, together.MaxNumBatchedTokens, together.BlockSize, together.Plugins.Revision = 8, 3, 100, 4, 2
			solo, engine, ctx := start(t, alone), start(t, together), t.Context()
			rapid.Check(t, func(t *rapid.T) {
				var inputs []host.Prompt
				for _, tokens := range rapid.SliceOfN(rapid.SliceOfN(rapid.Int32Range(3, 5), 1, 80), 1, 8).Draw(t, "inputs") {
					inputs = append(inputs, host.Tokens(tokens))
				}
				want, err := solo.Embed(ctx, host.PoolParams{}, inputs...)
				require.NoError(t, err)
				got, err := engine.Embed(ctx, host.PoolParams{}, inputs...)
				require.NoError(t, err)
				require.Equal(t, vectorsOf(want), vectorsOf(got))
			})
		})
	}
}

func TestKillsLoseNoEmbedding(t *testing.T) {
	m := fixture.LoadPooling(t, "bert")
	engine := start(t, host.Config{Model: m.Dir, Device: "cpu", MaxModelLen: 301, MaxNumSeqs: 2})
	inputs := slices.Repeat(inputsOf(m), 40)
	want, err := engine.Embed(t.Context(), host.PoolParams{}, inputs...)
	require.NoError(t, err)
	for kills := range uint64(3) {
		// The signal lands before the call or during it, and the call must outlast either.
		pid := engine.Stats().PluginPID
		go func() { _ = syscall.Kill(pid, syscall.SIGKILL) }()
		for engine.Stats().PluginRestarts == kills {
			got, err := engine.Embed(t.Context(), host.PoolParams{}, inputs...)
			require.NoError(t, err)
			require.Equal(t, vectorsOf(want), vectorsOf(got))
		}
	}
}

func TestAnEmbeddersScoreIsTheCosine(t *testing.T) {
	engine := start(t, host.Config{Model: fixture.LoadPooling(t, "xlm-roberta").Dir, Device: "cpu"})
	embeddings, err := engine.Embed(t.Context(), host.PoolParams{}, host.Text("a query"), host.Text("one document"))
	require.NoError(t, err)
	size, cosine := len(embeddings[0].Vector), 0.0
	for i, v := range unit(embeddings[0].Vector, size) {
		cosine += v * unit(embeddings[1].Vector, size)[i]
	}
	scores, err := engine.Score(t.Context(), host.PoolParams{}, host.Pair{Query: "a query", Document: "one document"}, host.Pair{Query: "a query", Document: "a query"})
	require.NoError(t, err)
	assert.InDelta(t, cosine, scores[0].Score, 1e-6)
	assert.InDelta(t, 1, scores[1].Score, 1e-6)
}

func TestALanguageModelScoresByItsLabels(t *testing.T) {
	m := fixture.LoadPooling(t, "qwen3")
	generator := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32", MaxModelLen: 64})
	// The difference of two logits is that of their logprobs.
	var logprobs []float64
	for _, label := range m.Labels {
		out, err := generator.Generate(t.Context(), host.Request{Prompt: host.Text("Q: tea? D: Tea."), Params: host.Params{MaxTokens: 1, AllowedTokens: []int32{label}, Logprobs: new(0)}})
		require.NoError(t, err)
		logprobs = append(logprobs, float64(out[0].Logprobs[0].Logprob))
	}
	labels := fmt.Sprintf(`"classifier_from_token": [%q, %q]`, m.LabelTexts[0], m.LabelTexts[1])
	overrides := `{"architectures": ["Qwen3ForSequenceClassification"], "is_original_qwen3_reranker": true, ` + labels + "}"
	for template, pair := range map[string]host.Pair{
		"": {Query: "Q: tea? ", Document: "D: Tea."},
		"{% for m in messages %}{{ m.role[0] | upper }}: {{ m.content }}{{ ' ' if loop.first }}{% endfor %}": {Query: "tea?", Document: "Tea."},
	} {
		// The labels alone make it a reranker.
		for _, overrides := range []string{overrides, "{" + labels + "}"} {
			engine := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32", MaxModelLen: 64, Runner: "pooling", HFOverrides: overrides, ChatTemplate: template})
			scores, err := engine.Score(t.Context(), host.PoolParams{}, pair)
			require.NoError(t, err)
			assert.InDelta(t, 1/(1+math.Exp(logprobs[0]-logprobs[1])), scores[0].Score, 1e-5)
		}
	}
}

func TestAnInputIsTruncatedOnlyOnRequest(t *testing.T) {
	engine := start(t, host.Config{Model: fixture.LoadPooling(t, "bert").Dir, Device: "cpu", MaxModelLen: 16})
	long := strings.Repeat("~", 16) + strings.Repeat("^", 16) // Each is a token.
	embed := func(p host.PoolParams, input host.Prompt) []float32 {
		got, err := engine.Embed(t.Context(), p, input)
		require.NoError(t, err)
		return got[0].Vector
	}
	assert.Equal(t, embed(host.PoolParams{}, host.Text(long[:16])), embed(host.PoolParams{Truncate: -1}, host.Text(long)))
	assert.Equal(t, embed(host.PoolParams{}, host.Text(long[29:])), embed(host.PoolParams{Truncate: 3, TruncateLeft: new(true)}, host.Text(long)))
	assert.Equal(t, embed(host.PoolParams{}, host.Tokens{5, 6}), embed(host.PoolParams{Truncate: 2}, host.Tokens{5, 6, 7}))

	_, err := engine.Embed(t.Context(), host.PoolParams{}, host.Text("ok"), host.Text(long))
	require.ErrorIs(t, err, host.ErrContextLength)
	assert.ErrorContains(t, err, "input 2 of 2: prompt is too long: This model's maximum context length is 16 tokens, but the input has 32")
	_, err = engine.Score(t.Context(), host.PoolParams{}, host.Pair{Query: "q", Document: "ok"}, host.Pair{Query: "q", Document: long})
	assert.ErrorContains(t, err, "document 2 of 2: prompt is too long")
}

// withFiles returns the folder of a pooling fixture, given the names and contents of some files.
func withFiles(t *testing.T, name string, files ...string) string {
	m := fixture.LoadPooling(t, name)
	for file := range slices.Chunk(files, 2) {
		m.WriteFile(t, file[0], []byte(file[1]))
	}
	return m.Dir
}

// Each case gives the text that sentence-transformers would tokenize, which a plain checkpoint then gets.
func TestATextIsPreparedAsTheCheckpointsFilesSay(t *testing.T) {
	const (
		module, model = "sentence_bert_config.json", "config_sentence_transformers.json"
		prompts       = `{"prompts": {"query": "q: ", "document": ""}, "default_prompt_name": "query"}`
		template      = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}{{ '>' if add_generation_prompt }}"
	)
	plain := start(t, host.Config{Model: fixture.LoadPooling(t, "bert").Dir, Device: "cpu", MaxModelLen: 64})
	for name, c := range map[string]struct {
		files  []string
		params host.PoolParams
		input  host.Prompt
		want   string
	}{
		"the default prompt": {files: []string{model, prompts}, input: host.Text("tea"), want: "q: tea"},
		"a named prompt":     {files: []string{model, prompts}, params: host.PoolParams{PromptName: "document"}, input: host.Text("tea"), want: "tea"},
		"raw text":           {files: []string{model, prompts}, input: host.RawText("tea"), want: "tea"},
		"lower case":         {files: []string{module, `{"do_lower_case": true}`}, input: host.Text("İ Tea"), want: "i\u0307 tea"},
		"the tokenizer's side": {files: []string{"tokenizer_config.json", `{"truncation_side": "left"}`},
			params: host.PoolParams{Truncate: 2}, input: host.Text("~~^^"), want: "^^"},
		"a template": {files: []string{model, prompts, "chat_template.jinja", template, module, `{"modality_config": {"message": {}}}`},
			input: host.Text("tea"), want: "[system:q: ][user:tea]"},
		"a generation prompt": {files: []string{"chat_template.jinja", template,
			module, `{"modality_config": {"message": {}}, "processing_kwargs": {"chat_template": {"add_generation_prompt": true}}}`},
			input: host.Text("tea"), want: "[user:tea]>"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			got, err := start(t, host.Config{Model: withFiles(t, "bert", c.files...), Device: "cpu", MaxModelLen: 64}).Embed(t.Context(), c.params, c.input)
			require.NoError(t, err)
			want, err := plain.Embed(t.Context(), host.PoolParams{}, host.Text(c.want))
			require.NoError(t, err)
			assert.Equal(t, vectorsOf(want), vectorsOf(got))
		})
	}
}

func TestTheCheckpointsWidthCutsAFinishedEmbedding(t *testing.T) {
	c := fixture.LoadPooling(t, "bert").Cases[2]
	engine := start(t, host.Config{Model: withFiles(t, "bert", "config_sentence_transformers.json", `{"truncate_dim": 5}`), Device: "cpu", DType: "float32"})
	got, err := engine.Embed(t.Context(), host.PoolParams{Activate: new(true)}, host.Tokens(c.Tokens))
	require.NoError(t, err)
	assert.InDeltaSlice(t, unit(c.Output, len(c.Output))[:5], got[0].Vector, 1e-4)
}

func TestAPromptThatCannotBeHonouredIsRefused(t *testing.T) {
	engine := start(t, host.Config{Device: "cpu", MaxModelLen: 16, Model: withFiles(t, "bert",
		"config_sentence_transformers.json", `{"prompts": {"query": "q: "}}`, "1_Pooling/config.json", `{"pooling_mode": "mean", "include_prompt": false}`)})
	refusal := func(name string, input host.Prompt) error {
		_, err := engine.Embed(t.Context(), host.PoolParams{PromptName: name}, input)
		return err
	}
	assert.ErrorContains(t, refusal("passage", host.Text("a")), `no prompt named "passage", only ["query"]`)
	assert.ErrorContains(t, refusal("query", host.Text("a")), "include_prompt is false")
	assert.ErrorContains(t, refusal("query", host.Tokens{5}), "only for plain text")
	assert.NoError(t, refusal("", host.Text("a")))
}

func TestTheWrongTaskIsRefusedByName(t *testing.T) {
	bert, llama := fixture.LoadPooling(t, "bert").Dir, fixture.Load(t, "llama").Dir
	_, err := start(t, host.Config{Model: bert, Device: "cpu"}).Generate(t.Context(), host.Request{Prompt: host.Text("a")})
	assert.ErrorContains(t, err, "this model embeds texts, and does not generate")
	_, err = start(t, host.Config{Model: llama, Device: "cpu", MaxModelLen: 64}).Embed(t.Context(), host.PoolParams{}, host.Text("a"))
	assert.ErrorContains(t, err, "this model generates text, and does not embed")

	dense := fixture.LoadPooling(t, "bert")
	dense.WriteFile(t, "modules.json", []byte(`[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}, {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]`))
	byMax := fixture.LoadPooling(t, "bert")
	byMax.WriteFile(t, "1_Pooling/config.json", []byte(`{"pooling_mode_max_tokens": true, "pooling_mode_mean_tokens": true}`))
	for want, cfg := range map[string]host.Config{
		"BertModel is an encoder, and cannot generate":   {Model: bert, Runner: "generate"},
		"has no classification head":                     {Model: fixture.LoadPooling(t, "xlm-roberta-reranker").Dir, Convert: "classify", HFOverrides: `{"architectures": ["XLMRobertaModel"]}`},
		"an encoder's step must hold a prompt of 64":     {Model: bert, MaxModelLen: 64, MaxNumBatchedTokens: 32},
		"is pooled only by its last token, not by mean":  {Model: llama, PoolerConfig: `{"pooling_type": "MEAN"}`},
		"--speculative-config has no meaning":            {Model: llama, Runner: "pooling", SpeculativeConfig: fourDrafts},
		"a score needs either a classification head":     {Model: llama, Convert: "classify"},
		`"nope", which is not one of the tokenizer's`:    {Model: llama, Convert: "classify", HFOverrides: `{"classifier_from_token": ["nope"]}`},
		"sentence_transformers.models.Dense in":          {Model: dense.Dir},
		"pooling by max_tokens and mean_tokens is not":   {Model: byMax.Dir},
		`leaves out a message with the role "document"`:  {Model: fixture.LoadPooling(t, "bert-reranker").Dir, ChatTemplate: "{{ messages[0].content }}"},
		`only chat_template's add_generation_prompt`:     {Model: withFiles(t, "bert", "sentence_bert_config.json", `{"processing_kwargs": {"text": {"add_special_tokens": false}}}`)},
		`default_prompt_name is "q", which is not among`: {Model: withFiles(t, "bert", "config_sentence_transformers.json", `{"default_prompt_name": "q"}`)},
		"--pooler-config takes only pooling_type":        {Model: bert, PoolerConfig: `{"step_tag_id": 1}`},
		"--convert and --pooler-config are for --runner": {Model: llama, Runner: "generate", Convert: "embed"},
	} {
		cfg.Device, cfg.Plugins.Dirs = "cpu", []string{pluginDir(t)}
		_, err := host.New(t.Context(), cfg)
		assert.ErrorContains(t, err, want)
	}
}
