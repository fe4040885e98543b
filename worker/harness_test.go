package worker

import (
	"math"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/sampler"
)

// smallConfig has a context that is not a multiple of its block size.
func smallConfig() plugin.Config {
	return plugin.Config{
		MaxModelLen: 30, MaxNumSeqs: 4, MaxNumBatchedTokens: 16, BlockSize: 4,
		NumBlocks: 32, NumSpeculativeTokens: 3, ChunkedPrefill: true,
	}
}

func cacheConfig(cfg plugin.Config) plugin.CacheConfig {
	return plugin.CacheConfig{
		NumBlocks: cfg.NumBlocks, MaxNumSeqs: cfg.MaxNumSeqs, MaxModelLen: cfg.MaxModelLen,
		MaxNumBatchedTokens: cfg.MaxNumBatchedTokens, BlockSizes: []int{cfg.BlockSize},
	}
}

// harness plays the host of a warm worker.
type harness struct {
	plugin.Worker
	t      require.TestingT
	limits plugin.Limits
	last   *plugin.Output
	stepID uint64
}

func start(t require.TestingT, s *scripted, cfg plugin.Config) *harness {
	w, err := s.platform().NewWorker(cfg)
	require.NoError(t, err)
	_, err = w.LoadModel()
	require.NoError(t, err)
	_, err = w.AvailableMemory()
	require.NoError(t, err)
	limits, err := w.InitCache(cacheConfig(cfg))
	require.NoError(t, err)
	require.NoError(t, w.WarmUp())
	return &harness{Worker: w, t: t, limits: limits}
}

type outputs = map[plugin.RequestID]plugin.RequestOutput

// run executes and samples a step. The result lasts until the next.
func (h *harness) run(step *plugin.Step, masks ...plugin.Mask) outputs {
	h.stepID++
	step.ID = h.stepID
	require.NoError(h.t, h.Execute(step))
	if step.Empty() {
		return nil
	}
	var err error
	h.last, err = h.Sample(masks)
	require.NoError(h.t, err)
	require.Equal(h.t, step.ID, h.last.StepID)
	require.Len(h.t, h.last.Requests, len(step.New)+len(step.Cached))
	byID := outputs{}
	for _, r := range h.last.Requests {
		byID[r.ID] = r
	}
	return byID
}

// stepOf sorts new requests, cached ones and finished ids into a step.
func stepOf(parts ...any) *plugin.Step {
	step := &plugin.Step{}
	for _, part := range parts {
		switch p := part.(type) {
		case plugin.NewRequest:
			step.New = append(step.New, p)
		case plugin.CachedRequest:
			step.Cached = append(step.Cached, p)
		case int:
			step.Finished = append(step.Finished, plugin.RequestID(p))
		}
	}
	return step
}

// fresh schedules a whole prompt.
func fresh(id plugin.RequestID, prompt []int32, s plugin.Sampling, blocks ...int32) plugin.NewRequest {
	return plugin.NewRequest{ID: id, Work: plugin.Work{NumScheduled: len(prompt)}, Prompt: prompt, Sampling: s, Blocks: [][]int32{blocks}}
}

func cached(id plugin.RequestID, computed, scheduled int, blocks ...int32) plugin.CachedRequest {
	c := plugin.CachedRequest{ID: id, Work: plugin.Work{NumComputed: computed, NumScheduled: scheduled}, NumOutput: plugin.NotCarried}
	if len(blocks) > 0 {
		c.Blocks = [][]int32{blocks}
	}
	return c
}

func drafted(id plugin.RequestID, computed int, drafts ...int32) plugin.CachedRequest {
	c := cached(id, computed, 1+len(drafts))
	c.Drafts = drafts
	return c
}

func resumed(c plugin.CachedRequest) plugin.CachedRequest {
	c.Resumed = true
	return c
}

func logitsAfter(tokens []int32) []float32 {
	row := make([]float32, vocab)
	scriptedLogits(row, digestOf(tokens...))
	return row
}

// alone returns the next n tokens of a request, found with no runner and no cache.
func alone(t require.TestingT, prompt []int32, s plugin.Sampling, n int) []int32 {
	tokens, picker := slices.Clone(prompt), sampler.New(vocab)
	for range n {
		token, err := picker.Pick(logitsAfter(tokens), sampler.NewControls(&s, len(prompt), vocab), tokens, nil)
		require.NoError(t, err)
		tokens = append(tokens, token)
	}
	return tokens[len(prompt):]
}

// requireScores checks scores against the softmax at each position from start on.
func requireScores(t require.TestingT, scores []plugin.Logprobs, tokens []int32, start, top int) {
	for i, score := range scores {
		logits, total := logitsAfter(tokens[:start+i]), 0.0
		for _, v := range logits {
			total += math.Exp(float64(v))
		}
		if score.Token != tokens[start+i] || len(score.Top) != top || top > 0 && logits[score.Top[0].Token] != slices.Max(logits) {
			require.Failf(t, "wrong tokens are scored", "position %d of %v: %+v", start+i, tokens, score)
		}
		require.InDelta(t, float64(logits[score.Token])-math.Log(total), score.Logprob, 1e-4, "position %d", start+i)
	}
}

// sequence returns from, from+1, ..., modulo the vocabulary.
func sequence(from, n int) []int32 {
	tokens := make([]int32, n)
	for i := range tokens {
		tokens[i] = int32((from + i) % vocab)
	}
	return tokens
}
