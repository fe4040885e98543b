package roofline

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestReadBandwidthNeedsAThread(t *testing.T) {
	_, err := ReadBandwidth(0)
	assert.EqualError(t, err, "cannot measure with 0 threads")
}

func BenchmarkLimits(b *testing.B) {
	for b.Loop() {
		bandwidth, err := ReadBandwidth(runtime.GOMAXPROCS(0))
		require.NoError(b, err)
		b.ReportMetric(bandwidth/1e9, "GB/s")
		b.ReportMetric(PeakFLOPS(runtime.GOMAXPROCS(0))/1e9, "GFLOP/s")
	}
}
