package program

import (
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Tower is a loaded vision tower. Its methods call stage for an index tensor that counts
// from 0 to n-1.
type Tower interface {
	// MaxPatches bounds n.
	MaxPatches() int
	// Encode waits for the tower's results on an image. Each has a row for each of its tokens.
	Encode(image *plugin.Image, stage func(n int) device.Tensor) ([][]float32, error)
	// RunLargest enqueues the largest image, for a [device.Profiler].
	RunLargest(stage func(n int) device.Tensor)
}

// ImageRows places some of an image's tokens in a step.
type ImageRows struct {
	// The step's Rows rows from Row on are the image's tokens from First on.
	Row, Rows, First int
	// Features is the result of [Tower.Encode].
	Features [][]float32
}

// Adapters is a loaded model's slots for LoRA adapters.
type Adapters interface {
	// Read checks an adapter against the model. The result points into its files.
	Read(files plugin.Adapter) (Adapter, error)
	// Set puts an adapter in a slot, between steps.
	Set(slot int, a Adapter) error
	// Choose is [device.LoRA.ChooseSlots].
	Choose(slots []int32)
}

// Adapter holds the whole update of each part of each linear layer.
type Adapter [][]device.LowRankPart
