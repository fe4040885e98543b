//go:build linux && cgo

#include "binding.h"

enum {
  TENSOR_ALIGNMENT = 32,
  KEEP_DTYPE = 0,           // cubeMathType
  CAUSAL_BOTTOM_RIGHT = 3,  // sparseMode
  HIGH_PRECISION = 0,       // innerPrecise
  // The status of a null argument. A descriptor that could not be made would
  // otherwise pass for an optional argument left out.
  NULL_ARGUMENT = 161001,
};

#define NO_QUANTIZATION NULL, NULL, NULL, NULL, NULL, NULL, NULL

// One use of an operator, with the descriptors made for it.
typedef struct {
  const cann_stream *stream;
  const aclTensor *tensors[6];
  const aclTensorList *lists[2];
  const aclIntArray *arrays[2];
  const aclScalar *one;
  int num_tensors, num_lists, num_arrays;
  bool incomplete;
  uint64_t workspace_size;
  aclOpExecutor *executor;
} call;

static void *made(call *c, void *descriptor) {
  if (!descriptor) c->incomplete = true;
  return descriptor;
}

static int64_t element_size(aclDataType dtype) {
  switch (dtype) {
    case ACL_INT8: return 1;
    case ACL_FLOAT16: case ACL_BF16: return 2;
    case ACL_INT64: return 8;
    default: return 4;
  }
}

static aclTensor *describe(call *c, const cann_tensor *t) {
  int64_t strides[CANN_MAX_RANK], len = 1;
  for (int i = t->rank - 1; i >= 0; i--) {
    strides[i] = len;
    len *= t->dims[i];
  }
  // Storage must be aligned, so a slice that is not becomes an offset into flat
  // storage that starts a little earlier.
  cann_addr skew = t->addr % TENSOR_ALIGNMENT;
  int64_t offset = (int64_t)skew / element_size(t->dtype), flat = offset + len;
  return made(c, c->stream->api->aclCreateTensor(t->dims, t->rank, t->dtype, strides, offset,
                                                 ACL_FORMAT_ND, skew ? &flat : t->dims,
                                                 skew ? 1 : t->rank, (void *)(t->addr - skew)));
}

static aclTensor *own(call *c, aclTensor *descriptor) {
  if (descriptor) c->tensors[c->num_tensors++] = descriptor;
  return descriptor;
}

static aclTensor *tensor(call *c, cann_tensor t) { return own(c, describe(c, &t)); }

static aclTensor *optional(call *c, cann_tensor t) { return t.rank ? tensor(c, t) : NULL; }

// Views a matrix at an aligned address as its transpose.
static aclTensor *transposed(call *c, cann_tensor t) {
  int64_t dims[] = {t.dims[1], t.dims[0]}, strides[] = {1, t.dims[1]};
  return own(c, made(c, c->stream->api->aclCreateTensor(dims, 2, t.dtype, strides, 0, ACL_FORMAT_ND,
                                                        t.dims, 2, (void *)t.addr)));
}

// A list owns its tensors.
static aclTensorList *list_of(call *c, cann_tensor t) {
  aclTensor *item = describe(c, &t);
  if (!item) return NULL;
  const aclTensor *items[] = {item};
  aclTensorList *list = made(c, c->stream->api->aclCreateTensorList(items, 1));
  if (list) {
    c->lists[c->num_lists++] = list;
  } else {
    own(c, item);
  }
  return list;
}

static aclIntArray *int_array(call *c, const int64_t *values, int64_t count) {
  aclIntArray *array = made(c, c->stream->api->aclCreateIntArray(values, count));
  if (array) c->arrays[c->num_arrays++] = array;
  return array;
}

static const aclScalar *one(call *c) {
  if (!c->one) c->one = made(c, c->stream->api->aclCreateScalar(&(float){1}, ACL_FLOAT));
  return c->one;
}

static void release(const call *c) {
  const cann_api *api = c->stream->api;
  for (int i = 0; i < c->num_tensors; i++) api->aclDestroyTensor(c->tensors[i]);
  for (int i = 0; i < c->num_lists; i++) api->aclDestroyTensorList(c->lists[i]);
  for (int i = 0; i < c->num_arrays; i++) api->aclDestroyIntArray(c->arrays[i]);
  if (c->one) api->aclDestroyScalar(c->one);
}

