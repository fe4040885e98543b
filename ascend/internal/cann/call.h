// What every operator's call is made of: its descriptors, both phases and clean-up.
#ifndef BELAY_CANN_CALL_H
#define BELAY_CANN_CALL_H

#include "binding.h"

enum {
  TENSOR_ALIGNMENT = 32,
  // The status of a null argument. A descriptor that could not be made would
  // otherwise pass for an optional argument left out.
  NULL_ARGUMENT = 161001,
};

// One use of an operator, with the descriptors made for it. Each array has room
// for the operator that needs the most, and tensors also for lists that failed.
typedef struct {
  const cann_stream *stream;
  const aclTensor *tensors[12];
  const aclTensorList *lists[6];
  const aclIntArray *arrays[2];
  const aclScalar *scalars[2];
  int num_tensors, num_lists, num_arrays, num_scalars;
  bool incomplete;
  uint64_t workspace_size;
  aclOpExecutor *executor;
} call;

static inline void *made(call *c, void *descriptor) {
  if (!descriptor) c->incomplete = true;
  return descriptor;
}

static inline int64_t element_size(aclDataType dtype) {
  switch (dtype) {
    case ACL_INT8: case ACL_UINT8: case ACL_BOOL: return 1;
    case ACL_FLOAT16: case ACL_BF16: return 2;
    case ACL_INT64: case ACL_UINT64: return 8;
    default: return 4;
  }
}

// Describes a view of the elements in storage.
static inline aclTensor *describe(call *c, const cann_tensor *storage, const int64_t *dims,
                                  const int64_t *strides, int32_t rank) {
  int64_t len = 1;
  for (int i = storage->stride ? 1 : 0; i < storage->rank; i++) len *= storage->dims[i];
  len += (storage->dims[0] - 1) * storage->stride;
  // Storage must be aligned, so a slice that is not becomes an offset into flat
  // storage that starts a little earlier.
  cann_addr skew = storage->addr % TENSOR_ALIGNMENT;
  int64_t offset = (int64_t)skew / element_size(storage->dtype), flat = offset + len;
  bool whole = !skew && !storage->stride;
  return made(c, c->stream->api->aclCreateTensor(
                     dims, rank, storage->dtype, strides, offset, ACL_FORMAT_ND,
                     whole ? storage->dims : &flat, whole ? storage->rank : 1,
                     (void *)(storage->addr - skew)));
}

// Describes t as it is, or with its last two dimensions exchanged.
static inline aclTensor *describe_dense(call *c, cann_tensor t, bool transpose) {
  int64_t dims[CANN_MAX_RANK], strides[CANN_MAX_RANK], len = 1;
  for (int i = t.rank - 1; i >= 0; i--) {
    int to = transpose && i >= t.rank - 2 ? 2 * t.rank - 3 - i : i;
    dims[to] = t.dims[i];
    strides[to] = i == 0 && t.stride ? t.stride : len;
    len *= t.dims[i];
  }
  return describe(c, &t, dims, strides, t.rank);
}

static inline aclTensor *own(call *c, aclTensor *descriptor) {
  if (descriptor) c->tensors[c->num_tensors++] = descriptor;
  return descriptor;
}

static inline aclTensor *tensor(call *c, cann_tensor t) {
  return own(c, describe_dense(c, t, false));
}

static inline aclTensor *transposed(call *c, cann_tensor t) {
  return own(c, describe_dense(c, t, true));
}

// A matrix in format NZ has its plain dims in the view, and its tiles in the storage.
static inline aclTensor *tiled(call *c, cann_tensor t) {
  const int64_t strides[] = {t.dims[1], 1};
  const int64_t tiles[] = {(t.dims[1] + CANN_TILE_COLS - 1) / CANN_TILE_COLS,
                           (t.dims[0] + CANN_TILE_ROWS - 1) / CANN_TILE_ROWS, CANN_TILE_ROWS,
                           CANN_TILE_COLS};
  return own(c, made(c, c->stream->api->aclCreateTensor(t.dims, 2, t.dtype, strides, 0,
                                                        ACL_FORMAT_FRACTAL_NZ, tiles, 4,
                                                        (void *)t.addr)));
}

static inline aclTensor *optional(call *c, cann_tensor t) { return t.rank ? tensor(c, t) : NULL; }

// Makes a list of one descriptor, which the list then owns.
static inline aclTensorList *own_list(call *c, aclTensor *item) {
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

// Returns NULL for an absent tensor.
static inline aclTensorList *list_of(call *c, cann_tensor t) {
  return t.rank ? own_list(c, describe_dense(c, t, false)) : NULL;
}

static inline aclIntArray *int_array(call *c, const int64_t *values, int64_t count) {
  aclIntArray *array = made(c, c->stream->api->aclCreateIntArray(values, count));
  if (array) c->arrays[c->num_arrays++] = array;
  return array;
}

static inline const aclScalar *scalar(call *c, void *value, aclDataType dtype) {
  const aclScalar *descriptor = made(c, c->stream->api->aclCreateScalar(value, dtype));
  if (descriptor) c->scalars[c->num_scalars++] = descriptor;
  return descriptor;
}

static inline void release(const call *c) {
  const cann_api *api = c->stream->api;
  for (int i = 0; i < c->num_tensors; i++) api->aclDestroyTensor(c->tensors[i]);
  for (int i = 0; i < c->num_lists; i++) api->aclDestroyTensorList(c->lists[i]);
  for (int i = 0; i < c->num_arrays; i++) api->aclDestroyIntArray(c->arrays[i]);
  for (int i = 0; i < c->num_scalars; i++) api->aclDestroyScalar(c->scalars[i]);
}

// Frees an executor without running it. CANN documents that only for one marked
// repeatable. Some cannot be marked, and its implementation frees those too.
static inline void discard(const call *c) {
  const cann_api *api = c->stream->api;
  if (api->aclSetAclOpExecutorRepeatable(c->executor) != 0) api->aclGetRecentErrMsg();
  api->aclDestroyAclOpExecutor(c->executor);
}

typedef aclnnStatus phase2(void *, uint64_t, aclOpExecutor *, aclrtStream);

// Takes a call on from the status of its phase 1.
static inline cann_result finish(const call *c, aclnnStatus status, phase2 *launch) {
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

static inline cann_result absent(const call *c) {
  release(c);
  return (cann_result){.outcome = CANN_ABSENT};
}

// Runs both phases of the operator op, if the libraries have it.
#define RUN(c, op, ...)                                                                       \
  ((c)->stream->api->op##GetWorkspaceSize && (c)->stream->api->op                             \
       ? finish(c,                                                                            \
                (c)->stream->api->op##GetWorkspaceSize(__VA_ARGS__, &(c)->workspace_size,     \
                                                       &(c)->executor),                       \
                (c)->stream->api->op)                                                         \
       : absent(c))

#endif
