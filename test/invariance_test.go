//go:build linux && cgo

package test

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

// bits is the part of an output that must not depend on how it was computed.
type bits struct {
	Text                     string
	Tokens                   []int32
	Logprobs, PromptLogprobs []plugin.Logprobs
	FinishReason             host.FinishReason
}

func bitsOf(outputs []host.Output) []bits {
	all := make([]bits, len(outputs))
	for i, o := range outputs {
		all[i] = bits{o.Text, o.Tokens, o.Logprobs, o.PromptLogprobs, o.FinishReason}
	}
	return all
}

const invarianceContext = 64

// workloads draws requests whose prompts often share a prefix and repeat themselves.
func workloads() *rapid.Generator[[]host.Request] {
	return rapid.Custom(func(t *rapid.T) []host.Request {
		tokens := rapid.Int32Range(3, 40)
		stem := rapid.SliceOfN(tokens, 16, 16).Draw(t, "stem")
		return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) host.Request {
			prompt := slices.Concat(stem[:16-rapid.IntRange(0, 16).Draw(t, "unshared")], rapid.SliceOfN(tokens, 1, 8).Draw(t, "tail"))
			p := host.Params{
				N:                 rapid.IntRange(1, 2).Draw(t, "n"),
				MaxTokens:         40 - rapid.IntRange(0, 39).Draw(t, "fewer tokens"),
				Seed:              new(rapid.Int64().Draw(t, "seed")),
				Temperature:       new(rapid.SampledFrom([]float64{0, 0.3, 1}).Draw(t, "temperature")),
				TopP:              new(rapid.SampledFrom([]float64{1, 0.8}).Draw(t, "top-p")),
				TopK:              new(rapid.SampledFrom([]int{0, 5}).Draw(t, "top-k")),
				RepetitionPenalty: new(rapid.SampledFrom([]float64{1, 1.3}).Draw(t, "repetition")),
				FrequencyPenalty:  rapid.SampledFrom([]float64{0, -0.5}).Draw(t, "frequency"),
				Logprobs:          new(2),
			}
			// A narrow choice makes the output repeat itself, and so have drafts.
			switch rapid.IntRange(0, 2).Draw(t, "choice") {
			case 0:
				p.AllowedTokens = stem[:2]
			case 1:
				p.Constraint, p.Stop = &host.Constraint{Regex: `(qz|qqj){12,40}`}, []string{"jqqjqqjq"}
			}
			if rapid.IntRange(0, 3).Draw(t, "prompt logprobs") == 3 {
				p.PromptLogprobs = new(1)
			}
			return host.Request{Prompt: host.Tokens(prompt), Params: p}
		}), 2, 3).Draw(t, "requests")
	})
}

func TestAnyScheduleGivesTheBitsOfASoloRun(t *testing.T) {
	names := []string{"llama", "glm4-moe", "qwen2-moe-odd", "minimax-m2", "granite-moe"}
	if testing.Short() {
		names = names[:2]
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			checkAnySchedule(t, name)
		})
	}
}

// checkAnySchedule draws a few engines, since each is a process, and many workloads,
// each run on one of them. An engine's prefix cache carries over between workloads.
func checkAnySchedule(t *testing.T, name string) {
	base := host.Config{Model: fixture.Load(t, name).Dir, Device: "cpu", MaxModelLen: invarianceContext}
	alone := base
	alone.MaxNumSeqs, alone.Threads, alone.DisablePrefixCaching, alone.DisableChunkedPrefill = 1, 1, true, true
	solo := start(t, alone)

	var engines []*host.Engine
	rng := rand.New(rand.NewPCG(1, 2))
	for i := range 9 {
		cfg := base
		cfg.Plugins.Revision = 1 + i%3
		cfg.Threads = 1 + i/3
		cfg.BlockSize = []int{1, 4, 7, 16, 32}[i%5]
		cfg.NumBlocks = (invarianceContext+rng.IntN(24))/cfg.BlockSize + 1
		cfg.MaxNumSeqs = 2 + rng.IntN(6)
		cfg.MaxNumBatchedTokens = cfg.MaxNumSeqs + rng.IntN(24)
		cfg.DisablePrefixCaching = i%4 == 3
		if i%2 == 0 {
			cfg.SpeculativeConfig = fourDrafts
		}
		if i == 4 {
			cfg.DisableChunkedPrefill, cfg.MaxNumBatchedTokens = true, invarianceContext
		}
		engines = append(engines, start(t, cfg))
	}

	ctx := t.Context()
	rapid.Check(t, func(t *rapid.T) {
		requests := workloads().Draw(t, "workload")
		want, err := solo.Generate(ctx, requests...)
		require.NoError(t, err)
		got, err := engines[rapid.IntRange(0, 1<<20).Draw(t, "engine")%len(engines)].Generate(ctx, requests...)
		require.NoError(t, err)
		require.Equal(t, bitsOf(want), bitsOf(got))
	})

	var preemptions, hits, chunked, accepted, rejected uint64
	for _, engine := range engines {
		s := engine.Stats()
		preemptions, hits, chunked = preemptions+s.Preemptions, hits+s.PrefixHits, chunked+s.Steps["ChunkedPrefill"]
		if s.Drafts > 0 {
			accepted, rejected = accepted+s.AcceptedDrafts[0], rejected+s.Drafts-s.AcceptedDrafts[0]
		}
		assert.Zero(t, s.PluginRestarts)
	}
	t.Logf("%d preemptions, %d tokens of prefix hits, %d chunked steps, %d drafts accepted and %d rejected", preemptions, hits, chunked, accepted, rejected)
	assert.Positive(t, min(preemptions, hits, chunked, accepted, rejected))
}

