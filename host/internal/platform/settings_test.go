package platform

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
)

func TestOnlyASettingThatAffectsSpeedMayBeReplaced(t *testing.T) {
	type config = plugin.Config
	for name, c := range map[string]struct {
		asked, got config
		want       string
	}{
		"open settings": {config{}, config{DType: plugin.Float16, MaxModelLen: 4096, BlockSize: 128, Quantization: "ascend", EnforceEager: true}, ""},
		"one device":    {config{TensorParallelSize: 1}, config{}, ""},
		"threads":       {config{Threads: 4}, config{Threads: 1}, ""},
		"block size":    {config{BlockSize: 16}, config{BlockSize: 128}, ""},
		"context": {
			config{MaxModelLen: 8192}, config{MaxModelLen: 4096},
			"--max-model-len is 8192, but the toy platform would use 4096 (a window). Set it to that, or leave it out",
		},
		"dtype":                      {config{DType: plugin.Float32}, config{DType: plugin.Float16}, `--dtype is float32, but the toy platform would use "float16".`},
		"quantization":               {config{Quantization: "int8"}, config{}, "--quantization is int8"},
		"devices":                    {config{TensorParallelSize: 2}, config{}, "--tensor-parallel-size is 2"},
		"whole experts":              {config{ExpertParallel: true}, config{}, "cannot run with --enable-expert-parallel"},
		"overrides":                  {config{HFOverrides: `{"a":1}`}, config{}, `--hf-overrides is {"a":1}`},
		"requests":                   {config{MaxNumSeqs: 8}, config{MaxNumSeqs: 7}, "--max-num-seqs is 8"},
		"tokens":                     {config{MaxNumBatchedTokens: 8}, config{MaxNumBatchedTokens: 16}, "--max-num-batched-tokens is 8"},
		"blocks":                     {config{NumBlocks: 8}, config{}, "--num-gpu-blocks-override is 8"},
		"block size of a given pool": {config{NumBlocks: 8, BlockSize: 16}, config{NumBlocks: 8, BlockSize: 128}, "--block-size is 16"},
		"bytes":                      {config{KVCacheBytes: 8}, config{KVCacheBytes: 4}, "--kv-cache-memory-bytes is 8"},
		"share":                      {config{MemoryUtilization: 0.5}, config{MemoryUtilization: 0.9}, "--gpu-memory-utilization is 0.5"},
		"prefix caching":             {config{}, config{PrefixCaching: true}, "the toy platform cannot run with --no-enable-prefix-caching. Leave the flag out"},
		"chunked prefill":            {config{}, config{ChunkedPrefill: true}, "--no-enable-chunked-prefill"},
		"graphs":                     {config{EnforceEager: true}, config{}, "--enforce-eager"},
	} {
		answer := plugin.Setup{Config: c.got, Changes: []plugin.Change{{Setting: "max-model-len", Reason: "a window"}}}
		err := Setup{Setup: answer, asked: c.asked}.checkHonoured("toy")
		if c.want == "" {
			assert.NoError(t, err, name)
		} else {
			assert.ErrorContains(t, err, c.want, name)
		}
	}
}

func TestAChangeToAGivenSettingOrToTheContextIsSurprising(t *testing.T) {
	setup := Setup{asked: plugin.Config{BlockSize: 16, AdditionalConfig: `{"a":1}`}}
	for flag, want := range map[string]bool{"block-size": true, "additional-config": true, "max-model-len": true, "threads": false, "dtype": false} {
		assert.Equal(t, want, setup.Surprising(plugin.Change{Setting: flag}), flag)
	}
}
