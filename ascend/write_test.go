//go:build linux && cgo

package ascend

import (
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// The worker would run in plain Go whatever a Writer lacks.
func TestTheDeviceHasEveryOperatorOfTheFallback(t *testing.T) {
	for method := range reflect.TypeFor[*portable.Fallback]().Methods() {
		_, has := reflect.TypeFor[*dev]().MethodByName(method.Name)
		assert.True(t, has || method.Name == "Err", method.Name)
	}
}

func TestWritesAtEveryAlignmentNeitherWaitNorAllocate(t *testing.T) {
	b := newBench(t, plugin.BFloat16)
	const rows, cols = 64, 75
	want := b.random(rows * cols)
	x := b.upload(cols, want)
	require.NoError(t, b.dev.Profile(func() error {
		b.dev.Write(x.Slice(1, 2), want[cols:2*cols])
		return nil
	}))
	syncs, mallocs := simtest.Counter("syncs"), simtest.Counter("mallocs")
	for row := rows - 1; row > 0; row -= 2 {
		update := want[row*cols:][:cols]
		copy(update, b.random(cols))
		b.dev.Write(x.Slice(row, row+1), update)
	}
	assert.Zero(t, testing.AllocsPerRun(3, func() { b.dev.Write(x.Slice(1, 2), want[cols:2*cols]) }))
	assert.Equal(t, syncs, simtest.Counter("syncs"))
	assert.Equal(t, mallocs, simtest.Counter("mallocs"))
	assert.Equal(t, want, b.read(x))
}

func TestAWriteLargerThanTheOutboxWaitsAndPinsNoMore(t *testing.T) {
	b := newBench(t, plugin.BFloat16)
	const cols = 251 // Whole numbers below it are exact in bfloat16.
	row := make([]float32, cols)
	for i := range row {
		row[i] = float32(i)
	}
	x := b.empty(outboxPages*outboxPage/2/cols+100, cols)
	b.dev.Write(x.Slice(1, x.Rows), slices.Repeat(row, x.Rows-1))
	assert.EqualValues(t, 1, simtest.Counter("syncs"))
	assert.EqualValues(t, outboxPages, simtest.Counter("aclrtMallocHost"))
	// These rows hold the start, the end of a page, the end of the outbox, and the end.
	for _, first := range []int{1, outboxPage/2/cols - 60, x.Rows - 120} {
		assert.Equal(t, slices.Repeat(row, 120), b.read(x.Slice(first, first+120)))
	}
}

func TestAnErrorSurvivesTheWaitOfAFullOutbox(t *testing.T) {
	t.Setenv("BELAY_SIM_FAULT", "sync:1")
	d, err := simPlatform(t).Open(plugin.Config{DType: plugin.Float16, MaxNumSeqs: 1})
	require.NoError(t, err)
	defer func() { _ = d.Close() }() // The device stays faulty.
	x, err := d.NewTensor(1, 8)
	require.NoError(t, err)
	d.outbox.used = outboxPages * outboxPage
	d.Write(x, make([]float32, 8))
	assert.ErrorContains(t, d.stream.Err(), "507015")
}

func TestAGraphCannotHoldAWrite(t *testing.T) {
	d := openSim(t, plugin.Float16)
	d.stream.Capture(func() { d.Write(device.Tensor{}, nil) })
	assert.ErrorContains(t, d.Sync(), "a graph cannot hold a Write")
}
