//go:build e2e && linux

package bench_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cmd/belay/internal/bench"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// randomAdapter writes an adapter of rank 16 on all seven projections of the small model.
func randomAdapter(b *testing.B) string {
	const rank, hidden, kv, mlp = 16, 576, 192, 1536
	matrix := func(rows, cols int) safetensors.Tensor {
		values := make([]float32, rows*cols)
		for i := range values {
			values[i] = float32(rand.NormFloat64() / 100)
		}
		return safetensors.Tensor{DType: safetensors.F32, Shape: []uint64{uint64(rows), uint64(cols)}, Data: device.NewArray(plugin.Float32, cols, values).Data}
	}
	tensors := map[string]safetensors.Tensor{}
	for layer := range 30 {
		for name, shape := range map[string][2]int{
			"self_attn.q_proj": {hidden, hidden}, "self_attn.k_proj": {kv, hidden}, "self_attn.v_proj": {kv, hidden}, "self_attn.o_proj": {hidden, hidden},
			"mlp.gate_proj": {mlp, hidden}, "mlp.up_proj": {mlp, hidden}, "mlp.down_proj": {hidden, mlp},
		} {
			module := fmt.Sprintf("base_model.model.model.layers.%d.%s", layer, name)
			tensors[module+".lora_A.weight"], tensors[module+".lora_B.weight"] = matrix(rank, shape[1]), matrix(shape[0], rank)
		}
	}
	dir := b.TempDir()
	require.NoError(b, os.WriteFile(filepath.Join(dir, "adapter_model.safetensors"), safetensors.Encode(tensors), 0o644))
	require.NoError(b, os.WriteFile(filepath.Join(dir, "adapter_config.json"), []byte(`{"peft_type": "LORA", "r": 16, "lora_alpha": 16}`), 0o644))
	return dir
}

// BenchmarkLoRA decodes 16 streams, four for each of four adapters in a random order, against
// an engine without LoRA.
func BenchmarkLoRA(b *testing.B) {
	cfg := host.Config{Device: "cpu", EnableLoRA: true}
	for i := range 4 {
		cfg.Adapters = append(cfg.Adapters, host.Adapter{Name: fmt.Sprint(i), Path: randomAdapter(b)})
	}
	rate := func(engine *host.Engine) func() float64 {
		return func() float64 {
			requests := bench.Workload{Streams: 16, InputLen: 32, OutputLen: 24}.Requests(engine.Info().Model.VocabSize)
			for i, place := range rand.Perm(len(requests)) {
				if adapters := engine.Adapters(); adapters != nil {
					requests[place].Params.Adapter = adapters[i%len(adapters)].Name
				}
			}
			rates, err := bench.Time(b.Context(), engine, requests...)
			require.NoError(b, err)
			return rates.Decode
		}
	}
	interleave(b, "%-slower", percentSlower, rate(startReal(b, host.Config{Device: "cpu"})), rate(startReal(b, cfg)))
}
