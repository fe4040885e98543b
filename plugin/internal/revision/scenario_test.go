package revision_test

import "github.com/belay-engine/belay/plugin"

// This file is the conversation of testdata/revision*.textproto in plain Go.

func description() plugin.Description {
	return plugin.Description{
		Name: "npu", Version: "v1.2.3", Accelerator: true,
		Parts:         plugin.Parts{Platform: "P", ModelRunner: "R", AttentionBackend: "A", BatchAdapter: "B"},
		Devices:       []plugin.Device{{Name: "chip", MemoryBytes: 64 << 30, Simulated: true}},
		Unavailable:   "one card is down",
		Installed:     true,
		DTypes:        []plugin.DType{plugin.BFloat16, plugin.Float16},
		Architectures: []string{"LlamaForCausalLM"},
		Capabilities:  []plugin.Capability{plugin.GrammarMasks, plugin.VerifyDrafts},
	}
}

func userConfig() plugin.Config { return plugin.Config{ModelDir: "/models/tiny", BlockSize: 5} }

func setup() plugin.Setup {
	return plugin.Setup{
		Config: plugin.Config{
			ModelDir: "/models/tiny", DType: plugin.BFloat16,
			MaxModelLen: 30, MaxNumSeqs: 3, MaxNumBatchedTokens: 6, ChunkedPrefill: true, NumSpeculativeTokens: 2,
			BlockSize: 4, PrefixCaching: true, NumBlocks: 12, KVCacheBytes: 5e9, MemoryUtilization: 0.75,
			Threads: 7, EnforceEager: true, CompilationConfig: `{"a":1}`, AdditionalConfig: `{"b":2}`,
			TensorParallelSize: 2, ExpertParallel: true, HFOverrides: `{"c":3}`, WeightsFile: "tiny.gguf",
		},
		Changes: []plugin.Change{{Setting: "block-size", Old: "5", New: "4", Reason: "a power of two"}},
		Model:   plugin.Model{Architecture: "LlamaForCausalLM", VocabSize: 64, WeightBits: 8},
	}
}

func group(kernelBlockSize int) plugin.CacheGroup {
	return plugin.CacheGroup{Kind: plugin.FullAttention, Layers: 2, BlockSize: 4, KernelBlockSize: kernelBlockSize, PageBytes: 512}
}

func cacheConfig(kernelBlockSizes ...int) plugin.CacheConfig {
	return plugin.CacheConfig{
		NumBlocks: 12, MaxNumSeqs: 3, MaxModelLen: 30, MaxNumBatchedTokens: 6,
		BlockSizes: []int{4}, KernelBlockSizes: kernelBlockSizes,
	}
}

const availableMemory = int64(6e9)

func limits() plugin.Limits { return plugin.Limits{MaxBlocksPerStep: 9} }

// turn is one step as the host has it, and its result.
type turn struct {
	step    plugin.Step
	masks   []plugin.Mask
	output  plugin.Output
	refusal string
}

func work(computed, scheduled int, drafts ...int32) plugin.Work {
	return plugin.Work{NumComputed: computed, NumScheduled: scheduled, Drafts: drafts}
}

func promptLogprobs(tokens ...int32) (scores []plugin.Logprobs) {
	for _, token := range tokens {
		scores = append(scores, plugin.Logprobs{
			TokenLogprob: plugin.TokenLogprob{Token: token, Logprob: -float32(token)},
			Rank:         9,
			Top:          []plugin.TokenLogprob{{Token: 50, Logprob: -0.5}},
		})
	}
	return scores
}

func everyControl() plugin.Sampling {
	return plugin.Sampling{
		Temperature: 0.5, TopK: 40, TopP: 0.75, MinP: 0.125,
		RepetitionPenalty: 1.5, FrequencyPenalty: 0.25, PresencePenalty: -1,
		AllowedTokens: []int32{32, 33, 34}, LogitBias: map[int32]float32{33: -2.5},
		MinTokens: 3, StopTokens: []int32{34}, Seed: 1<<64 - 1, SampleIndex: 1,
		Logprobs: true, TopLogprobs: 2,
	}
}

