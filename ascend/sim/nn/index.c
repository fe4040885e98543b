// Embedding, IndexSelect and ScatterNdUpdate.
#include "op.h"

enum { TABLE, INDEX, ROWS };
enum { AXIS }; // ints

static size_t bytes_from(const Tensor *t, int dim) {
    return (size_t)sim_product(t, dim, t->rank) * sim_dtype_size(t->dtype);
}

static aclError check_index(int64_t index, int64_t size) {
    SIM_REQUIRE(index >= 0 && index < size, ERR_INVALID, "index %" PRId64 " is outside 0 to %" PRId64, index, size - 1);
    return ACL_OK;
}

// A negative index faults. One that is too large gives garbage, here poison, and no error.
static aclError embed(const Op *op, const Tensor *t) {
    (void)op;
    size_t row = bytes_from(&t[TABLE], 1);
    for (int64_t i = 0; i < sim_elements(&t[INDEX]); i++) {
        int64_t index = sim_index(&t[INDEX], i);
        if (index >= t[TABLE].dims[0]) {
            memset(t[ROWS].data + i * row, 0xff, row);
            continue;
        }
        SIM_TRY(check_index(index, t[TABLE].dims[0]));
        memcpy(t[ROWS].data + i * row, t[TABLE].data + index * row, row);
    }
    return ACL_OK;
}

aclnnStatus aclnnEmbeddingGetWorkspaceSize(const aclTensor *weight, const aclTensor *indices, const aclTensor *out,
                                           uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = embed};
    const unsigned dtypes = ~(DTYPE(UINT16) | DTYPE(UINT32) | DTYPE(UINT64));
    const Operand operands[] = {
        {"weight", weight, IN, dtypes}, {"indices", indices, IN, INDICES}, {"out", out, OUT, dtypes}};
    SIM_TRY(sim_op_begin(&op, "aclnnEmbedding", operands, SIM_COUNT(operands)));
    Tensor want = op.tensors[INDEX];
    SIM_REQUIRE(op.tensors[TABLE].rank == 2, ERR_INVALID, "weight must have 2 dims");
    SIM_REQUIRE(want.rank < MAX_RANK, ERR_INVALID, "indices must have fewer than %d dims", MAX_RANK);
    want.dims[want.rank++] = op.tensors[TABLE].dims[1];
    SIM_TRY(sim_op_dtype(&op, ROWS, TABLE));
    SIM_TRY(sim_op_dims(&op, ROWS, &want, ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnEmbedding)

static aclError select_rows(const Op *op, const Tensor *t) {
    int dim = (int)op->ints[AXIS];
    int64_t size = t[TABLE].dims[dim], n = sim_elements(&t[INDEX]);
    size_t row = bytes_from(&t[TABLE], dim + 1);
    for (int64_t outer = 0; outer < sim_product(&t[TABLE], 0, dim); outer++) {
        for (int64_t i = 0; i < n; i++) {
            int64_t index = sim_index(&t[INDEX], i);
            SIM_TRY(check_index(index, size));
            memcpy(t[ROWS].data + (outer * n + i) * row, t[TABLE].data + (outer * size + index) * row, row);
        }
    }
    return ACL_OK;
}

aclnnStatus aclnnIndexSelectGetWorkspaceSize(const aclTensor *self, int64_t dim, const aclTensor *index, aclTensor *out,
                                             uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = select_rows};
    const Operand operands[] = {
        {"self", self, IN, ANY_DTYPE}, {"index", index, IN | DENSE, INDICES}, {"out", out, OUT | DENSE, ANY_DTYPE}};
    SIM_TRY(sim_op_begin(&op, "aclnnIndexSelect", operands, SIM_COUNT(operands)));
    Tensor want = op.tensors[TABLE];
    SIM_TRY(sim_axis(&want, &dim));
    SIM_REQUIRE(op.tensors[INDEX].rank <= 1, ERR_INVALID, "index must have at most 1 dim");
    op.ints[AXIS] = dim;
    want.dims[dim] = sim_elements(&op.tensors[INDEX]);
    SIM_TRY(sim_op_dtype(&op, ROWS, TABLE));
    SIM_TRY(sim_op_dims(&op, ROWS, &want, ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnIndexSelect)

static aclError scatter(const Op *op, const Tensor *t) {
    (void)op;
    int depth = (int)sim_last_dim(&t[INDEX]);
    size_t row = bytes_from(&t[TABLE], depth);
    for (int64_t i = 0; i < sim_rows(&t[INDEX]); i++) {
        int64_t at = 0;
        for (int d = 0; d < depth; d++) {
            int64_t index = sim_index(&t[INDEX], i * depth + d);
            SIM_TRY(check_index(index, t[TABLE].dims[d]));
            at += index * t[TABLE].strides[d];
        }
        memmove(t[TABLE].data + at * sim_dtype_size(t[TABLE].dtype), t[ROWS].data + i * row, row);
    }
    return ACL_OK;
}

aclnnStatus aclnnScatterNdUpdateGetWorkspaceSize(aclTensor *varRef, const aclTensor *indices, const aclTensor *updates,
                                                 uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = scatter};
    const unsigned dtypes = FLOATS | DTYPE(INT64) | DTYPE(BOOL) | DTYPE(INT8);
    const Operand operands[] = {
        {"varRef", varRef, IN | OUT, dtypes}, {"indices", indices, IN, INDICES}, {"updates", updates, IN, dtypes}};
    SIM_TRY(sim_op_begin(&op, "aclnnScatterNdUpdate", operands, SIM_COUNT(operands)));
    const Tensor *var = &op.tensors[TABLE];
    Tensor want = op.tensors[INDEX];
    int64_t depth = sim_last_dim(&want);
    SIM_REQUIRE(want.rank >= 2 && depth >= 1 && depth <= var->rank && want.rank - 1 + var->rank - depth <= MAX_RANK,
                ERR_INVALID, "indices is %s, but needs 2 or more dims, the last from 1 to %d", sim_shape(&want).text,
                var->rank);
    for (want.rank--; depth < var->rank; depth++)
        want.dims[want.rank++] = var->dims[depth];
    SIM_TRY(sim_op_dtype(&op, ROWS, TABLE));
    SIM_TRY(sim_op_dims(&op, ROWS, &want, ERR_INVALID));
    if (sim_dense_from(var, 1))
        op.operands[TABLE].use |= STRIDED;
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnScatterNdUpdate)
