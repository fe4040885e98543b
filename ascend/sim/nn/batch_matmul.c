// BatchMatMul. Phase 1 transposes the right-hand view, as that of Matmul does.
#include "op.h"

enum { LEFT, RIGHT, RESULT };

// Views one matrix of a batch. A batch of one serves every index.
static Tensor matrix_at(const Tensor *t, int64_t i) {
    int64_t first = t->dims[0] == 1 ? 0 : i * t->strides[0];
    return (Tensor){
        .dtype = t->dtype,
        .rank = 2,
        .dims = {t->dims[1], t->dims[2]},
        .strides = {t->strides[1], t->strides[2]},
        .data = t->data + first * (int64_t)sim_dtype_size(t->dtype),
    };
}

static aclError multiply(const Op *op, const Tensor *t) {
    (void)op;
    int64_t m = t[RESULT].dims[1], n = t[RESULT].dims[2];
    float *out = sim_floats(sim_min(m, BAND) * n);
    for (int64_t i = 0; i < t[RESULT].dims[0]; i++) {
        Tensor left = matrix_at(&t[LEFT], i), right = matrix_at(&t[RIGHT], i);
        for (int64_t first = 0; first < m; first += BAND) {
            int64_t rows = sim_min(BAND, m - first);
            sim_multiply(out, &left, first, rows, &right);
            sim_jitter(out, rows * n, t[RESULT].dtype, (uint64_t)(m << 24 | first));
            sim_store(t[RESULT].data, t[RESULT].dtype, (i * m + first) * n, out, rows * n);
        }
    }
    free(out);
    return ACL_OK;
}

aclnnStatus aclnnBatchMatMulGetWorkspaceSize(const aclTensor *self, const aclTensor *mat2, aclTensor *out,
                                             int8_t cubeMathType, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply, .cube = true};
    const Operand operands[] = {
        {"self", self, IN, FLOATS}, {"mat2", mat2, IN | STRIDED, FLOATS}, {"out", out, OUT | DENSE, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnBatchMatMul", operands, SIM_COUNT(operands)));
    Tensor *t = op.tensors;
    SIM_REQUIRE(cubeMathType == 0, ERR_INVALID, "cubeMathType %d is not simulated; pass 0", cubeMathType);
    SIM_TRY(sim_op_dtype(&op, RIGHT, LEFT));
    SIM_TRY(sim_op_dtype(&op, RESULT, LEFT));
    SIM_REQUIRE(t[LEFT].rank == 3 && t[RIGHT].rank == 3, ERR_INVALID, "self and mat2 need 3 dims");
    int64_t left = t[LEFT].dims[0], right = t[RIGHT].dims[0];
    SIM_REQUIRE(t[LEFT].dims[2] == t[RIGHT].dims[1] && (left == right || left == 1 || right == 1), ERR_INVALID,
                "%s cannot be multiplied by %s", sim_shape(&t[LEFT]).text, sim_shape(&t[RIGHT]).text);
    SIM_TRY(sim_op_dims(&op, RESULT, DIMS(sim_max(left, right), t[LEFT].dims[1], t[RIGHT].dims[2]), ERR_INVALID));
    bool dense = sim_dense_from(&t[RIGHT], 0);
    sim_move_last(&t[RIGHT], 1);
    if (!dense)
        sim_op_contiguous(&op, RIGHT);
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnBatchMatMul)
