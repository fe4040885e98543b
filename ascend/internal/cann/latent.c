//go:build linux && cgo

#include "call.h"

enum {
  NO_MASK = 0,              // sparseMode
  CAUSAL_BOTTOM_RIGHT = 3,  // sparseMode
  HIGH_PRECISION = 0,       // innerPrecise
  SINGLE_TOKENS = 1,        // sparseBlockSize
  ABSORBED = 2,             // attentionMode
};

// The sparse operators want a dimension for the one KV head, before the last.
static aclTensor *with_head(call *c, cann_tensor t) {
  t.dims[t.rank] = t.dims[t.rank - 1];
  t.dims[t.rank++ - 1] = 1;
  return tensor(c, t);
}

cann_result cann_latent_attention(const cann_stream *s, cann_latent a, cann_tensor block_table,
                                  cann_tensor mask, const int64_t *query_ends,
                                  const int64_t *kv_lens) {
  call *c = &(call){.stream = s};
  int64_t sequences = block_table.dims[0];
  bool causal = false;
  for (int64_t i = 0; i < sequences; i++) causal |= query_ends[i] != i + 1;
  return RUN(c, aclnnFusedInferAttentionScoreV3, tensor(c, a.query), list_of(c, a.latents),
             list_of(c, a.latents), /* pseShift */ NULL, causal ? tensor(c, mask) : NULL,
             int_array(c, query_ends, sequences), int_array(c, kv_lens, sequences),
             /* quantization */ NULL, NULL, NULL, NULL, NULL, NULL, NULL, tensor(c, block_table),
             /* padding */ NULL, NULL, /* key and value antiquantization */ NULL, NULL, NULL, NULL,
             /* shared prefix */ NULL, NULL, NULL, tensor(c, a.query_rope), tensor(c, a.key_rope),
             /* keyRopeAntiquantScale */ NULL, /* heads */ a.query.dims[1], a.scale,
             /* preTokens, nextTokens */ INT32_MAX, INT32_MAX, "TND", /* kvHeads */ 1,
             causal ? CAUSAL_BOTTOM_RIGHT : NO_MASK, HIGH_PRECISION,
             /* blockSize */ a.latents.dims[1], /* antiquantMode */ 0, /* softmaxLseFlag */ false,
             /* key and value modes */ 0, 0, tensor(c, a.out), /* softmaxLse */ NULL);
}

cann_result cann_indexer(const cann_stream *s, cann_tensor chosen, cann_tensor unused,
                         cann_tensor query, cann_tensor weights, cann_tensor keys,
                         cann_sequences b) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnLightningIndexer, tensor(c, query), with_head(c, keys), tensor(c, weights),
             tensor(c, b.query_ends), tensor(c, b.kv_lens), tensor(c, b.block_table), "TND",
             "PA_BSND", /* count */ chosen.dims[1], CAUSAL_BOTTOM_RIGHT,
             /* preTokens, nextTokens */ INT64_MAX, INT64_MAX, /* wantScores */ false,
             with_head(c, chosen), with_head(c, unused));
}

cann_result cann_sparse_attention(const cann_stream *s, cann_latent a, cann_tensor unused_max,
                                  cann_tensor unused_sum, cann_tensor chosen, cann_sequences b) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnSparseFlashAttention, tensor(c, a.query), with_head(c, a.latents),
             with_head(c, a.latents), with_head(c, chosen), tensor(c, b.block_table),
             tensor(c, b.query_ends), tensor(c, b.kv_lens), tensor(c, a.query_rope),
             with_head(c, a.key_rope), a.scale, SINGLE_TOKENS, "TND", "PA_BSND",
             CAUSAL_BOTTOM_RIGHT, /* preTokens, nextTokens */ INT64_MAX, INT64_MAX, ABSORBED,
             /* wantSoftmax */ false, tensor(c, a.out), tensor(c, unused_max),
             tensor(c, unused_sum));
}
