package checkpoint

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

type files = map[string]string

const (
	lfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
	// The numbers 1 and -2.
	bf16Pair = "\x80\x3f\x00\xc0"
	f16Pair  = "\x00\x3c\x00\xc0"
	f32Pair  = "\x00\x00\x80\x3f\x00\x00\x00\xc0"
)

func safetensorsFile(header, data string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + data
}

// pairFile returns a file of 67 bytes, with one tensor whose name is a letter.
func pairFile(name string) string {
	return safetensorsFile(`{"`+name+`":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}`, bf16Pair)
}

func folder(t *testing.T, contents files) string {
	dir := t.TempDir()
	for name, data := range contents {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(data), 0o644))
	}
	return dir
}

func mustOpen(t *testing.T, dir string) *Weights {
	w, err := Open(dir)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, w.Close()) })
	return w
}

func TestShardsMayBeLinksAsInTheHubCache(t *testing.T) {
	dir := folder(t, files{indexFile: `{"weight_map":{"a":"1","b":"2"}}`, "1": pairFile("a")})
	require.NoError(t, os.Symlink(filepath.Join(folder(t, files{"blob": pairFile("b")}), "blob"), filepath.Join(dir, "2")))
	w := mustOpen(t, dir)
	assert.Equal(t, []string{"a", "b"}, w.Names())

	b, _ := w.Tensor("b")
	array, err := b.Array(2)
	require.NoError(t, err)
	b.Release()
	assert.Equal(t, plugin.BFloat16, array.DType)
	assert.Equal(t, []float32{1, -2}, array.Float32s())
	_, err = b.Array(1, 2)
	assert.ErrorContains(t, err, `tensor "b" has shape [2], but config.json implies [1 2]`)
}

func TestAConvolutionHasARowPerChannel(t *testing.T) {
	header := `{"conv":{"dtype":"BF16","shape":[3,1,2],"data_offsets":[0,12]}}`
	w := mustOpen(t, folder(t, files{singleFile: safetensorsFile(header, "aabbccddeeff")}))
	a, err := w.Floats("conv", 3, 1, 2)
	require.NoError(t, err)
	assert.Equal(t, [2]int{3, 2}, [2]int{a.Rows, a.Cols})
	assert.Equal(t, "ccdd", string(a.Slice(1, 2).Data))
}

func TestTensorsAreComparedByValue(t *testing.T) {
	w := mustOpen(t, folder(t, files{singleFile: safetensorsFile(`{
		"bf16":    {"dtype":"BF16","shape":[2],  "data_offsets":[0,4]},
		"f16":     {"dtype":"F16", "shape":[2],  "data_offsets":[4,8]},
		"f32":     {"dtype":"F32", "shape":[2],  "data_offsets":[8,16]},
		"shape":   {"dtype":"BF16","shape":[1,2],"data_offsets":[16,20]},
		"bits":    {"dtype":"F16", "shape":[2],  "data_offsets":[20,24]},
		"integer": {"dtype":"I16", "shape":[2],  "data_offsets":[24,28]}}`,
		bf16Pair+f16Pair+f32Pair+strings.Repeat(bf16Pair, 3))}))
	pair, _ := w.Tensor("bf16")
	for name, want := range map[string]bool{"bf16": true, "f16": true, "f32": true, "shape": false, "bits": false, "integer": false} {
		other, _ := w.Tensor(name)
		assert.Equal(t, want, pair.Equal(other), name)
	}
}

func TestBadWeightsGetOneLineWithFileAndCause(t *testing.T) {
	good := pairFile("a")
	single := func(data string) files { return files{singleFile: data} }
	for want, contents := range map[string]files{
		"model.safetensors: file does not exist":                   {},
		"model.safetensors: not a regular file":                    {singleFile + "/x": ""},
		"model.safetensors: the file is empty":                     single(""),
		"model.safetensors: truncated at 5 bytes":                  single(good[:5]),
		"model.safetensors: truncated at 20 bytes":                 single(good[:20]),
		"model.safetensors: truncated: it has 66 of 67 bytes":      single(good[:66]),
		"it has 68 bytes, but its header accounts for 67":          single(good + "x"),
		"model.safetensors: a git-lfs pointer":                     single(lfsPointer),
		"model.safetensors: a GGUF file is a checkpoint by itself": single("GGUF\x03\x00\x00\x00\x00\x00"),
		`not a safetensors file: it begins with "<html>\n<body>"`:  single("<html>\n<body>"),
		"model.safetensors: corrupt safetensors header":            single(strings.Replace(good, "[2]", "[3]", 1)),

		"q4.gguf: a GGUF file is a checkpoint by itself": {"q4.gguf": "GGUF"},
		"pytorch_model.bin: pickled PyTorch weights":     {"pytorch_model.bin": "x"},
		"index.json: file does not exist, and shard":     {"model-00001-of-00002.safetensors": good},
		"index.json: not valid JSON":                     {indexFile: `{"weight`},
		"index.json: weight_map lists no tensor":         {indexFile: `{}`},
		`shard "../x" is outside the model's folder`:     {indexFile: `{"weight_map":{"a":"../x"}}`},
		`shard "/x" is outside the model's folder`:       {indexFile: `{"weight_map":{"a":"/x"}}`},
		"two: no such file":                              {indexFile: `{"weight_map":{"a":"one","b":"two"}}`, "one": good},
		`one: tensor "b" is missing`:                     {indexFile: `{"weight_map":{"a":"one","b":"one"}}`, "one": good},
		`two: tensor "a" is also in one`:                 {indexFile: `{"weight_map":{"a":"one","b":"two"}}`, "one": good, "two": good},
	} {
		dir := folder(t, contents)
		_, err := Open(dir)
		if assert.ErrorContains(t, err, want) {
			assert.True(t, strings.HasPrefix(err.Error(), dir), err)
			assert.NotContains(t, err.Error(), "\n")
		}
	}
}

func TestEveryTruncationIsNamed(t *testing.T) {
	good := pairFile("a")
	for n := 1; n < len(good); n++ {
		_, err := Open(folder(t, files{singleFile: good[:n]}))
		assert.ErrorContains(t, err, "truncated", n)
	}
}

func TestBadFolderGetsItsRealCause(t *testing.T) {
	for _, c := range []struct {
		contents   files
		path, want string
	}{
		{nil, "absent", "absent: no such file"},
		{nil, "", "config.json: no such file"},
		{files{"q4.gguf": "GGUF"}, "", "q4.gguf: a GGUF file is a checkpoint by itself"},
		{files{"q4.gguf": "GGUF"}, "q4.gguf", "q4.gguf: the file is truncated"},
		{files{singleFile: "x"}, singleFile, "model.safetensors: the file is truncated"},
		{files{ConfigFile: lfsPointer}, "", "config.json: a git-lfs pointer"},
	} {
		_, err := ReadConfig(filepath.Join(folder(t, c.contents), c.path))
		assert.ErrorContains(t, err, c.want)
	}
}
