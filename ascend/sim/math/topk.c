// Topk.
#include "op.h"

enum { SELF, VALUES, POSITIONS };
enum { LARGEST }; // ints

static aclError top_k(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[SELF]), k = sim_last_dim(&t[VALUES]);
    float *row = sim_floats(n);
    for (int64_t r = 0; r < sim_rows(&t[SELF]); r++) {
        sim_load(row, t[SELF].data, t[SELF].dtype, r * n, n);
        int64_t *chosen = (int64_t *)t[POSITIONS].data + r * k;
        sim_top_k(chosen, k, row, n, op->ints[LARGEST]);
        for (int64_t i = 0; i < k; i++)
            sim_store(t[VALUES].data, t[VALUES].dtype, r * k + i, &row[chosen[i]], 1);
    }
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
