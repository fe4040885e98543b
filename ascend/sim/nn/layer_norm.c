// LayerNorm over the last dim.
#include "op.h"

enum { X, WEIGHT, BIAS, RESULT };
enum { EPSILON }; // reals

static aclError normalise(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[X]);
    float *x = sim_floats(3 * n), *weight = x + n, *bias = weight + n;
    sim_load(weight, t[WEIGHT].data, t[WEIGHT].dtype, 0, n);
    sim_load(bias, t[BIAS].data, t[BIAS].dtype, 0, n);
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(x, t[X].data, t[X].dtype, r * n, n);
        float mean = 0, variance = 0;
        for (int64_t i = 0; i < n; i++)
            mean += x[i] / (float)n;
        for (int64_t i = 0; i < n; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (float)n;
        float rstd = 1 / sqrtf(variance + (float)op->reals[EPSILON]);
        for (int64_t i = 0; i < n; i++)
            x[i] = (x[i] - mean) * rstd * weight[i] + bias[i];
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, x, n);
    }
    free(x);
    return ACL_OK;
}

aclnnStatus aclnnLayerNormGetWorkspaceSize(const aclTensor *input, const aclIntArray *normalizedShape,
                                           const aclTensor *weight, const aclTensor *bias, double eps, aclTensor *out,
                                           aclTensor *meanOut, aclTensor *rstdOut, uint64_t *workspaceSize,
                                           aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = normalise, .reals = {[EPSILON] = eps}};
    const Operand operands[] = {
        {"input", input, IN, FLOATS}, {"weight", weight, IN, FLOATS}, {"bias", bias, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnLayerNorm", operands, SIM_COUNT(operands)));
    const IntArray *shape = sim_op_use(&op, SIM_INT_ARRAY, "normalizedShape", normalizedShape);
    if (!shape)
        return ERR_NULL;
    int64_t n = sim_last_dim(&op.tensors[X]);
    SIM_REQUIRE(!meanOut && !rstdOut, ERR_INVALID, "meanOut and rstdOut are not simulated");
    SIM_REQUIRE(shape->count == 1 && shape->values[0] == n, ERR_INVALID,
                "normalizedShape is simulated only as the last dim, [%" PRId64 "]", n);
    if (op.tensors[WEIGHT].dtype != ACL_FLOAT)
        SIM_TRY(sim_op_dtype(&op, WEIGHT, X));
    SIM_TRY(sim_op_dtype(&op, BIAS, WEIGHT));
    SIM_TRY(sim_op_dtype(&op, RESULT, X));
    SIM_TRY(sim_op_dims(&op, WEIGHT, DIMS(n), ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, BIAS, DIMS(n), ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, RESULT, &op.tensors[X], ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnLayerNorm)
