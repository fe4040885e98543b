// Quantize and DynamicQuant, to int8.
#include "op.h"

enum { X, RESULT, SCALES, ZERO_POINTS };

#define ZERO_POINT_DTYPES (DTYPE(INT32) | DTYPE(INT8) | DTYPE(UINT8) | DTYPE(BF16))

static aclError quantize(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[X]);
    float scale, zero_point = 0, *row = sim_floats(n);
    sim_convert(&scale, ACL_FLOAT, t[SCALES].data, t[SCALES].dtype, 1);
    if (op->operands[ZERO_POINTS].handle)
        sim_convert(&zero_point, ACL_FLOAT, t[ZERO_POINTS].data, t[ZERO_POINTS].dtype, 1);
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(row, t[X].data, t[X].dtype, r * n, n);
        for (int64_t i = 0; i < n; i++)
            ((int8_t *)t[RESULT].data)[r * n + i] = sim_to_int8(row[i] / scale + zero_point);
    }
    free(row);
    return ACL_OK;
}

aclnnStatus aclnnQuantizeGetWorkspaceSize(const aclTensor *x, const aclTensor *scales, const aclTensor *zeroPoints,
                                          aclDataType dtype, int32_t axis, aclTensor *out, uint64_t *workspaceSize,
                                          aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = quantize};
    const Operand operands[] = {{"x", x, IN, FLOATS},
                                {"out", out, OUT, DTYPE(INT8)},
                                {"scales", scales, IN, FLOATS},
                                {"zeroPoints", zeroPoints, IN | OPTIONAL, ZERO_POINT_DTYPES}};
    SIM_TRY(sim_op_begin(&op, "aclnnQuantize", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(dtype == ACL_INT8, ERR_INVALID, "dtype is %s, but out is int8", sim_dtype_name(dtype));
    SIM_TRY(sim_axis(&op.tensors[X], &(int64_t){axis}));
    if (op.tensors[X].dtype != ACL_FLOAT)
        SIM_TRY(sim_op_dtype(&op, SCALES, X));
    // The documents give this rule one way round, and CANN's code enforces it both ways.
    if (zeroPoints && (op.tensors[SCALES].dtype == ACL_BF16 || op.tensors[ZERO_POINTS].dtype == ACL_BF16))
        SIM_TRY(sim_op_dtype(&op, ZERO_POINTS, SCALES));
    if (op.tensors[SCALES].dtype == ACL_BF16)
        SIM_TRY(sim_op_dtype(&op, X, SCALES));
    const Tensor one = {.rank = 1, .dims = {1}};
    SIM_TRY(sim_op_dims(&op, SCALES, &one, ERR_INVALID));
    if (zeroPoints)
        SIM_TRY(sim_op_dims(&op, ZERO_POINTS, &one, ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, RESULT, &op.tensors[X], ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnQuantize)

static aclError quantize_rows(const Op *op, const Tensor *t) {
    (void)op;
    int64_t n = sim_last_dim(&t[X]);
    float *row = sim_floats(n), *scales = (float *)t[SCALES].data;
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(row, t[X].data, t[X].dtype, r * n, n);
        scales[r] = sim_quantize_row((int8_t *)t[RESULT].data + r * n, row, n);
    }
    free(row);
    return ACL_OK;
}

aclnnStatus aclnnDynamicQuantGetWorkspaceSize(const aclTensor *x, const aclTensor *smoothScales, const aclTensor *yOut,
                                              const aclTensor *scaleOut, uint64_t *workspaceSize,
                                              aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = quantize_rows};
    const Operand operands[] = {
        {"x", x, IN, HALVES}, {"yOut", yOut, OUT, DTYPE(INT8)}, {"scaleOut", scaleOut, OUT, DTYPE(FLOAT)}};
    SIM_TRY(sim_op_begin(&op, "aclnnDynamicQuant", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!smoothScales, ERR_INVALID, "smoothScales is not simulated");
    Tensor rows = op.tensors[X];
    SIM_REQUIRE(rows.rank >= 2, ERR_INVALID, "x needs 2 or more dims");
    rows.rank--;
    SIM_TRY(sim_op_dims(&op, RESULT, &op.tensors[X], ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, SCALES, &rows, ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnDynamicQuant)
