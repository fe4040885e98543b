package device

// Writer is a [Device] whose tensors can be filled between operators. With it, the
// worker computes in plain Go any optional operator that the device lacks, and any
// kind of attention. That waits for the device, so steps then run eagerly. Images too
// reach a device this way.
type Writer interface {
	// Write sets t's elements, row by row, after the work enqueued so far and
	// before any that follows. values is valid only during the call. An error
	// surfaces at the next Sync or Read. It is never captured in a graph.
	Write(t Tensor, values []float32)
}

// Elementwise is a [Device] with the small operators that some models put between
// their layers. The rules of [Operators] apply to them.
type Elementwise interface {
	// Combine sets out to a·x + b·y. If y has no rows, it sets out to a·x.
	Combine(out, x, y Tensor, a, b float32)

	// SigmoidGate sets out to x·sigmoid(gate). gate has the shape of x, or one
	// column, whose value then serves the whole row.
	SigmoidGate(out, x, gate Tensor)

	// SliceColumns sets out to the out.Cols columns of x that start at first.
	SliceColumns(out, x Tensor, first int)
}

// Activations is a [Device] with the activations and the norm that some models have
// in place of SwiGLU and RMSNorm. The rules of [Operators] apply to them.
type Activations interface {
	// GeGLU is [Operators.SwiGLU] with GELU, in its tanh approximation, for SiLU.
	GeGLU(out, x Tensor)

	// SiLUGate sets out to x·silu(gate). All three have the same shape.
	SiLUGate(out, x, gate Tensor)

	// LayerNorm takes the mean off each row of x, and divides it by
	// sqrt(variance + eps). It then multiplies it by weight and adds bias, which are
	// one row each.
	LayerNorm(out, x, weight, bias Tensor, eps float32)
}
