// Package device is the operator interface that a vendor implements. A model is
// written once against it, and runs on every platform. [Device] is required. The
// other interfaces are optional, and are found on the device's type.
package device

import "github.com/belay-engine/belay/plugin"

// Device holds tensors and computes on them. One goroutine makes every call.
type Device interface {
	Allocator
	Operators

	// Sync waits for the work enqueued so far, and returns the first error
	// since the last wait.
	Sync() error

	// Read waits as Sync does, and returns t's elements row by row. The result
	// may be t's own memory, and the caller may overwrite it. It is valid until
	// the next call of Read or of an operator.
	Read(t Tensor) ([]float32, error)

	// Close frees everything that was made on the device.
	Close() error
}

// Allocator makes the tensors and weights of a model, all before its first step.
// They live until the device is closed.
type Allocator interface {
	// NewTensor returns a tensor of undefined contents, in the floating-point
	// type that the device keeps activations in.
	NewTensor(rows, cols int) (Tensor, error)

	// Upload returns a copy of a, in that same type.
	Upload(a Array) (Tensor, error)

	// NewLinear copies the weights of a linear layer into whatever type and
	// layout suit the device.
	NewLinear(spec LinearSpec) (Linear, error)

	// Memory reports the device's memory at the time of the call.
	Memory() (Memory, error)
}

// Operators enqueue work and need not wait for it: an error surfaces at the
// next Sync or Read. Results come first among the arguments, and never overlap
// an input. Index tensors have one column, and come from the batch adapter.
type Operators interface {
	// Embed sets row i of out to row tokens[i] of the table's weight.
	Embed(out Tensor, table Linear, tokens Tensor)

	// Linear computes x·Wᵀ + b. If w was made with Split, out has one tensor
	// per part; otherwise it has one, with the parts' results side by side.
	Linear(out []Tensor, x Tensor, w Linear)

	// RMSNorm divides each row of x by sqrt(mean(row²) + eps), and multiplies
	// it by weight, which is one row.
	RMSNorm(out, x, weight Tensor, eps float32)

	// AddRMSNorm sets sum to x + residual, and out to the RMSNorm of sum.
	AddRMSNorm(out, sum, x, residual, weight Tensor, eps float32)

	// RoPE rotates each head in row i of q and k by row positions[i] of table,
	// which holds headSize/2 cosines and then as many sines. Element j of a
	// head pairs with element j + headSize/2.
	RoPE(qOut, kOut, q, k, positions, table Tensor)

	// SwiGLU sets each row of out to silu(gate)·up, where the row of x holds
	// gate and then up.
	SwiGLU(out, x Tensor)

	// Gather sets row i of out to row rows[i] of x.
	Gather(out, x, rows Tensor)
}

// Profiler is a [Device] whose operators need scratch memory that only a run
// reveals.
type Profiler interface {
	// Profile calls run, which enqueues the largest steps that can occur, on
	// dummy inputs and without a KV cache. Nothing reads their results, so the
	// device may size its scratch memory without computing them. Afterwards
	// that memory counts in [Memory.Used], and no step needs more.
	Profile(run func() error) error
}

// Linear is a device's own handle on the weights of a linear layer.
type Linear any

// LinearSpec describes a linear layer, or several that read the same input.
type LinearSpec struct {
	// Parts holds the weight matrices, which all have the same number of columns.
	Parts []LinearPart
	// Split gives each part's result a tensor of its own.
	Split bool
	// Embedding is true if the layer will be passed to Embed. It then has one part.
	Embedding bool
	// Head is true for the output head, whose result is the logits.
	Head bool
	// Vocab is set if the layer is one [Rank]'s shard of an embedding. Embed must
	// then write a row of zeros for a token outside the shard.
	Vocab VocabShard
}

// LinearPart is one weight matrix of a [LinearSpec].
type LinearPart struct {
	// Name is the layer's name in the checkpoint.
	Name string
	// Weight has a row per output and a column per input.
	Weight Array
	// Int8, if not nil, takes the place of Weight. Only a [W8A8] device gets one.
	Int8 *Int8Weight
	// Quantized, if not nil, takes the place of Weight. Only a [WeightOnly] device gets
	// one, and only in a layer that it has agreed to take.
	Quantized *QuantizedWeight
	// Bias is one row with a column per output. Without a bias its Data is empty.
	Bias Array
}

// Memory describes a device's memory, in bytes.
type Memory struct {
	// Total is the amount that [plugin.Config.MemoryUtilization] is a share of.
	Total int64
	// FreeAtOpen is what others had left free when the device was opened.
	FreeAtOpen int64
	// Used is what this process has taken since.
	Used int64
	// DefaultKV, if positive, is the size of the KV pool when no setting chooses
	// one. The pool grows if the longest request needs more, and shrinks if less
	// is available. Set it for memory that is shared with other programs.
	DefaultKV int64
	// Weights, if positive, is the part of Used that linear layers, experts and the
	// embedding take. It is only logged.
	Weights int64
}

// Tensor is a row-major matrix in a device's memory. It is a view:
// copying, slicing and reshaping it move no data.
type Tensor struct {
	// Storage is the device's own handle on the allocation.
	Storage any
	// Offset counts the elements of the allocation before the first row.
	Offset     int
	Rows, Cols int
	DType      plugin.DType
	// Stride is zero if the tensor is dense. Otherwise it counts the elements from the
	// start of one row to the next. Only a [Joiner] gets such a tensor.
	Stride int
}

// Len returns the number of elements.
func (t Tensor) Len() int { return t.Rows * t.Cols }

// Slice returns rows from to to-1.
func (t Tensor) Slice(from, to int) Tensor {
	t.Offset += from * max(t.Cols, t.Stride)
	t.Rows = to - from
	return t
}

// Columns returns n columns, from first on.
func (t Tensor) Columns(first, n int) Tensor {
	t.Offset, t.Cols, t.Stride = t.Offset+first, n, max(t.Cols, t.Stride)
	return t
}

// Reshape returns the elements of a dense tensor in rows of cols, which must divide Len.
func (t Tensor) Reshape(cols int) Tensor {
	t.Rows, t.Cols = t.Len()/cols, cols
	return t
}
