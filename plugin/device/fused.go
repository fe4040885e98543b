package device

// Joiner is a [Device] that computes attention's queries, keys and values in one
// matmul, and reads them where they lie. These inputs may then have a [Tensor.Stride]:
// q and k of RoPE, x of Gather, the gate of SigmoidGate, v of an attention backend, the
// tensor of Read, and x of RMSNorm, each of whose rows may hold several of out's.
type Joiner interface {
	// Joins reports whether the device would rather have a Split layer as one that is
	// not. It is asked just before NewLinear or NewInt8Linear.
	Joins(spec LinearSpec) bool
}

// NormFuser is a [Device] that can normalise a layer's input as it quantizes it.
type NormFuser interface {
	// FuseNorm prepares a layer for AddRMSNormLinear, and reports whether it may be passed there.
	FuseNorm(w Linear) (bool, error)

	// AddRMSNormLinear is AddRMSNorm, and then Linear of its result, which is not kept.
	// The rules of [Operators] apply to it.
	AddRMSNormLinear(out []Tensor, sum, x, residual, weight Tensor, eps float32, w Linear)
}
