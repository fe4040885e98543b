package gguf

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/gguftest"
)

type keys = map[string]any

// describe does all that a file can be asked, and returns the first error.
func describe(f *File, err error) error {
	if err != nil {
		return err
	}
	_, errConfig := f.Config()
	_, errWeights := f.Weights()
	_, errVocabulary := f.Vocabulary()
	_, errGeneration := f.GenerationConfig()
	_, _, errTemplates := f.ChatTemplates()
	for _, err := range []error{errConfig, errWeights, errVocabulary, errGeneration, errTemplates} {
		if err != nil {
			return err
		}
	}
	return nil
}

func withTensor(name string, kind Type, shape ...uint64) gguftest.File {
	f := gguftest.Llama()
	f.Tensors = append(f.Tensors, gguftest.Tensor{Name: name, Type: uint32(kind), Shape: shape})
	return f
}

func TestEveryTruncationIsReportedAsOne(t *testing.T) {
	data := gguftest.Llama().Bytes()
	for size := range len(data) {
		_, err := ReadHeader(bytes.NewReader(data[:size]), int64(size))
		require.ErrorIs(t, err, ErrTruncated, "%d bytes", size)
	}
}

// Each 8 bytes in turn become a large number, in a file that claims to be large too.
func TestFalseCountsAllocateLittle(t *testing.T) {
	data := gguftest.Llama().Bytes()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	reads, refusals := 0, 0
	for at := 8; at < len(data)-4*4*32; at++ {
		for _, count := range []uint64{4_000_000, 60_000_000, math.MaxUint64} {
			damaged := bytes.Clone(data)
			binary.LittleEndian.PutUint64(damaged[at:], count)
			if _, err := ReadHeader(bytes.NewReader(damaged), 1<<40); err != nil {
				refusals++
			}
			reads++
		}
	}
	runtime.ReadMemStats(&after)
	assert.Greater(t, refusals, reads/2)
	assert.Less(t, int(after.TotalAlloc-before.TotalAlloc)/reads, 80<<10, "the reader's buffer is 64 KiB")
}

func TestBadFilesAreRefusedByName(t *testing.T) {
	llama := gguftest.Llama()
	with := func(k keys) []byte { return llama.With(k).Bytes() }
	at := func(offset int, text string) []byte {
		data := llama.Bytes()
		copy(data[offset:], text)
		return data
	}
	for want, data := range map[string][]byte{
		`not a GGUF file: it begins with "<!DO"`:               []byte("<!DOCTYPE html>"),
		"git lfs pull":                                         []byte("version https://git-lfs.github.com/spec/v1"),
		"GGUF version 1 is not supported":                      at(4, "\x01"),
		"big-endian":                                           at(4, "\x00\x00\x00\x03"),
		"claims 1099511627777 tensors":                         at(13, "\x01"),
		`"x" has type IQ4_XS, which is not supported`:          withTensor("x", 23, 256).Bytes(),
		`"x" has type number 99`:                               withTensor("x", 99, 256).Bytes(),
		"rows of 32, but Q4_K needs a multiple of 256":         withTensor("x", Q4K, 8, 32).Bytes(),
		"claims a dimension of 0":                              withTensor("x", F32, 0).Bytes(),
		"claims a dimension of 4294967296":                     withTensor("x", F32, 1<<32, 1<<32).Bytes(),
		"claims 5 dimensions":                                  withTensor("x", F32, 1, 1, 1, 1, 1).Bytes(),
		`"token_embd.weight" is there twice`:                   withTensor("token_embd.weight", F32, 1).Bytes(),
		"no stack of experts":                                  withTensor("blk.0.ffn_up_exps.weight", F32, 32).Bytes(),
		"a head has 3 rows":                                    withTensor("blk.0.attn_q.weight", F32, 6, 32).Bytes(),
		"must be a short list in F32":                          withTensor(ropeFactors, F16, 8).Bytes(),
		"general.alignment is 0":                               with(keys{"general.alignment": uint32(0)}),
		`architecture "mamba" is not supported`:                with(keys{"general.architecture": "mamba"}),
		"an adapter":                                           with(keys{"general.type": "adapter"}),
		"the header has no llama.block_count":                  with(keys{"llama.block_count": nil}),
		"llama.attention.head_count is 0":                      with(keys{"llama.attention.head_count": uint32(0)}),
		"llama.attention.head_count_kv is not a single int64":  with(keys{"llama.attention.head_count_kv": []int32{1, 2}}),
		"not a finite number":                                  with(keys{"llama.rope.freq_base": float32(math.NaN())}),
		`llama.rope.scaling.type "spiral" is not supported`:    with(keys{"llama.rope.scaling.type": "spiral"}),
		"4 tokens, but 1 types":                                with(keys{"tokenizer.ggml.token_type": []int32{1}}),
		"tokenizer.ggml.merges is not a []string":              with(keys{"tokenizer.ggml.merges": []int32{1}}),
		"part 2 of 3, so its name must end in -00002-of-00003": with(keys{"split.no": uint32(1), "split.count": uint32(3)}),
	} {
		path := filepath.Join(t.TempDir(), "bad.gguf")
		require.NoError(t, os.WriteFile(path, data, 0o600))
		err := describe(Open(path))
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, path+": ")
	}
}

