// Matmul, Addmm and InplaceAddmm. Phase 1 transposes the right-hand view, so that a weight stored [N,K] is read in
// place.
#include "op.h"

enum { BETA, ALPHA }; // reals

// Addmm has its bias first; the last three tensors are the same in all. The bias of InplaceAddmm is its result.
enum { LEFT = -3, RIGHT = -2, RESULT = -1 };

static void add_bias(const Op *op, const Tensor *bias, int64_t r, float *row, float *scratch) {
    Tensor from = *bias, to = {.dtype = ACL_FLOAT, .rank = 2, .dims = {1, bias->dims[1]}, .strides = {0, 1}};
    from.data += r * bias->strides[0] * (int64_t)sim_dtype_size(bias->dtype);
    from.dims[0] = 1;
    to.data = (char *)scratch;
    sim_copy(&to, &from);
    float beta = (float)op->reals[BETA], alpha = (float)op->reals[ALPHA];
    for (int64_t i = 0; i < bias->dims[1]; i++)
        row[i] = alpha * row[i] + (beta == 0 ? 0 : beta * scratch[i]);
}

static aclDataType product_dtype(const Tensor *end) {
    return end[LEFT].dtype == end[RIGHT].dtype ? end[LEFT].dtype : ACL_FLOAT;
}

static aclError multiply(const Op *op, const Tensor *t) {
    const Tensor *end = t + op->count;
    int64_t m = sim_rows(&end[LEFT]), n = end[RIGHT].dims[0], band = sim_min(m, BAND);
    float *out = sim_floats((band + 1) * n);
    for (int64_t first = 0; first < m; first += BAND) {
        int64_t rows = sim_min(BAND, m - first);
        sim_multiply(out, &end[LEFT], first, rows, &end[RIGHT]);
        for (int64_t r = 0; r < rows; r++) {
            float *row = out + r * n;
            if (end + LEFT != t || op->operands[op->count + RESULT].use & IN)
                add_bias(op, end + LEFT != t ? t : &end[RESULT], first + r, row, out + band * n);
            sim_jitter(row, n, product_dtype(end), (uint64_t)(m << 24 | (first + r)));
            if (end[RESULT].dtype != product_dtype(end))
                sim_round(row, product_dtype(end), n);
            sim_store(end[RESULT].data, end[RESULT].dtype, (first + r) * n, row, n);
        }
    }
    free(out);
    return ACL_OK;
}

static aclnnStatus plan(Op *op, int8_t cubeMathType) {
    Tensor *end = op->tensors + op->count, want = end[LEFT];
    SIM_REQUIRE(cubeMathType == 0 || (cubeMathType == 1 && product_dtype(end) != ACL_FLOAT), ERR_INVALID,
                "cubeMathType %d is not simulated for these inputs; pass 0", cubeMathType);
    if (end[LEFT].dtype == ACL_BF16 || end[RIGHT].dtype == ACL_BF16)
        SIM_TRY(sim_op_dtype(op, op->count + RIGHT, op->count + LEFT));
    SIM_REQUIRE(want.rank >= 1 && want.rank <= 6 && end[RIGHT].rank == 2, ERR_INVALID,
                "only 1 to 6 dims times 2 dims is simulated");
    SIM_REQUIRE(sim_last_dim(&want) == end[RIGHT].dims[0], ERR_INVALID, "%s cannot be multiplied by %s",
                sim_shape(&want).text, sim_shape(&end[RIGHT]).text);
    want.dims[want.rank - 1] = end[RIGHT].dims[1];
    sim_move_last(&end[RIGHT], 0);
    return sim_op_dims(op, op->count + RESULT, &want, ERR_INVALID);
}

aclnnStatus aclnnMatmulGetWorkspaceSize(const aclTensor *self, const aclTensor *mat2, aclTensor *out,
                                        int8_t cubeMathType, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply, .cube = true};
    const Operand operands[] = {
        {"self", self, IN, FLOATS}, {"mat2", mat2, IN, FLOATS}, {"out", out, OUT | DENSE, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnMatmul", operands, SIM_COUNT(operands)));
    SIM_TRY(plan(&op, cubeMathType));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMatmul)

static aclnnStatus plan_sum(Op *op, const aclScalar *beta, const aclScalar *alpha, int8_t cubeMathType) {
    const unsigned scalars =
        DTYPE(FLOAT) | DTYPE(FLOAT16) | DTYPE(DOUBLE) | INDICES | DTYPE(INT16) | DTYPE(INT8) | DTYPE(UINT8);
    SIM_TRY(sim_op_scalar(op, "beta", beta, scalars, &op->reals[BETA]));
    SIM_TRY(sim_op_scalar(op, "alpha", alpha, scalars, &op->reals[ALPHA]));
    SIM_REQUIRE(op->tensors[op->count + LEFT].rank == 2, ERR_INVALID, "mat1 needs 2 dims");
    for (int i = 1; i < op->count; i++)
        SIM_TRY(sim_op_dtype(op, i, 0));
    return plan(op, cubeMathType);
}

aclnnStatus aclnnAddmmGetWorkspaceSize(const aclTensor *bias, const aclTensor *mat1, const aclTensor *mat2,
                                       const aclScalar *beta, const aclScalar *alpha, aclTensor *out,
                                       int8_t cubeMathType, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply, .cube = true};
    const Operand operands[] = {{"self", bias, IN | STRIDED, FLOATS},
                                {"mat1", mat1, IN, FLOATS},
                                {"mat2", mat2, IN, FLOATS},
                                {"out", out, OUT | DENSE, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnAddmm", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(op.tensors[0].rank >= 1, ERR_INVALID, "self needs 1 or 2 dims");
    SIM_TRY(plan_sum(&op, beta, alpha, cubeMathType));
    SIM_TRY(sim_broadcast(&op.tensors[0], &op.tensors[op.count + RESULT]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnAddmm)

aclnnStatus aclnnInplaceAddmmGetWorkspaceSize(const aclTensor *selfRef, const aclTensor *mat1, const aclTensor *mat2,
                                              const aclScalar *beta, const aclScalar *alpha, int8_t cubeMathType,
                                              uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply, .cube = true};
    const Operand operands[] = {
        {"mat1", mat1, IN, FLOATS}, {"mat2", mat2, IN, FLOATS}, {"selfRef", selfRef, IN | OUT, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnInplaceAddmm", operands, SIM_COUNT(operands)));
    SIM_TRY(plan_sum(&op, beta, alpha, cubeMathType));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnInplaceAddmm)