func turns() []turn {
	first := []int32{1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 14}
	second := []int32{1, 2, 3, 4, 9, 30, 31, 33}
	return []turn{{
		step: plugin.Step{ID: 1, New: []plugin.NewRequest{{
			ID: 10, Work: work(0, 6), Prompt: first[:8], Blocks: [][]int32{{1, 2}},
			Sampling: plugin.Sampling{PromptLogprobs: true, TopPromptLogprobs: 1},
		}}},
		output: plugin.Output{StepID: 1, AttentionState: "PrefillNoCache", Requests: []plugin.RequestOutput{
			{ID: 10, PromptLogprobsStart: 1, PromptLogprobs: promptLogprobs(2, 3, 4, 5, 6, 7)},
		}},
	}, {
		step: plugin.Step{
			ID: 2,
			New: []plugin.NewRequest{{
				ID: 20, Work: work(4, 4, 32), Prompt: second[:5], Output: second[5:7], Blocks: [][]int32{{1, 3}}, Sampling: everyControl(),
			}},
			Cached: []plugin.CachedRequest{{ID: 10, Work: work(6, 2), Tokens: first[:8]}},
		},
		output: plugin.Output{
			StepID: 2,
			Requests: []plugin.RequestOutput{
				{ID: 20, Tokens: []int32{33}, Logprobs: []plugin.Logprobs{{
					TokenLogprob: plugin.TokenLogprob{Token: 33, Logprob: -1.5},
					Rank:         2,
					Top:          []plugin.TokenLogprob{{Token: 7, Logprob: -0.25}, {Token: 33, Logprob: -1.5}},
				}}},
				{ID: 10, Tokens: []int32{11}, PromptLogprobsStart: 7, PromptLogprobs: promptLogprobs(8)},
			},
			Counters: []plugin.Counter{{Name: "graph_replays", Delta: 3}},
			Drafts:   []plugin.Draft{{ID: 10, Tokens: []int32{12, 13}}},
		},
	}, {
		step: plugin.Step{ID: 3, Requires: []plugin.Capability{plugin.GrammarMasks, plugin.VerifyDrafts}, Cached: []plugin.CachedRequest{
			{ID: 10, Work: work(8, 3, 12, 13), Blocks: [][]int32{{4}}, Tokens: first[:9], NumOutput: 1},
		}},
		masks:  []plugin.Mask{{ID: 10, Words: []uint32{1 << 12, 0, 1 << 13, 0, 1 << 14, 1 << 31}}},
		output: plugin.Output{StepID: 3, Requests: []plugin.RequestOutput{{ID: 10, Tokens: []int32{12, 13, 14}}}},
	}, {
		step: plugin.Step{ID: 4, Cached: []plugin.CachedRequest{
			{ID: 10, Work: work(11, 1), Tokens: first, NumOutput: 4},
			{ID: 20, Work: work(0, 5), Resumed: true, Blocks: [][]int32{{6, 5}}, Tokens: second, NumOutput: 3},
		}},
		output: plugin.Output{StepID: 4, Requests: []plugin.RequestOutput{{ID: 10, Tokens: []int32{15}}, {ID: 20}}},
	}, {
		step: plugin.Step{ID: 5, Requires: []plugin.Capability{"lora"}, Cached: []plugin.CachedRequest{
			{ID: 20, Work: work(5, 3), Tokens: second, NumOutput: 3},
		}},
		masks:   []plugin.Mask{{ID: 20, Words: []uint32{1, 2}}},
		refusal: "unknown capability lora",
	}, {
		step: plugin.Step{ID: 6, Finished: []plugin.RequestID{10}, Cached: []plugin.CachedRequest{
			{ID: 20, Work: work(5, 3), Tokens: second, NumOutput: 3},
		}},
		output: plugin.Output{StepID: 6, Requests: []plugin.RequestOutput{{ID: 20, Failure: "the logits are not numbers"}}},
	}, {
		step:   plugin.Step{ID: 7, Finished: []plugin.RequestID{20}},
		output: plugin.Output{StepID: 7},
	}}
}

// carried is what reaches the other side, where the revisions differ.
type carried struct {
	group plugin.CacheGroup
	cache plugin.CacheConfig
	// known has an entry for each cached request of each turn, in order.
	known []known
}

// known is what a worker is told of a cached request's tokens.
type known struct {
	numOutput  int
	tokenStart int
	tokens     []int32
}

func carriedBy(revision int) carried {
	const none = plugin.NotCarried
	return map[int]carried{
		1: {group(0), cacheConfig(), []known{
			{none, 6, []int32{7, 8}},
			{none, 8, []int32{11}},
			{none, 11, []int32{14}},
			{none, 0, []int32{1, 2, 3, 4, 9}},
			{none, 5, []int32{30, 31, 33}},
			{none, 5, []int32{30, 31, 33}},
		}},
		2: {group(0), cacheConfig(), []known{
			{none, 0, nil}, {none, 0, nil}, {none, 0, nil}, {none, 0, nil}, {none, 0, nil}, {none, 0, nil},
		}},
		3: {group(2), cacheConfig(2), []known{
			{0, 0, nil}, {1, 0, nil}, {4, 0, nil}, {3, 0, []int32{1, 2, 3, 4, 9, 30, 31, 33}}, {3, 0, nil}, {3, 0, nil},
		}},
	}[min(revision, 3)] // Revision 4 has the messages of 3.
}
