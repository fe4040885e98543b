//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

// NormQuant holds the arguments of AddRMSNorm, for a result in int8.
type NormQuant struct {
	// Out is an int8 [T,H]. The operators insist on Unused, which is for a second result.
	Out, Unused        Tensor
	Sum, X1, X2, Gamma Tensor
	Eps                float64
}

func (n *NormQuant) c() C.cann_norm_quant {
	return C.cann_norm_quant{out: n.Out.c, unused: n.Unused.c, sum: n.Sum.c, x1: n.X1.c, x2: n.X2.c, gamma: n.Gamma.c, eps: C.double(n.Eps)}
}

// StaticNormQuant is AddRMSNorm and then Quantize, with Unused like Out. scales and
// zeroPoints are [H]: both bfloat16 for bfloat16, or else float32 and int32.
func (s *Stream) StaticNormQuant(n NormQuant, scales, zeroPoints Tensor) {
	s.launch("aclnnAddRmsNormQuant", func() C.cann_result { return C.cann_static_norm_quant(s.c, n.c(), scales.c, zeroPoints.c) })
}

// DynamicNormQuant is AddRMSNorm and then DynamicQuant. Unused is an int8 [1], and
// unusedScales is like scales.
func (s *Stream) DynamicNormQuant(n NormQuant, scales, unusedScales Tensor) {
	s.launch("aclnnAddRmsNormDynamicQuant", func() C.cann_result { return C.cann_dynamic_norm_quant(s.c, n.c(), scales.c, unusedScales.c) })
}

// WriteCache writes k and v [T,heads,D] to keys and values [blocks,block size,heads,D] at
// slots [T], which are in range and all different.
func (s *Stream) WriteCache(keys, values, slots, k, v Tensor) {
	s.launch("aclnnScatterPaKvCache", func() C.cann_result { return C.cann_write_cache(s.c, keys.c, values.c, slots.c, k.c, v.c) })
}