// Frees an executor without running it. CANN documents that only for one marked
// repeatable. Some cannot be marked, and its implementation frees those too.
static void discard(const call *c) {
  const cann_api *api = c->stream->api;
  if (api->aclSetAclOpExecutorRepeatable(c->executor) != 0) api->aclGetRecentErrMsg();
  api->aclDestroyAclOpExecutor(c->executor);
}

typedef aclnnStatus phase2(void *, uint64_t, aclOpExecutor *, aclrtStream);

// Takes a call on from the status of its phase 1.
static cann_result finish(const call *c, aclnnStatus status, phase2 *launch) {
  const cann_stream *s = c->stream;
  cann_result result = {CANN_LAUNCHED, status, c->workspace_size};
  if (status != 0) {
    result.outcome = CANN_PHASE1_FAILED;
  } else if (c->incomplete) {
    discard(c);
    result = (cann_result){CANN_PHASE1_FAILED, NULL_ARGUMENT, 0};
  } else if (s->measuring || c->workspace_size > s->workspace_size) {
    discard(c);
    result.outcome = CANN_MEASURED;
  } else {
    void *workspace = c->workspace_size ? (void *)s->workspace : NULL;
    aclrtStream handle = s->updating ? s->update_handle : s->handle;
    result.status = launch(workspace, c->workspace_size, c->executor, handle);
    if (result.status != 0) result.outcome = CANN_PHASE2_FAILED;
  }
  release(c);
  return result;
}

// Runs both phases of the operator op.
#define RUN(c, op, ...)                                                                            \
  finish(c, (c)->stream->api->op##GetWorkspaceSize(__VA_ARGS__, &(c)->workspace_size, &(c)->executor), \
         (c)->stream->api->op)

cann_result cann_embedding(const cann_stream *s, cann_tensor out, cann_tensor weight,
                           cann_tensor indices) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnEmbedding, tensor(c, weight), tensor(c, indices), tensor(c, out));
}

cann_result cann_index_select(const cann_stream *s, cann_tensor out, cann_tensor x,
                              cann_tensor indices) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnIndexSelect, tensor(c, x), 0, tensor(c, indices), tensor(c, out));
}

cann_result cann_matmul(const cann_stream *s, cann_tensor out, cann_tensor x, cann_tensor weight) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnMatmul, tensor(c, x), transposed(c, weight), tensor(c, out), KEEP_DTYPE);
}

cann_result cann_addmm(const cann_stream *s, cann_tensor out, cann_tensor x, cann_tensor weight,
                       cann_tensor bias) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnAddmm, tensor(c, bias), tensor(c, x), transposed(c, weight), one(c), one(c),
             tensor(c, out), KEEP_DTYPE);
}

cann_result cann_quantize(const cann_stream *s, cann_tensor out, cann_tensor x, cann_tensor scale,
                          cann_tensor zero_point) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnQuantize, tensor(c, x), tensor(c, scale), tensor(c, zero_point), ACL_INT8,
             /* axis */ 1, tensor(c, out));
}

cann_result cann_dynamic_quant(const cann_stream *s, cann_tensor out, cann_tensor scales,
                               cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnDynamicQuant, tensor(c, x), /* smoothScales */ NULL, tensor(c, out),
             tensor(c, scales));
}

cann_result cann_quant_matmul(const cann_stream *s, cann_tensor out, cann_tensor x,
                              cann_tensor weight, cann_tensor token_scales, cann_tensor scales,
                              cann_tensor bias) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnQuantMatmulV5, tensor(c, x), tensor(c, weight), optional(c, token_scales),
             tensor(c, scales), /* outScale and the offsets */ NULL, NULL, NULL, NULL,
             optional(c, bias), /* transposeA */ false, /* transposeB */ true, /* groupSize */ 0,
             tensor(c, out));
}

cann_result cann_add(const cann_stream *s, cann_tensor x, cann_tensor term) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnInplaceAdd, tensor(c, x), tensor(c, term), one(c));
}

cann_result cann_rms_norm(const cann_stream *s, cann_tensor out, cann_tensor rstd, cann_tensor x,
                          cann_tensor gamma, double eps) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnRmsNorm, tensor(c, x), tensor(c, gamma), eps, tensor(c, out), tensor(c, rstd));
}

