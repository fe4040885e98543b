// Package model holds the architectures that Belay runs, written once against
// package device's operators. [Inspect] checks a checkpoint without a device,
// and [Spec.Load] puts it on one.
package model

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Config is what the rest of the worker needs to know of a model.
type Config struct {
	// Architecture is one of [Architectures].
	Architecture string
	// DType is the type that most of the weights are stored in.
	DType plugin.DType

	VocabSize, HiddenSize, MLPSize, Layers, Heads, KVHeads, HeadSize int

	// Scale multiplies q·k before the softmax.
	Scale float32
	// MaxPositions is the context length that config.json allows, with linear
	// and yarn scaling counted as vLLM counts them.
	MaxPositions int
	// SlidingWindow is 0 if no layer has one in effect. Otherwise the model is
	// right only for a context that fits in it.
	SlidingWindow int
	// Parameters counts the elements that will be loaded, a tied head once.
	Parameters int64
	// Quantization is [ModelSlim] or empty, and Int8Parameters counts the
	// Parameters that it stored in a byte.
	Quantization   string
	Int8Parameters int64
}

// Limits size a model's buffers.
type Limits struct {
	// MaxTokens bounds a batch, MaxLogitsRows the rows of one call of Gather or
	// Logits, and MaxPositions the length of a request.
	MaxTokens, MaxLogitsRows, MaxPositions int
}

// Batch is the input of one run of a model.
type Batch struct {
	// Tokens and Positions are index tensors, with a row per token.
	Tokens, Positions device.Tensor
	Attention         attention.Backend
	// Caches has an entry per layer, or is nil while profiling.
	Caches   []attention.Cache
	Metadata attention.Metadata
	// Keep, unless it has no rows, lists the only tokens whose hidden states are
	// wanted. The others need not go through the last MLP.
	Keep device.Tensor
}

// Model is a loaded model. Its methods only enqueue, and allocate nothing. Each
// returns a view of a buffer of its own, which its next call overwrites.
type Model interface {
	// Forward returns the hidden states after the final norm: a row per token,
	// or per entry of [Batch.Keep].
	Forward(b Batch) device.Tensor
	// Gather returns the listed rows of hidden: at most [Limits.MaxLogitsRows].
	Gather(hidden, rows device.Tensor) device.Tensor
	// Logits returns the logits of at most [Limits.MaxLogitsRows] hidden
	// states: Gather's result, or a slice of Forward's.
	Logits(hidden device.Tensor) device.Tensor
}
