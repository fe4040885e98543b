package cpu

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// adapter stages nothing: its index tensors point at the runner's own slices.
type adapter struct{ tokens, positions, logitsIndices []int32 }

func newAdapter(*dev, attention.Backend, worker.BatchShape) (worker.BatchAdapter, error) {
	return &adapter{}, nil
}

func (a *adapter) Stage(in *worker.Inputs) worker.Staged {
	*a = adapter{in.Tokens, in.Attention.Positions, in.LogitsIndices}
	return worker.Staged{
		Tokens:        indexTensor(&a.tokens),
		Positions:     indexTensor(&a.positions),
		LogitsIndices: indexTensor(&a.logitsIndices),
	}
}

// indexTensor takes a pointer because a slice would be copied to the heap.
func indexTensor(s *[]int32) device.Tensor {
	return device.Tensor{Storage: s, Rows: len(*s), Cols: 1, DType: plugin.Int32}
}

func indices(t device.Tensor) []int32 { return (*t.Storage.(*[]int32))[t.Offset:][:t.Rows] }
