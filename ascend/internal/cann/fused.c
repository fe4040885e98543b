//go:build linux && cgo

#include "call.h"

cann_result cann_static_norm_quant(const cann_stream *s, cann_norm_quant n, cann_tensor scales,
                                   cann_tensor zero_points) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnAddRmsNormQuant, tensor(c, n.x1), tensor(c, n.x2), tensor(c, n.gamma),
             tensor(c, scales), NULL, tensor(c, zero_points), NULL, /* axis */ -1, n.eps,
             /* divide */ true, tensor(c, n.out), tensor(c, n.unused), tensor(c, n.sum));
}

cann_result cann_dynamic_norm_quant(const cann_stream *s, cann_norm_quant n, cann_tensor scales,
                                    cann_tensor unused_scales) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnAddRmsNormDynamicQuant, tensor(c, n.x1), tensor(c, n.x2), tensor(c, n.gamma),
             /* smoothing */ NULL, NULL, n.eps, tensor(c, n.out), tensor(c, n.unused),
             tensor(c, n.sum), tensor(c, scales), tensor(c, unused_scales));
}

cann_result cann_write_cache(const cann_stream *s, cann_tensor keys, cann_tensor values,
                             cann_tensor slots, cann_tensor k, cann_tensor v) {
  call *c = &(call){.stream = s};
  // This mode ignores them, but torch_npu passes them, so null lists may not be safe.
  const int64_t strides[] = {1, 1}, offsets[] = {0, 0};
  return RUN(c, aclnnScatterPaKvCache, tensor(c, k), tensor(c, keys), tensor(c, slots),
             tensor(c, v), tensor(c, values), /* compression */ NULL, NULL, NULL, "Norm", "None",
             int_array(c, strides, 2), int_array(c, offsets, 2));
}
