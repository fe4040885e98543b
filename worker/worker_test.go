package worker

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func errorOf[T any](_ T, err error) error { return err }

func TestADeviceFaultIsNotARefusal(t *testing.T) {
	s := newScripted()
	h := start(t, s, smallConfig())
	require.NoError(t, h.Execute(stepOf(fresh(1, sequence(0, 3), plugin.Sampling{}, 0))))
	s.fault = errors.New("on fire")
	_, err := h.Sample(nil)
	assert.ErrorIs(t, err, s.fault)
	assert.NotErrorIs(t, err, plugin.ErrRefused)
	require.NoError(t, h.Close())
	assert.Equal(t, 1, s.closes)
}

func availableMemory(p plugin.Platform, cfg plugin.Config) (int64, error) {
	w, err := p.NewWorker(cfg)
	if err != nil {
		return 0, err
	}
	if _, err := w.LoadModel(); err != nil {
		return 0, err
	}
	return w.AvailableMemory()
}

// The device has 1000 MiB. Weights take 100, activations 20, a block 1, and one
// request 4 blocks.
func TestThePoolGetsWhatTheBudgetLeaves(t *testing.T) {
	for name, c := range map[string]struct {
		cfg                             plugin.Config
		taken, scratch, defaultKV, want int64
		spare                           int
		err                             string
	}{
		"default":                      {want: 780},
		"scratch and spare blocks":     {scratch: 30, spare: 2, want: 748},
		"a share of an empty device":   {cfg: plugin.Config{MemoryUtilization: 0.3}, want: 180},
		"a neighbour is not charged":   {cfg: plugin.Config{MemoryUtilization: 0.3}, taken: 300, want: 180},
		"the device's default":         {defaultKV: 50, want: 50},
		"one request needs more":       {defaultKV: 2, want: 4},
		"the budget has less":          {defaultKV: 5000, want: 780},
		"a share beats the default":    {cfg: plugin.Config{MemoryUtilization: 0.5}, defaultKV: 50, want: 380},
		"bytes beat the share":         {cfg: plugin.Config{KVCacheBytes: 500 * mib, MemoryUtilization: 0.1}, taken: 300, want: 500},
		"bytes may take all the rest":  {cfg: plugin.Config{KVCacheBytes: 879 * mib}, spare: 1, want: 879},
		"blocks beat bytes":            {cfg: plugin.Config{NumBlocks: 7, KVCacheBytes: 500 * mib}, spare: 1, want: 7},
		"the host refuses more blocks": {cfg: plugin.Config{NumBlocks: 2000, KVCacheBytes: 500 * mib}, spare: 1, want: 879},
		"too many bytes": {
			cfg: plugin.Config{KVCacheBytes: 880 * mib}, spare: 1,
			err: "not enough memory: budget 1000.0 MiB (all that is free), weights 100.0 MiB, activations 20.0 MiB, KV cache 881.0 MiB, so a shortfall of 1.0 MiB; free some of the device's memory, or lower --kv-cache-memory-bytes, --max-num-batched-tokens or --max-num-seqs",
		},
		"less is free than the budget": {
			taken: 300,
			err:   "the budget is 900.0 MiB (0.9 of 1000.0 MiB), but only 700.0 MiB is free; lower --gpu-memory-utilization to 0.70",
		},
		"no room for a block": {
			cfg: plugin.Config{MemoryUtilization: 0.125}, scratch: 30,
			err: "not enough memory: budget 125.0 MiB (0.125 of 1000.0 MiB), weights 100.0 MiB, activations 50.0 MiB, KV cache 1.0 MiB, so a shortfall of 26.0 MiB; raise --gpu-memory-utilization, or lower --max-model-len, --max-num-batched-tokens or --max-num-seqs",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScripted()
			s.memory.FreeAtOpen -= c.taken * mib
			s.memory.DefaultKV, s.layout.SpareBlocks = c.defaultKV*mib, c.spare
			var dev device.Device = s
			if c.scratch > 0 {
				dev = profiled{s, c.scratch * mib}
			}
			c.cfg.MaxModelLen, c.cfg.MaxNumSeqs = 64, 2
			got, err := availableMemory(s.platformOn(dev), c.cfg)
			if c.err != "" {
				assert.ErrorContains(t, err, c.err)
				assert.ErrorIs(t, err, plugin.ErrRefused)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.want*mib, got)
		})
	}
}

