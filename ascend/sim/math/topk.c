// Topk. Equal values come in the order of their indices, and NaN counts as the largest.
#include "op.h"

enum { SELF, VALUES, POSITIONS };
enum { LARGEST }; // ints

// A value's place in the result: the lower key comes first.
static uint64_t key_of(float value, int64_t index, bool largest) {
    uint32_t bits;
    memcpy(&bits, &(float){value == 0 ? 0 : value}, sizeof bits);
    uint32_t ascending = isnan(value) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
    return (uint64_t)(largest ? ~ascending : ascending) << 32 | (uint64_t)index;
}

// Replaces the root of a max-heap.
static void replace_root(uint64_t *heap, int64_t n, uint64_t key) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < n; at = child) {
        child += child + 1 < n && heap[child + 1] > heap[child];
        if (heap[child] <= key)
            break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

static aclError top_k(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[SELF]), k = sim_last_dim(&t[VALUES]);
    float *row = sim_floats(n);
    uint64_t *heap = sim_alloc((size_t)k * sizeof *heap);
    for (int64_t r = 0; r < sim_rows(&t[SELF]) && k > 0; r++) {
        sim_load(row, t[SELF].data, t[SELF].dtype, r * n, n);
        memset(heap, 0xff, (size_t)k * sizeof *heap);
        for (int64_t i = 0; i < n; i++) {
            uint64_t key = key_of(row[i], i, op->ints[LARGEST]);
            if (key < heap[0])
                replace_root(heap, k, key);
        }
        for (int64_t i = k - 1; i >= 0; i--) {
            uint32_t index = (uint32_t)heap[0];
            ((int64_t *)t[POSITIONS].data)[r * k + i] = index;
            sim_store(t[VALUES].data, t[VALUES].dtype, r * k + i, &row[index], 1);
            replace_root(heap, i, heap[i]);
        }
    }
    free(heap);
    free(row);
    return ACL_OK;
}

// Logits in which token 0 has all the probability, which agrees with the placeholders of ArgMax and LogSumExp.
static aclError first_k(const Op *op, const Tensor *t) {
    (void)op;
    int64_t k = sim_last_dim(&t[VALUES]);
    float *row = sim_floats(k);
    for (int64_t i = 1; i < k; i++)
        row[i] = -100;
    for (int64_t r = 0; r < sim_rows(&t[VALUES]); r++) {
        sim_store(t[VALUES].data, t[VALUES].dtype, r * k, row, k);
        for (int64_t i = 0; i < k; i++)
            ((int64_t *)t[POSITIONS].data)[r * k + i] = i;
    }
    free(row);
    return ACL_OK;
}

aclnnStatus aclnnTopkGetWorkspaceSize(const aclTensor *self, int64_t k, int64_t dim, bool largest, bool sorted,
                                      aclTensor *values, aclTensor *indices, uint64_t *workspaceSize,
                                      aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = top_k, .placeholder = first_k, .ints = {[LARGEST] = largest}};
    const Operand operands[] = {
        {"self", self, IN, FLOATS}, {"values", values, OUT, FLOATS}, {"indices", indices, OUT, DTYPE(INT64)}};
    SIM_TRY(sim_op_begin(&op, "aclnnTopk", operands, SIM_COUNT(operands)));
    Tensor want = op.tensors[SELF];
    SIM_TRY(sim_axis(&want, &dim));
    SIM_REQUIRE(sorted, ERR_INVALID, "sorted must be true");
    SIM_REQUIRE(k >= 0 && k <= want.dims[dim], ERR_INVALID, "k is %" PRId64 ", but must be from 0 to %" PRId64, k,
                want.dims[dim]);
    want.dims[dim] = k;
    SIM_TRY(sim_op_dtype(&op, VALUES, SELF));
    SIM_TRY(sim_op_dims(&op, VALUES, &want, ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, POSITIONS, &want, ERR_INVALID));
    for (int i = 0; i < op.count; i++)
        sim_move_last(&op.tensors[i], dim);
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnTopk)
