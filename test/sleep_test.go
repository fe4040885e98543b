//go:build linux && cgo

package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

func TestAnEngineWakesUpWithItsAdaptersAndAnEmptyCache(t *testing.T) {
	useStandIn(t)
	for name, cfg := range map[string]host.Config{
		"cpu, with drafts":  {Device: "cpu", SpeculativeConfig: `{"method": "ngram", "num_speculative_tokens": 3}`},
		"ascend, in graphs": {Device: "ascend", TensorParallelSize: 2, BlockSize: 16},
	} {
		t.Run(name, func(t *testing.T) {
			cfg.EnableSleepMode, cfg.MaxNumSeqs = true, 2
			cfg = withAdapters(t, cfg, llamaAdapters[:2]...)
			engine := start(t, cfg)
			request := host.Request{Params: host.Params{Adapter: llamaAdapters[0], MaxTokens: 8, Seed: new(int64(1)), Logprobs: new(0)}}
			prompt := make(host.Tokens, 40)
			for i := range prompt {
				prompt[i] = int32(10 + i%7)
			}
			request.Prompt = prompt
			want, err := engine.Generate(t.Context(), request)
			require.NoError(t, err)

			require.NoError(t, engine.Sleep(t.Context()))
			assert.ErrorIs(t, engine.LoadAdapter(t.Context(), cfg.Adapters[1]), host.ErrSleeping)
			require.NoError(t, engine.UnloadAdapter(llamaAdapters[1]))
			require.NoError(t, engine.WakeUp(t.Context()))

			got, err := engine.Generate(t.Context(), request)
			require.NoError(t, err)
			assert.Equal(t, want[0].Tokens, got[0].Tokens)
			assert.Equal(t, want[0].Logprobs, got[0].Logprobs)
			assert.Zero(t, engine.Stats().PrefixHits)
			assert.Zero(t, engine.Stats().PluginRestarts)
		})
	}
}