func TestAWorkerThatCannotStartTakesNothing(t *testing.T) {
	s := newScripted()
	_, err := availableMemory(s.platform(), plugin.Config{MemoryUtilization: 0.06})
	assert.ErrorContains(t, err, "budget 60.0 MiB (0.06 of 1000.0 MiB), weights 100.0 MiB, so a shortfall of 40.0 MiB before any activations or KV cache; raise --gpu-memory-utilization, or use")
	assert.Zero(t, s.memory.Used, "nothing is loaded")

	s.memory.FreeAtOpen = mib
	require.Error(t, errorOf(s.platform().NewWorker(plugin.Config{})))
	assert.Equal(t, 1, s.closes)
}

func TestThePoolHasNoMoreSlotsThanAnInt32CanNumber(t *testing.T) {
	s := newScripted()
	s.layout.PageBytes, s.layout.SpareBlocks = 1, 3
	got, err := availableMemory(s.platform(), plugin.Config{})
	require.NoError(t, err)
	assert.EqualValues(t, 2*(1<<27-1-3), got)

	_, err = availableMemory(s.platform(), plugin.Config{KVCacheBytes: 300 * mib})
	assert.ErrorContains(t, err, "lower --kv-cache-memory-bytes to 268435448")
}

// sizedOpener is a [QuantizingPlatform].
type sizedOpener struct {
	opener
	bits int
}

func (o sizedOpener) WeightBits(string) int { return o.bits }

// The model has 128 Mi weights, and the budget is 108 MiB.
func TestTheEarlyMemoryCheckUsesTheDeclaredWeightSize(t *testing.T) {
	for name, c := range map[string]struct {
		declares bool
		bits     int
		err      string
	}{
		"four bits fit":         {declares: true, bits: 4},
		"eight bits do not":     {declares: true, bits: 8, err: "weights 128.0 MiB, so a shortfall of 20.0 MiB"},
		"an unknown scheme":     {declares: true},
		"no sizes are declared": {},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScripted()
			s.description.Capabilities = []plugin.Capability{plugin.Quantizes("int4")}
			s.memory, s.checkpoint.Parameters = device.Memory{Total: 120 * mib, FreeAtOpen: 120 * mib}, 128*mib
			p := s.platform().(*platform[device.Device])
			if c.declares {
				p.Platform = sizedOpener{opener{s, s}, c.bits}
			}
			setup, err := p.Configure(plugin.Config{Quantization: "int4"})
			require.NoError(t, err)
			assert.Equal(t, c.bits, setup.Model.WeightBits)
			w, err := p.NewWorker(setup.Config)
			require.NoError(t, err)
			if _, err = w.LoadModel(); c.err == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.err)
			}
		})
	}
}

// spy records the extremes of the steps that are staged, by state.
type spy struct {
	BatchAdapter
	// largest holds the most requests, tokens, query length, length and logits rows.
	largest map[attention.State][5]int
}

func (s *spy) Stage(in *Inputs) Staged {
	m := &in.Attention
	most := s.largest[m.State]
	for i, n := range []int{m.NumReqs, m.NumInputTokens, m.MaxQueryLen, m.MaxSeqLen, len(in.LogitsIndices)} {
		most[i] = max(most[i], n)
	}
	s.largest[m.State] = most
	return s.BatchAdapter.Stage(in)
}