cann_result cann_add_rms_norm(const cann_stream *s, cann_tensor out, cann_tensor sum,
                              cann_tensor rstd, cann_tensor x1, cann_tensor x2, cann_tensor gamma,
                              double eps) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnAddRmsNorm, tensor(c, x1), tensor(c, x2), tensor(c, gamma), eps,
             tensor(c, out), tensor(c, rstd), tensor(c, sum));
}

cann_result cann_swi_glu(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnSwiGlu, tensor(c, x), -1, tensor(c, out));
}

cann_result cann_rope(const cann_stream *s, cann_tensor q_out, cann_tensor k_out, cann_tensor q,
                      cann_tensor k, cann_tensor positions, cann_tensor cos_sin) {
  call *c = &(call){.stream = s};
  // Zeros turn multimodal RoPE off. The tiling code reads three entries without
  // asking how many there are, so a null list is not safe.
  const int64_t no_sections[] = {0, 0, 0};
  return RUN(c, aclnnRopeWithSinCosCache, tensor(c, positions), tensor(c, q), tensor(c, k),
             tensor(c, cos_sin), int_array(c, no_sections, 3), /* headSize */ cos_sin.dims[1],
             /* neox */ true, tensor(c, q_out), tensor(c, k_out));
}

cann_result cann_scatter(const cann_stream *s, cann_tensor target, cann_tensor indices,
                         cann_tensor updates) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnScatterNdUpdate, tensor(c, target), tensor(c, indices), tensor(c, updates));
}

cann_result cann_copy(const cann_stream *s, cann_tensor out, cann_tensor x, cann_strides strides) {
  call *c = &(call){.stream = s};
  aclTensor *source = own(c, made(c, s->api->aclCreateTensor(out.dims, out.rank, x.dtype, strides.of, 0,
                                                             ACL_FORMAT_ND, x.dims, 1, (void *)x.addr)));
  return RUN(c, aclnnInplaceCopy, tensor(c, out), source);
}

cann_result cann_broadcast(const cann_stream *s, cann_tensor out, cann_tensor x) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnInplaceCopy, tensor(c, out), tensor(c, x));
}

cann_result cann_mul(const cann_stream *s, cann_tensor out, cann_tensor a, cann_tensor b) {
  call *c = &(call){.stream = s};
  return RUN(c, aclnnMul, tensor(c, a), tensor(c, b), tensor(c, out));
}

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

cann_result cann_fused_attention(const cann_stream *s, cann_attention a, cann_tensor mask,
                                 const int64_t *query_ends, const int64_t *kv_lens) {
  call *c = &(call){.stream = s};
  int64_t requests = a.block_table.dims[0], block_size = a.keys.dims[1];
  return RUN(c, aclnnFusedInferAttentionScoreV3, tensor(c, a.query), list_of(c, a.keys),
             list_of(c, a.values), /* pseShift */ NULL, tensor(c, mask),
             int_array(c, query_ends, requests), int_array(c, kv_lens, requests), NO_QUANTIZATION,
             tensor(c, a.block_table),
             /* padding */ NULL, NULL,
             /* key and value antiquantization */ NULL, NULL, NULL, NULL,
             /* shared prefix */ NULL, NULL, NULL,
             /* separate RoPE parts */ NULL, NULL, NULL,
             a.heads, a.scale, /* preTokens, nextTokens */ INT32_MAX, INT32_MAX, "TND", a.kv_heads,
             CAUSAL_BOTTOM_RIGHT, HIGH_PRECISION, block_size,
             /* antiquantMode */ 0, /* softmaxLseFlag */ false, /* key and value modes */ 0, 0,
             tensor(c, a.out), /* softmaxLse */ NULL);
}

cann_result cann_paged_attention(const cann_stream *s, cann_attention a, const int64_t *kv_lens) {
  call *c = &(call){.stream = s};
  int64_t requests = a.block_table.dims[0], block_size = a.keys.dims[1];
  return RUN(c, aclnnIncreFlashAttentionV4, tensor(c, a.query), list_of(c, a.keys),
             list_of(c, a.values), /* pseShift, mask */ NULL, NULL, int_array(c, kv_lens, requests),
             NO_QUANTIZATION, tensor(c, a.block_table), /* kvPaddingSize */ NULL, a.heads, a.scale,
             "BSH", a.kv_heads, block_size, HIGH_PRECISION, tensor(c, a.out));
}
