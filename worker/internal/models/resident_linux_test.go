package models

import (
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin/device"
)

// residentKiB returns how much of a file is in the process's memory, or -1 if
// it is not mapped.
func residentKiB(t testing.TB, path string) int {
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	match := regexp.MustCompile(regexp.QuoteMeta(path) + `\n(?s:.*?)Rss: +(\d+)`).FindSubmatch(maps)
	if match == nil {
		return -1
	}
	kib, err := strconv.Atoi(string(match[1]))
	require.NoError(t, err)
	return kib
}

// watchingDevice measures a file once every weight has been handed over.
type watchingDevice struct {
	*naiveDevice
	measure func()
}

func (d watchingDevice) NewTensor(rows, cols int) (device.Tensor, error) {
	d.measure() // The buffers come last.
	return d.naiveDevice.NewTensor(rows, cols)
}

func TestLoadedWeightsAreNotResidentTwice(t *testing.T) {
	// Far larger than what the kernel maps around one page fault.
	const vocab, hidden, matrixKiB = 65536, 64, 65536 * 64 * 2 / 1024
	m := fixture.Load(t, "qwen2")
	m.SetConfig(t, object{"vocab_size": vocab})
	m.EditTensors(t, func(w tensors) {
		w[embeddingWeight] = fixture.Tensor{DType: "BF16", Shape: []uint64{vocab, hidden}, Data: make([]byte, matrixKiB*1024)}
	})
	path := m.Path("model.safetensors")
	spec, err := inspect(m.Dir)
	require.NoError(t, err)
	assert.Equal(t, -1, residentKiB(t, path), "after Inspect")

	resident := -1
	_, err = spec.Load(watchingDevice{&naiveDevice{t: t}, func() { resident = residentKiB(t, path) }}, 0, idle(spec), testLimits)
	require.NoError(t, err)
	assert.GreaterOrEqual(t, resident, 0)
	assert.Less(t, resident, matrixKiB/2)
	assert.Equal(t, -1, residentKiB(t, path), "after Load")
}
