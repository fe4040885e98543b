//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

// ArgMax sets out [T] to the index of the largest element in each row of x [T,N].
func (s *Stream) ArgMax(out, x Tensor) {
	s.launch("aclnnArgMax", func() C.cann_result { return C.cann_arg_max(s.c, out.c, x.c) })
}

// TopK sets values [T,K] to the largest elements in each row of x [T,N], and
// indices, an int64 [T,K], to their places.
func (s *Stream) TopK(values, indices, x Tensor) {
	s.launch("aclnnTopk", func() C.cann_result { return C.cann_top_k(s.c, values.c, indices.c, x.c) })
}

// LogSumExp sets out [T] to the logarithm of the sum of exp(x) over each row of x [T,N].
func (s *Stream) LogSumExp(out, x Tensor) {
	s.launch("aclnnLogSumExp", func() C.cann_result { return C.cann_log_sum_exp(s.c, out.c, x.c) })
}

// Sum sets out [T] to the sum of each row of x [T,N], which it first converts to out's type.
func (s *Stream) Sum(out, x Tensor) {
	s.launch("aclnnReduceSum", func() C.cann_result { return C.cann_sum(s.c, out.c, x.c) })
}

// Max sets out [T] to the largest element in each row of x [T,N].
func (s *Stream) Max(out, x Tensor) {
	s.launch("aclnnAmax", func() C.cann_result { return C.cann_max(s.c, out.c, x.c) })
}

// Bar sets x to -Inf wherever mask, of type Bool, is true.
func (s *Stream) Bar(x, mask Tensor) {
	s.launch("aclnnInplaceMaskedFillScalar", func() C.cann_result { return C.cann_bar(s.c, x.c, mask.c) })
}

// Div sets out to a divided by b.
func (s *Stream) Div(out, a, b Tensor) {
	s.launch("aclnnDiv", func() C.cann_result { return C.cann_div(s.c, out.c, a.c, b.c) })
}

// Where sets out to a where condition, of type Bool, is true, and elsewhere to b.
func (s *Stream) Where(out, condition, a, b Tensor) {
	s.launch("aclnnSWhere", func() C.cann_result { return C.cann_where(s.c, out.c, condition.c, a.c, b.c) })
}