func TestAnyPartNamesASplitModel(t *testing.T) {
	dir := t.TempDir()
	paths := []string{filepath.Join(dir, "m-00001-of-00002.gguf"), filepath.Join(dir, "m-00002-of-00002.gguf")}
	first, second := gguftest.Llama().Split()
	require.NoError(t, os.WriteFile(paths[0], first.Bytes(), 0o600))
	_, err := Open(paths[0])
	require.ErrorIs(t, err, os.ErrNotExist)
	assert.ErrorContains(t, err, paths[1])

	require.NoError(t, os.WriteFile(paths[1], second.Bytes(), 0o600))
	f, err := Open(paths[1])
	require.NoError(t, describe(f, err))
	assert.Equal(t, paths, f.Paths)
	assert.Equal(t, 1, f.Tensors[0].Part)

	second.Tensors = nil
	require.NoError(t, os.WriteFile(paths[1], second.Bytes(), 0o600))
	_, err = Open(paths[0])
	assert.ErrorContains(t, err, "the parts have 0 tensors, but should have 1")
}

func TestGenerationConfigHasEveryEndOfATurn(t *testing.T) {
	f, err := Open(gguftest.Llama().With(keys{
		"tokenizer.ggml.eos_token_id": uint32(1), "general.sampling.temp": float32(0.6), "general.sampling.top_k": int32(20),
		"general.sampling.top_p": float32(0.95), "general.sampling.penalty_repeat": float32(1.05),
	}).Write(t))
	require.NoError(t, err)
	got, err := f.GenerationConfig()
	require.NoError(t, err)
	assert.JSONEq(t, `{"eos_token_id": [1, 3], "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}`, string(got))
}

func FuzzHeader(f *testing.F) {
	f.Add(withTensor("blk.0.ffn_gate_up_exps.weight", Q40, 2, 2, 32).Bytes())
	for _, a := range architectures() {
		file := withTensor("blk.0.attn_q.weight", F32, 4, 1)
		file.Tensors[0].Shape = []uint64{4, 1}
		file = file.With(keys{"general.architecture": a.name})
		for _, key := range []string{"block_count", "context_length", "embedding_length", "attention.head_count", "expert_count", "rope.dimension_count"} {
			delete(file.Keys, "llama."+key)
			file.Keys[a.name+"."+key] = uint32(2)
		}
		f.Add(file.Bytes())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		file, err := Read(filepath.Join(os.DevNull, "absent"), func(string) (*Header, error) { return ReadHeader(bytes.NewReader(data), int64(len(data))) })
		if err != nil {
			return
		}
		_ = describe(file, nil)
		weights, err := file.Weights()
		for _, w := range weights {
			elements := 1
			for _, n := range w.Shape {
				elements *= n
			}
			block, size := w.Type.Block()
			require.True(t, 0 < w.Start && w.End <= int64(len(data)) && w.End-w.Start == int64(elements/block*size), "%+v", w)
			if err == nil {
				require.Less(t, w.StoredRow(w.Shape[0]-1), w.Shape[0])
			}
		}
	})
}
