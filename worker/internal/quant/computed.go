package quant

import (
	"runtime"
	"sync"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// computedMatrix returns a floating-point layer whose weights fill writes at each Read.
// Nothing keeps them, so they take memory only until the device has its copy.
func computedMatrix(part device.LinearPart, dtype plugin.DType, rows, cols int, fill func(device.Array)) Matrix {
	return Matrix{DType: dtype, HasBias: part.Bias.Data != nil, Read: func() device.LinearPart {
		whole := part
		whole.Weight = device.Array{DType: dtype, Rows: rows, Cols: cols, Data: make([]byte, rows*cols*dtype.Size())}
		fill(whole.Weight)
		return whole
	}}
}

// inParallel runs tasks 0 to n-1, which have so many weights in all, on as many
// goroutines as they are worth.
func inParallel(n, weights int, task func(i int)) {
	const leastWeights = 1 << 16
	threads := min(runtime.GOMAXPROCS(0), n, ceilDiv(weights, leastWeights))
	var group sync.WaitGroup
	for thread := range threads {
		group.Go(func() {
			for i := thread * n / threads; i < (thread+1)*n/threads; i++ {
				task(i)
			}
		})
	}
	group.Wait()
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