func TestProfilingReachesEveryBoundInEveryState(t *testing.T) {
	for budget, want := range map[int]map[attention.State][5]int{
		15: {
			attention.PrefillNoCache: {4, 15, 15, 15, 4}, attention.ChunkedPrefill: {4, 15, 15, 30, 4},
			attention.DecodeOnly: {4, 4, 1, 30, 4}, attention.SpecDecoding: {4, 15, 4, 30, 15},
		},
		500: {
			attention.PrefillNoCache: {4, 120, 30, 30, 4}, attention.ChunkedPrefill: {4, 116, 29, 30, 4},
			attention.DecodeOnly: {4, 4, 1, 30, 4}, attention.SpecDecoding: {4, 16, 4, 30, 16},
		},
	} {
		s, cfg := newScripted(), smallConfig()
		cfg.MaxNumBatchedTokens = budget
		w, err := s.platformOn(profiled{scripted: s}).NewWorker(cfg)
		require.NoError(t, err)
		require.NoError(t, errorOf(w.LoadModel()))
		seen := &spy{s, map[attention.State][5]int{}}
		w.(*lookupDrafter).lead.runner.parts.groups[0].adapter = seen
		require.NoError(t, errorOf(w.AvailableMemory()))
		assert.Equal(t, want, seen.largest)
	}
}

func TestInitCacheChecksTheHostsFigures(t *testing.T) {
	s, cfg := newScripted(), smallConfig()
	s.layout.KernelBlockSize, s.layout.CountsSharedBlocks = 2, true
	w, err := s.platform().NewWorker(cfg)
	require.NoError(t, err)
	groups, err := w.LoadModel()
	require.NoError(t, err)
	assert.Equal(t, []plugin.CacheGroup{{Kind: plugin.FullAttention, Layers: 2, BlockSize: 4, KernelBlockSize: 2, PageBytes: mib / 2}}, groups)
	assert.Equal(t, BatchShape{MaxNumSeqs: 4, MaxNumBatchedTokens: 16, MaxLogitsRows: 16, BlockTableStride: 16}, s.shape)
	require.NoError(t, errorOf(w.AvailableMemory()))

	for want, edit := range map[string]func(*plugin.CacheConfig){
		"NumBlocks is 0": func(c *plugin.CacheConfig) { c.NumBlocks = 0 },
		"NumBlocks is 881, but this worker takes from 1 to 880": func(c *plugin.CacheConfig) { c.NumBlocks = 881 },
		"MaxNumSeqs is 5":          func(c *plugin.CacheConfig) { c.MaxNumSeqs = 5 },
		"MaxModelLen is 31":        func(c *plugin.CacheConfig) { c.MaxModelLen = 31 },
		"MaxNumBatchedTokens is 0": func(c *plugin.CacheConfig) { c.MaxNumBatchedTokens = 0 },
		" BlockSizes is [4 4]":     func(c *plugin.CacheConfig) { c.BlockSizes = []int{4, 4} },
		"KernelBlockSizes is [4]":  func(c *plugin.CacheConfig) { c.KernelBlockSizes = []int{4} },
	} {
		bad := cacheConfig(cfg)
		edit(&bad)
		_, err := w.InitCache(bad)
		assert.ErrorContains(t, err, want)
		assert.ErrorIs(t, err, plugin.ErrRefused)
	}
	limits, err := w.InitCache(cacheConfig(cfg))
	require.NoError(t, err)
	assert.Equal(t, 32, limits.MaxBlocksPerStep)
	assert.Zero(t, start(t, newScripted(), cfg).limits)
}

func TestAKernelBlockSizeMustDivideTheBlockSize(t *testing.T) {
	s := newScripted()
	s.layout.KernelBlockSize = 3
	assert.ErrorContains(t, errorOf(availableMemory(s.platform(), smallConfig())), "divides --block-size 4")
}

func TestALongContextCostsOnlyItsBlockTable(t *testing.T) {
	s := newScripted()
	s.checkpoint.MaxPositions = 131072
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start(t, s, plugin.Config{MaxModelLen: 131072, MaxNumSeqs: 256, MaxNumBatchedTokens: 2048, BlockSize: 16, NumBlocks: 8, ChunkedPrefill: true})
	runtime.ReadMemStats(&after)
	// The table is 256 × 8192 × 4 bytes. A row of tokens for each would be 128 MiB.
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(9*mib))
}
