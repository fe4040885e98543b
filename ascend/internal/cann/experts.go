//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

// The limits of the operators for a mixture of experts. Below, a layer has E experts
// and chooses K for each of T tokens, and the device holds G of them.
const (
	// MaxExperts bounds the E of Permute, and MaxTopK the K of Unpermute.
	MaxExperts = 10240
	MaxTopK    = 512

	// SigmoidGating and SoftmaxGroupGating take groups of MinGroupSize experts or more. They
	// pad each to a multiple of GroupAlignment, after which MaxGroupedExperts bounds E.
	MinGroupSize      = 3
	GroupAlignment    = 32
	MaxGroupedExperts = 2048

	// MaxHeldExperts bounds the G of GroupedMatmul, and MaxGroupedWidth the last
	// dimension of its rows and weights.
	MaxHeldExperts  = 1024
	MaxGroupedWidth = 65535

	// With int4 weights, GroupedMatmul's inputs are a multiple of Int4InputAlignment
	// and at most MaxInt4Inputs, and its outputs are a multiple of Int4PerInt32.
	Int4InputAlignment = 64
	MaxInt4Inputs      = 18432
	Int4PerInt32       = 8
)

// Gating holds the arguments of the operators that choose each token's experts.
type Gating struct {
	// Logits is the input, a float32 [T,E].
	Logits Tensor
	// Experts, an int32 [T,K], and Weights, a float32 [T,K], are the results.
	Experts, Weights Tensor
	// Scores is room for a float32 [T,E], whose contents are undefined afterwards.
	Scores Tensor
}

func (g *Gating) c() C.cann_gating {
	return C.cann_gating{logits: g.Logits.c, experts: g.Experts.c, weights: g.Weights.c, scores: g.Scores.c}
}

// SoftmaxGating chooses the experts with the highest logits. Their weights are the
// softmax over all experts, or with normalize over the chosen ones.
func (s *Stream) SoftmaxGating(g Gating, normalize bool) {
	s.launch("aclnnMoeGatingTopKSoftmaxV2", func() C.cann_result {
		return C.cann_softmax_gating(s.c, g.c(), C.bool(normalize))
	})
}

// SigmoidGating chooses by sigmoid(logit) + bias, from the topGroups groups whose best
// two have the highest sum. The bias is a float32 [E], or zero for none. A weight is
// scale·sigmoid(logit)/(eps + the sum of the chosen sigmoids), computed in float32.
func (s *Stream) SigmoidGating(g Gating, bias Tensor, groups, topGroups int, scale, eps float64) {
	s.launch("aclnnMoeGatingTopK", func() C.cann_result {
		return C.cann_group_gating(s.c, g.c(), true, bias.c, C.int64_t(groups), C.int64_t(topGroups), C.double(scale), C.double(eps))
	})
}

// SoftmaxGroupGating chooses by the softmax over all experts, from the topGroups groups
// whose best is the highest. A weight is scale times that softmax.
func (s *Stream) SoftmaxGroupGating(g Gating, groups, topGroups int, scale float64) {
	s.launch("aclnnMoeGatingTopK", func() C.cann_result {
		return C.cann_group_gating(s.c, g.c(), false, C.cann_tensor{}, C.int64_t(groups), C.int64_t(topGroups), C.double(scale), 0)
	})
}

// GroupedRows is a matrix with a run of rows for each expert that the device holds.
type GroupedRows struct {
	// Rows is [T·K,N]. Those after the last run are undefined.
	Rows Tensor
	// Scales, a float32 [T·K], dequantizes Rows if that is int8.
	Scales Tensor
	// Counts, an int64 [G], holds the runs' lengths.
	Counts Tensor
}

func (r *GroupedRows) c() C.cann_grouped_rows {
	return C.cann_grouped_rows{rows: r.Rows.c, scales: r.Scales.c, counts: r.Counts.c}
}

// Permute copies each row of x [T,N] to the runs of its experts [T,K], as DynamicQuant
// would if out is int8. The runs are for the G experts from first, of total. rowOf, an
// int32 [T·K], gets each choice's row in out, or -1 if its expert has no run.
func (s *Stream) Permute(out GroupedRows, rowOf, x, experts Tensor, first, total int) {
	s.launch("aclnnMoeInitRoutingV3", func() C.cann_result {
		return C.cann_permute(s.c, out.c(), rowOf.c, x.c, experts.c, C.int64_t(first), C.int64_t(total))
	})
}

// GroupedWeights is a matrix for each of G experts, from I inputs to N outputs.
//
//	Form   Values                     Scales                               Bias
//	float  [G,N,I], in the type of x  none                                 none, or [G,N]: float16
//	                                                                       for float16, else float32
//	int8   int8 [G,N,I]               [G,N]: bfloat16 for a bfloat16 out,  none
//	                                  else float32
//	int4   int32 [G,I,N/8], with the  uint64 [G,1,N], with a float32 in    float32 [G,N]
//	       first in the lowest bits   the low half
//
// The int4 kernel subtracts 8 from each input, so its Bias must be 8 times the sum of
// an output's weights, times its scale.
//
// With Offsets, each matrix is a [WeightOnly] instead, and multiplies floats. Its Scales and
// Offsets are [G,N], or for int4 [G,groups,N], and then the Offsets must be zeros.
type GroupedWeights struct{ Values, Scales, Offsets, Bias Tensor }

// GroupedMatmul sets each run of out [T·K,N] to that run of x times its expert's
// matrix. It leaves the rows after the last run as they are. Integer weights without
// Offsets take int8 rows.
func (s *Stream) GroupedMatmul(out Tensor, x GroupedRows, w GroupedWeights) {
	s.launch("aclnnGroupedMatmulV5", func() C.cann_result {
		return C.cann_grouped_matmul(s.c, out.c, x.c(), w.Values.c, w.Scales.c, w.Offsets.c, w.Bias.c)
	})
}

// ClippedSwiGLU sets out [T·K,N] to g·sigmoid(alpha·g)·(u+1). There g is the left half of
// x, cut off above limit, and u is the right half, cut off at ±limit. It reads and
// writes only the rows in the runs of counts.
func (s *Stream) ClippedSwiGLU(out, x, counts Tensor, alpha, limit float32) {
	s.launch("aclnnClippedSwiglu", func() C.cann_result {
		return C.cann_clipped_swiglu(s.c, out.c, x.c, counts.c, C.double(alpha), C.double(limit))
	})
}

// Unpermute sets each row of out [T,N] to the sum of the token's rows [T·K,N], times
// their weights [T,K]. rowOf is Permute's, but may not hold -1.
func (s *Stream) Unpermute(out, rows, rowOf, weights Tensor) {
	s.launch("aclnnMoeTokenUnpermute", func() C.cann_result { return C.cann_unpermute(s.c, out.c, rows.c, rowOf.c, weights.c) })
}
