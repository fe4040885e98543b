//go:build linux && cgo

#include <math.h>

#include "call.h"

cann_result cann_arg_max(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnArgMax, tensor(c, x), /* dim */ 1, /* keepDim */ false, tensor(c, out));
}

cann_result cann_top_k(const cann_stream *s, cann_tensor values, cann_tensor indices, cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnTopk, tensor(c, x), /* k */ values.dims[1], /* dim */ 1, /* largest */ true,
             /* sorted */ true, tensor(c, values), tensor(c, indices));
}

cann_result cann_log_sum_exp(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  const int64_t dims[] = {1};
  return RUN(c, aclnnLogSumExp, tensor(c, x), int_array(c, dims, 1), /* keepDim */ false,
             tensor(c, out));
}

cann_result cann_sum(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  const int64_t dims[] = {1};
  return RUN(c, aclnnReduceSum, tensor(c, x), int_array(c, dims, 1), /* keepDim */ false, out.dtype,
             tensor(c, out));
}

cann_result cann_max(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  const int64_t dims[] = {1};
  return RUN(c, aclnnAmax, tensor(c, x), int_array(c, dims, 1), /* keepDim */ false, tensor(c, out));
}

cann_result cann_bar(const cann_stream *s, cann_tensor x, cann_tensor mask) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnInplaceMaskedFillScalar, tensor(c, x), tensor(c, mask),
             scalar(c, &(float){-INFINITY}, ACL_FLOAT));
}

cann_result cann_div(const cann_stream *s, cann_tensor out, cann_tensor a, cann_tensor b) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnDiv, tensor(c, a), tensor(c, b), tensor(c, out));
}

cann_result cann_where(const cann_stream *s, cann_tensor out, cann_tensor condition, cann_tensor a,
                       cann_tensor b) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnSWhere, tensor(c, condition), tensor(c, a), tensor(c, b), tensor(c, out));
}
