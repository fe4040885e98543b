package main

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// adapter is the [worker.BatchAdapter]. A real one allocates device buffers for the
// shape, and copies each step's arrays into them, slots and block table included.
type adapter struct{}

func newAdapter(*dev, attention.Backend, worker.BatchShape) (worker.BatchAdapter, error) {
	return adapter{}, nil
}

func (adapter) Stage(in *worker.Inputs) worker.Staged {
	return worker.Staged{Tokens: column(in.Tokens), Positions: column(in.Attention.Positions), LogitsIndices: column(in.LogitsIndices)}
}

func column(ids []int32) device.Tensor {
	return device.Tensor{Storage: ids, Rows: len(ids), Cols: 1, DType: plugin.Int32}
}
