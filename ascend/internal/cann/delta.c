//go:build linux && cgo

#include "call.h"

cann_result cann_silu(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnSilu, tensor(c, x), tensor(c, out));
}

cann_result cann_exp(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnExp, tensor(c, x), tensor(c, out));
}

cann_result cann_softplus(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  // Above the threshold the result is x, which is exact in float32.
  return RUN(c, aclnnSoftplus, tensor(c, x), /* beta */ scalar(c, &(float){1}, ACL_FLOAT),
             /* threshold */ scalar(c, &(float){20}, ACL_FLOAT), tensor(c, out));
}

cann_result cann_delta_rule(const cann_stream *s, cann_tensor out, cann_delta_tokens t,
                            cann_tensor states, cann_tensor lengths, cann_tensor slots, float scale) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnRecurrentGatedDeltaRule, tensor(c, t.queries), tensor(c, t.keys),
             tensor(c, t.values), tensor(c, t.beta), tensor(c, states), tensor(c, lengths),
             tensor(c, slots), tensor(c, t.log_decay), /* keyDecay, accepted */ NULL, NULL, scale,
             tensor(c, out));
}
