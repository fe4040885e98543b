// AddRmsNormQuant and AddRmsNormDynamicQuant, with one quantized result.
#include "op.h"

// The static operator reads SCALES and ZERO_POINTS. The dynamic one writes SCALES, and has SECOND_SCALES in that place.
enum { X1, X2, GAMMA, SUM, Y1, Y2, SCALES, ZERO_POINTS, SECOND_SCALES = ZERO_POINTS };
enum { EPSILON }; // reals

// The documents do not say where the kernels round, so these round as the separate operators do. The second results
// mean nothing, and are poisoned.
static aclError normalise(const Op *op, const Tensor *t) {
    bool dynamic = op->operands[SCALES].use & OUT;
    aclDataType dtype = t[X1].dtype;
    int64_t n = sim_last_dim(&t[X1]);
    float *gamma = sim_floats(5 * n), *x = gamma + n, *addend = x + n, *scales = addend + n, *zero_points = scales + n;
    sim_load(gamma, t[GAMMA].data, dtype, 0, n);
    memset(t[Y2].data, 0xff, sim_bytes(&t[Y2]));
    if (dynamic) {
        memset(t[SECOND_SCALES].data, 0xff, sim_bytes(&t[SECOND_SCALES]));
    } else {
        sim_convert(scales, ACL_FLOAT, t[SCALES].data, t[SCALES].dtype, n);
        sim_convert(zero_points, ACL_FLOAT, t[ZERO_POINTS].data, t[ZERO_POINTS].dtype, n);
    }
    for (int64_t r = 0; r < sim_rows(&t[X1]); r++) {
        sim_load(x, t[X1].data, dtype, r * n, n);
        sim_load(addend, t[X2].data, dtype, r * n, n);
        for (int64_t i = 0; i < n; i++)
            x[i] += addend[i];
        sim_round(x, dtype, n);
        sim_store(t[SUM].data, dtype, r * n, x, n);
        float squares = 0;
        for (int64_t i = 0; i < n; i++)
            squares += x[i] * x[i];
        float rstd = 1 / sqrtf(squares / (float)n + (float)op->reals[EPSILON]);
        for (int64_t i = 0; i < n; i++)
            x[i] = x[i] * rstd * gamma[i];
        sim_round(x, dtype, n);
        int8_t *y = (int8_t *)t[Y1].data + r * n;
        if (dynamic)
            ((float *)t[SCALES].data)[r] = sim_quantize_row(y, x, n);
        else
            for (int64_t i = 0; i < n; i++)
                y[i] = sim_to_int8(x[i] / scales[i] + zero_points[i]);
    }
    free(gamma);
    return ACL_OK;
}

static aclnnStatus check_norm(const Op *op) {
    const Tensor *x = &op->tensors[X1];
    SIM_REQUIRE(x->rank >= 2, ERR_TILING, "x1 needs 2 or more dims");
    for (int i = X2; i <= SUM; i++)
        SIM_TRY(sim_op_dtype(op, i, X1));
    for (int i = X2; i <= Y1; i++)
        SIM_TRY(sim_op_dims(op, i, i == GAMMA ? DIMS(sim_last_dim(x)) : x, ERR_TILING));
    return ACL_OK;
}

#define NORM_OPERANDS                                                                                          \
    {"x1", x1, IN, HALVES}, {"x2", x2, IN, HALVES}, {"gamma", gamma, IN, HALVES}, {"xOut", xOut, OUT, HALVES}, \
        {"y1Out", y1Out, OUT, DTYPE(INT8)}, {"y2Out", y2Out, OUT, DTYPE(INT8)}

aclnnStatus aclnnAddRmsNormQuantGetWorkspaceSize(const aclTensor *x1, const aclTensor *x2, const aclTensor *gamma,
                                                 const aclTensor *scales1, const aclTensor *scales2,
                                                 const aclTensor *zeroPoints1, const aclTensor *zeroPoints2,
                                                 int64_t axis, double epsilon, bool divMode, aclTensor *y1Out,
                                                 aclTensor *y2Out, aclTensor *xOut, uint64_t *workspaceSize,
                                                 aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = normalise, .reals = {[EPSILON] = epsilon}};
    const Operand operands[] = {NORM_OPERANDS,
                                {"scales1", scales1, IN, DTYPE(FLOAT) | DTYPE(BF16)},
                                {"zeroPoints1", zeroPoints1, IN, DTYPE(INT32) | DTYPE(BF16)}};
    SIM_TRY(sim_op_begin(&op, "aclnnAddRmsNormQuant", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!scales2 && !zeroPoints2, ERR_INVALID, "a second result is not simulated");
    SIM_REQUIRE(axis == -1 && divMode, ERR_TILING, "axis must be -1, and divMode true");
    SIM_TRY(check_norm(&op));
    for (int i = SCALES; i <= ZERO_POINTS; i++) {
        SIM_REQUIRE((op.tensors[i].dtype == ACL_BF16) == (op.tensors[X1].dtype == ACL_BF16), ERR_INVALID,
                    "%s must be bfloat16 if x1 is, and only then", op.operands[i].name);
        SIM_TRY(sim_op_dims(&op, i, &op.tensors[GAMMA], ERR_TILING));
    }
    SIM_TRY(sim_op_dims(&op, Y2, &op.tensors[Y1], ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnAddRmsNormQuant)

aclnnStatus aclnnAddRmsNormDynamicQuantGetWorkspaceSize(const aclTensor *x1, const aclTensor *x2,
                                                        const aclTensor *gamma, const aclTensor *smoothScale1,
                                                        const aclTensor *smoothScale2, double epsilon, aclTensor *y1Out,
                                                        aclTensor *y2Out, aclTensor *xOut, aclTensor *scale1Out,
                                                        aclTensor *scale2Out, uint64_t *workspaceSize,
                                                        aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = normalise, .reals = {[EPSILON] = epsilon}};
    const Operand operands[] = {
        NORM_OPERANDS, {"scale1Out", scale1Out, OUT, DTYPE(FLOAT)}, {"scale2Out", scale2Out, OUT, DTYPE(FLOAT)}};
    SIM_TRY(sim_op_begin(&op, "aclnnAddRmsNormDynamicQuant", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!smoothScale1 && !smoothScale2, ERR_INVALID, "smoothing is not simulated");
    SIM_TRY(check_norm(&op));
    Tensor rows = op.tensors[X1];
    rows.rank--;
    SIM_TRY(sim_op_dims(&op, Y2, DIMS(1), ERR_TILING));
    SIM_TRY(sim_op_dims(&op, SCALES, &rows, ERR_TILING));
    SIM_TRY(sim_op_dims(&op, SECOND_SCALES, &rows, ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnAddRmsNormDynamicQuant)
