//go:build linux && cgo

#include "call.h"

enum {
  BEST = 0,             // groupSelectMode
  SUM_OF_BEST_TWO = 1,  // groupSelectMode
  SOFTMAX = 0,          // normType
  SIGMOID = 1,          // normType
  DROPLESS = 0,         // dropPadMode
  COUNTS = 1,           // countType and groupListType; the other types are running totals and pairs
  UNQUANTIZED = -1,     // quantMode
  PER_TOKEN_INT8 = 1,   // quantMode
  ROW_OF_CHOICE = 0,    // rowIdxType
  ONE_OUTPUT = 2,       // splitItem
  GROUPS_OF_ROWS = 0,   // groupType
};

cann_result cann_softmax_gating(const cann_stream *s, cann_gating g, bool normalize) {
  call *c = &(call){.stream = s};
  // renorm takes the softmax of the chosen logits alone, which equals normalizing.
  return RUN(c, aclnnMoeGatingTopKSoftmaxV2, tensor(c, g.logits), /* finished */ NULL,
             /* k */ g.weights.dims[1], /* renorm */ normalize, /* wantScores */ false,
             tensor(c, g.weights), tensor(c, g.experts), tensor(c, g.scores));
}

cann_result cann_group_gating(const cann_stream *s, cann_gating g, bool sigmoid, cann_tensor bias,
                              int64_t groups, int64_t top_groups, double scale, double eps) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnMoeGatingTopK, tensor(c, g.logits), optional(c, bias),
             /* k */ g.weights.dims[1], top_groups, groups, sigmoid ? SUM_OF_BEST_TWO : BEST,
             /* renorm */ 0, sigmoid ? SIGMOID : SOFTMAX, /* wantScores */ false, scale, eps,
             tensor(c, g.weights), tensor(c, g.experts), tensor(c, g.scores));
}

cann_result cann_permute(const cann_stream *s, cann_grouped_rows out, cann_tensor row_of,
                         cann_tensor x, cann_tensor experts, int64_t first, int64_t total) {
  call *c = &(call){.stream = s};
  const int64_t range[] = {first, first + out.counts.dims[0]};
  return RUN(c, aclnnMoeInitRoutingV3, tensor(c, x), tensor(c, experts), /* scale, offset */ NULL,
             NULL, /* activeNum */ out.rows.dims[0], /* capacity */ 0, total, DROPLESS, COUNTS,
             /* wantCounts */ true, out.rows.dtype == ACL_INT8 ? PER_TOKEN_INT8 : UNQUANTIZED,
             int_array(c, range, 2), ROW_OF_CHOICE, tensor(c, out.rows), tensor(c, row_of),
             tensor(c, out.counts), tensor(c, out.scales));
}

cann_result cann_grouped_matmul(const cann_stream *s, cann_tensor out, cann_grouped_rows x,
                                cann_tensor weight, cann_tensor scales, cann_tensor offsets,
                                cann_tensor bias) {
  call *c = &(call){.stream = s};
  bool weight_only = offsets.rank > 0, by_input = weight_only || weight.dtype == ACL_INT32;
  aclTensorList *token_scales = x.rows.dtype == ACL_INT8 ? list_of(c, x.scales) : NULL;
  aclTensorList *weight_scales = list_of(c, scales);
  return RUN(c, aclnnGroupedMatmulV5, list_of(c, x.rows),
             own_list(c, describe_dense(c, weight, /* transpose */ !by_input)), list_of(c, bias),
             weight_only ? NULL : weight_scales, /* offset */ NULL,
             weight_only ? weight_scales : NULL, list_of(c, offsets), token_scales,
             tensor(c, x.counts), /* activation */ NULL, NULL, NULL, ONE_OUTPUT, GROUPS_OF_ROWS,
             COUNTS, /* actType */ 0, /* tuning */ NULL, list_of(c, out),
             /* activationOut, scaleOut */ NULL, NULL);
}

cann_result cann_clipped_swiglu(const cann_stream *s, cann_tensor out, cann_tensor x,
                                cann_tensor counts, double alpha, double limit) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnClippedSwiglu, tensor(c, x), tensor(c, counts), /* dim */ -1, alpha, limit,
             /* bias */ 1, /* interleaved */ false, tensor(c, out));
}

cann_result cann_unpermute(const cann_stream *s, cann_tensor out, cann_tensor rows,
                           cann_tensor row_of, cann_tensor weights) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnMoeTokenUnpermute, tensor(c, rows), tensor(c, row_of), tensor(c, weights),
             /* padded */ false, /* restoreShape */ NULL, tensor(c, out));
}
