//go:build linux && cgo

package test

import (
	"errors"
	"io"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

// signalAtRandom runs 16 streams, sends the plugin that many signals at random
// moments, and checks that the streams equal an undisturbed run's. The names are as for [draftedModel].
func signalAtRandom(t *testing.T, name, drafter string, signal syscall.Signal, signals int) {
	model, speculative := draftedModel(t, name, drafter)
	cfg := host.Config{Model: model, Device: "cpu", MaxNumBatchedTokens: 256}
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
	cfg.StepTimeout, cfg.SpeculativeConfig = max(500*time.Millisecond, 50*stepTime), speculative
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
	assert.Equal(t, drafter != "", engine.Stats().Drafts > 0)
}

// The e2e tests send 50 of each.
func TestKillingOrStoppingThePluginLosesNothing(t *testing.T) {
	t.Run("SIGKILL", func(t *testing.T) { signalAtRandom(t, "llama", "", syscall.SIGKILL, 8) })
	t.Run("SIGSTOP", func(t *testing.T) { signalAtRandom(t, "llama", "", syscall.SIGSTOP, 2) })
	t.Run("SIGKILL with experts", func(t *testing.T) { signalAtRandom(t, "glm4-moe", "glm4-moe-mtp", syscall.SIGKILL, 3) })
	for _, name := range cacheKinds {
		t.Run("SIGKILL with "+name, func(t *testing.T) { signalAtRandom(t, name, "", syscall.SIGKILL, 2) })
	}
}