func TestOneWorkloadGivesTheSameTokensUnderEveryRevision(t *testing.T) {
	useStandIn(t)
	requests := slices.Concat(workloads().Example(1), workloads().Example(2))
	for _, device := range []string{"cpu", "ascend"} {
		var want []bits
		for revision := 1; revision <= 3; revision++ {
			cfg := host.Config{Model: fixture.Load(t, "llama").Dir, Device: device, MaxModelLen: invarianceContext, MaxNumSeqs: 4, MaxNumBatchedTokens: 16, NumBlocks: 5}
			cfg.Plugins.Revision = revision
			engine := start(t, cfg)
			require.Equal(t, revision, engine.Info().Revision)
			outputs, err := engine.Generate(t.Context(), requests...)
			require.NoError(t, err)
			if want == nil {
				want = bitsOf(outputs)
			}
			assert.Equal(t, want, bitsOf(outputs), "%s, revision %d", device, revision)
		}
	}
}

// signalAtRandom runs 16 streams, sends the plugin that many signals at random
// moments, and checks that the streams equal an undisturbed run's.
func signalAtRandom(t *testing.T, name string, signal syscall.Signal, signals int) {
	cfg := host.Config{Model: fixture.Load(t, name).Dir, Device: "cpu", MaxNumBatchedTokens: 256}
	requests := make([]host.Request, 16)
	for i := range requests {
		requests[i] = host.Request{Prompt: host.Tokens{5, 6, int32(7 + i)}, Params: host.Params{
			MaxTokens: 40, IgnoreEOS: true, Seed: new(int64(i)), FrequencyPenalty: 0.1, Logprobs: new(1), PromptLogprobs: new(0),
		}}
	}
	began := time.Now()
	engine := start(t, cfg)
	startTime := time.Since(began)
	want, err := engine.Generate(t.Context(), requests...)
	require.NoError(t, err)
	stepTime := (time.Since(began) - startTime) / 40

	// A step that is merely slow would count against its requests.
	cfg.StepTimeout = max(500*time.Millisecond, 50*stepTime)
	engine = start(t, cfg)
	rng := rand.New(rand.NewPCG(3, 4))
	for sent := 0; sent < signals; {
		stream, err := engine.Stream(t.Context(), requests...)
		require.NoError(t, err)
		got := make([]host.Output, len(requests))
		for due := rng.IntN(100); ; due-- {
			piece, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			got[piece.Index].Append(piece)
			if s := engine.Stats(); due <= 0 && sent < signals && s.PluginRestarts >= uint64(sent) && s.Running == len(requests) {
				time.Sleep(time.Duration(rng.Int64N(int64(stepTime))))
				require.NoError(t, syscall.Kill(s.PluginPID, signal))
				sent, due = sent+1, 2*len(requests)+rng.IntN(100)
			}
		}
		stream.Close()
		require.Equal(t, bitsOf(want), bitsOf(got))
	}
	_, err = engine.Generate(t.Context(), requests[0])
	require.NoError(t, err)
	assert.GreaterOrEqual(t, engine.Stats().PluginRestarts, uint64(signals))
}

// The e2e tests send 50 of each.
func TestKillingOrStoppingThePluginLosesNothing(t *testing.T) {
	t.Run("SIGKILL", func(t *testing.T) { signalAtRandom(t, "llama", syscall.SIGKILL, 8) })
	t.Run("SIGSTOP", func(t *testing.T) { signalAtRandom(t, "llama", syscall.SIGSTOP, 2) })
	t.Run("SIGKILL with experts", func(t *testing.T) { signalAtRandom(t, "glm4-moe", syscall.SIGKILL, 3) })
}
