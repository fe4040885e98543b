package roofline

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/internal/machine"
)

func TestReadBandwidthNeedsAThread(t *testing.T) {
	_, err := ReadBandwidth(0)
	assert.EqualError(t, err, "cannot measure with 0 threads")
}

func TestReadBandwidthKeepsWithinTheAvailableMemory(t *testing.T) {
	_, err := readBandwidth(1, machine.Machine{Available: 200 << 20})
	assert.EqualError(t, err, "measuring memory bandwidth needs 256 MiB of free memory, but there are 200")
}

func BenchmarkLimits(b *testing.B) {
	for b.Loop() {
		bandwidth, err := ReadBandwidth(runtime.GOMAXPROCS(0))
		require.NoError(b, err)
		b.ReportMetric(bandwidth/1e9, "GB/s")
		b.ReportMetric(PeakFLOPS(runtime.GOMAXPROCS(0))/1e9, "GFLOP/s")
	}
}
