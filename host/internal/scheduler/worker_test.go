package scheduler

import (
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

const testVocab = 8

// digests stand for the KV or the state after each of tokens, which depends on all
// before it. The first is for no token.
func digests(tokens []int32) []uint64 {
	all := append(make([]uint64, 0, len(tokens)+1), 14695981039346656037)
	for i, token := range tokens {
		all = append(all, (all[i]^uint64(token+1))*1099511628211)
	}
	return all
}

// nextToken is the test model.
func nextToken(tokens []int32) int32 { return int32(digests(tokens)[len(tokens)] >> 33 % testVocab) }

// solo returns what a request generates with no scheduler involved.
func solo(r Request) []int32 {
	tokens := slices.Clone(r.Prompt)
	for range r.MaxTokens {
		tokens = append(tokens, nextToken(tokens))
		if slices.Contains(r.Sampling.StopTokens, tokens[len(tokens)-1]) {
			break
		}
	}
	return tokens[len(r.Prompt):]
}

// strictWorker keeps a cache of digests for each group, and fails the test if a step
// breaks a bound or makes a request read what is not its own.
type strictWorker struct {
	t        require.TestingT
	cfg      Config
	caches   []*mockCache
	last     map[plugin.RequestID]outcome
	requests map[plugin.RequestID]*workerRequest
	computed int // tokens, over all steps
	pixels   int // of the images that the last step began
}

type outcome struct{ tokens, drafts []int32 }

type workerRequest struct {
	tokens         []int32
	blocks         [][]int32
	prompt, scored int
	sampling       plugin.Sampling
	adapter        plugin.AdapterID
	images         []plugin.Image
}

func newStrictWorker(t require.TestingT, cfg Config) *strictWorker {
	w := &strictWorker{t: t, cfg: cfg, last: map[plugin.RequestID]outcome{}, requests: map[plugin.RequestID]*workerRequest{}}
	for _, g := range cfg.Groups {
		w.caches = append(w.caches, &mockCache{t: t, Group: g, slots: map[int]uint64{}})
	}
	return w
}

type row struct {
	id plugin.RequestID
	*workerRequest
	plugin.Work
	starts bool // it is new or resumed
}

// digests are those of the row's tokens and drafts, as its adapter and its images change them.
func (r row) digests() []uint64 {
	seen := slices.Concat(r.tokens, r.Drafts)
	seen[0] += int32(r.adapter) << 8
	for _, image := range r.images {
		seen[image.Start] += (1 + int32(image.Hash[0])) << 16
	}
	return digests(seen)
}

// pixels adds up the images that the tower must run on for the row.
func (r row) pixels() (n int) {
	for _, image := range r.images {
		if image.Start < r.NumComputed+r.NumScheduled && (image.Start >= r.NumComputed || r.starts && image.End() > r.NumComputed) {
			n += image.Width * image.Height
		}
	}
	return n
}

func (w *strictWorker) apply(step *plugin.Step) []row {
	for _, id := range step.Finished {
		require.Contains(w.t, w.requests, id)
		delete(w.requests, id)
	}
	var rows []row
	for _, n := range step.New {
		require.NotContains(w.t, w.requests, n.ID)
		r := &workerRequest{slices.Concat(n.Prompt, n.Output), nil, len(n.Prompt), 1, n.Sampling, n.Adapter, n.Images}
		require.True(w.t, n.Adapter == 0 || slices.Contains(step.Requires, plugin.LoRA))
		require.True(w.t, len(n.Images) == 0 || slices.Contains(step.Requires, plugin.Images))
		w.addBlocks(r, n.Blocks, true)
		w.requests[n.ID], rows = r, append(rows, row{n.ID, r, n.Work, true})
	}
	for _, c := range step.Cached {
		r := w.requests[c.ID]
		require.NotNil(w.t, r)
		if c.Ahead && !w.complete(r, &c) {
			continue
		}
		require.True(w.t, slices.Equal(r.tokens, c.Tokens) && len(r.tokens)-r.prompt == c.NumOutput)
		w.addBlocks(r, c.Blocks, c.Resumed)
		rows = append(rows, row{c.ID, r, c.Work, c.Resumed})
	}
	return rows
}

// complete follows revision 4's rules for a request that is ahead, and reports whether it goes on.
func (w *strictWorker) complete(r *workerRequest, c *plugin.CachedRequest) bool {
	last := w.last[c.ID]
	require.NotEmpty(w.t, last.tokens)
	if slices.ContainsFunc(last.tokens, func(token int32) bool { return slices.Contains(r.sampling.StopTokens, token) }) {
		return false
	}
	accepted := len(last.tokens) - 1
	c.Drafts, c.Tokens, c.Blocks = last.drafts[:min(len(last.drafts), c.MaxDrafts)], r.tokens, slices.Clone(c.Blocks)
	c.NumComputed, c.NumOutput, c.NumScheduled = c.NumComputed+accepted, c.NumOutput+accepted, 1+len(c.Drafts)
	for i, g := range w.caches {
		if g.Kind == plugin.RecurrentState {
			ids := slices.Clone(c.Blocks[i])
			ids[0], ids[accepted] = ids[accepted], ids[0]
			c.Blocks[i] = append([]int32{ids[0]}, ids[:c.NumScheduled]...)
		}
	}
	return true
}

func (w *strictWorker) addBlocks(r *workerRequest, blocks [][]int32, afresh bool) {
	if afresh {
		r.blocks = make([][]int32, len(w.caches))
	}
	for i, g := range w.caches {
		if g.Kind == plugin.RecurrentState {
			r.blocks[i] = nil
		}
		if blocks != nil {
			r.blocks[i] = append(r.blocks[i], blocks[i]...)
		}
	}
}

func (w *strictWorker) run(step *plugin.Step) *plugin.Output {
	rows, tokens, adapters := w.apply(step), 0, map[plugin.AdapterID]bool{0: true}
	w.pixels = 0
	for _, r := range rows {
		require.True(w.t, r.pixels() == 0 || len(step.Controls.Pixels) > 0, "an image begins without its pixels")
		adapters[r.adapter], w.pixels = true, w.pixels+r.pixels()
		require.Positive(w.t, r.NumScheduled)
		require.True(w.t, w.cfg.ChunkedPrefill || r.NumComputed+r.NumScheduled >= len(r.tokens), "a prompt was chunked")
		tokens += r.NumScheduled
	}
	require.LessOrEqual(w.t, len(rows), w.cfg.MaxNumSeqs)
	require.LessOrEqual(w.t, tokens, w.cfg.MaxNumBatchedTokens)
	require.LessOrEqual(w.t, len(adapters)-1, w.cfg.MaxAdapters)
	w.computed += tokens
	for i, c := range w.caches {
		c.run(rows, i)
	}

	out := &plugin.Output{StepID: step.ID}
	for _, r := range slices.Backward(rows) {
		out.Requests = append(out.Requests, w.sample(r))
		last := outcome{tokens: out.Requests[len(out.Requests)-1].Tokens}
		if w.cfg.MaxDrafts > 0 {
			// The first draft is right, the second half of the time, and the third by chance.
			first := nextToken(r.tokens)
			second := nextToken(append(slices.Clip(r.tokens), first)) ^ first&1
			last.drafts = []int32{first, second, 2}
			out.Drafts = append(out.Drafts, plugin.Draft{ID: r.id, Tokens: last.drafts})
		}
		w.last[r.id] = last
	}
	return out
}

func (w *strictWorker) sample(r row) plugin.RequestOutput {
	end := r.NumComputed + r.NumScheduled
	result := plugin.RequestOutput{ID: r.id, PromptLogprobsStart: max(r.scored, r.NumComputed+1)}
	for pos := result.PromptLogprobsStart; r.sampling.PromptLogprobs && pos < min(end+1, r.prompt); pos++ {
		result.PromptLogprobs = append(result.PromptLogprobs, plugin.Logprobs{TokenLogprob: plugin.TokenLogprob{Token: r.tokens[pos]}, Rank: pos})
		r.scored = pos + 1
	}
	if w.cfg.VectorSize > 0 && end == len(r.tokens) {
		result.Vector = make([]float32, w.cfg.VectorSize)
		return result
	}
	for i := 0; end >= len(r.tokens); i++ {
		token := nextToken(r.tokens)
		r.tokens, result.Tokens = append(r.tokens, token), append(result.Tokens, token)
		if i == len(r.Drafts) || r.Drafts[i] != token {
			break
		}
	}
	return result
}

// harness runs a scheduler against a strictWorker and collects the results.
type harness struct {
	*Scheduler
	worker   *strictWorker
	outputs  map[plugin.RequestID][]int32
	scores   map[plugin.RequestID][]plugin.Logprobs
	finished []plugin.RequestID
	// announced holds the drafts that came with each request's last token.
	announced map[plugin.RequestID][]int32
	// answers holds the outputs of the steps in flight.
	answers []*plugin.Output
}

func newHarness(t require.TestingT, cfg Config) *harness {
	cfg.VocabSize = testVocab
	return &harness{
		Scheduler: New(cfg), worker: newStrictWorker(t, cfg),
		outputs: map[plugin.RequestID][]int32{}, scores: map[plugin.RequestID][]plugin.Logprobs{}, announced: map[plugin.RequestID][]int32{},
	}
}

// Schedule returns nil only if no step is in flight either.
func (h *harness) Schedule() *plugin.Step {
	for {
		if step := h.Scheduler.Schedule(); step != nil || len(h.answers) == 0 {
			return step
		}
		h.update()
	}
}

// complete runs a step. As in the engine, it stays in flight if the next can be scheduled.
func (h *harness) complete(step *plugin.Step) {
	for id, work := range step.Scheduled() {
		require.True(h.worker.t, len(work.Drafts) <= len(h.announced[id]) && slices.Equal(work.Drafts, h.announced[id][:len(work.Drafts)]),
			"request %d has drafts that did not come with its last token", id)
	}
	h.answers = append(h.answers, h.worker.run(step))
	require.Equal(h.worker.t, h.worker.pixels, h.Pixels())
	if !h.CanSchedule() {
		h.update()
	}
}

func (h *harness) update() {
	out := h.answers[0]
	h.answers = h.answers[1:]
	h.Observe(1 << (out.StepID * out.StepID % 13)) // The times vary wildly.
	progress, err := h.Update(nil, out)
	require.NoError(h.worker.t, err)
	for _, p := range progress {
		if h.announced[p.ID] = nil; len(p.Tokens) > 0 {
			h.announced[p.ID] = p.NextDrafts
		}
		h.outputs[p.ID] = append(h.outputs[p.ID], p.Tokens...)
		h.scores[p.ID] = append(h.scores[p.ID], p.PromptLogprobs...)
		if p.Finish != Unfinished {
			h.finished = append(h.finished, p.ID)
		}
	}
}

func (h *harness) crash(blame bool) []plugin.RequestID {
	h.worker, h.answers = newStrictWorker(h.worker.t, h.worker.cfg), nil
	return h.Recover(blame)
}

// drain runs to the end, and checks that nothing is left behind.
func (h *harness) drain() {
	for steps := 0; ; steps++ {
		step := h.Schedule()
		if step == nil {
			break
		}
		require.Less(h.worker.t, steps, 10_000, "the scheduler does not finish")
		h.complete(step)
	}
	require.Zero(h.worker.t, h.Stats().KVUsage)
	require.Zero(h.worker.t, h.Stats().Running)
	require.Empty(h.worker.t, h.worker.requests)
	require.Empty(h.worker.t, h.waiting.levels)
	require.Zero(h.worker.t, h.waiting.base)
	require.Empty(h.worker.t, h.adapters)
}
