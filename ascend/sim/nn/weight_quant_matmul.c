// WeightQuantBatchMatmulV2, which multiplies 16-bit floats by int8 or int4 weights.
#include "op.h"

enum { X, WEIGHT, SCALE, RESULT, OFFSET, BIAS };
enum { MOST_K_OR_N = 65535, GROUP_MULTIPLE = 32 };

static aclError multiply(const Op *op, const Tensor *t) {
    int64_t m = t[X].dims[0], k = t[X].dims[1], n = t[RESULT].dims[1];
    const Tensor *offset = op->operands[OFFSET].handle ? &t[OFFSET] : NULL;
    Tensor w = sim_antiquantize(&t[WEIGHT], &t[SCALE], offset, 0, op->ints[0] ? op->ints[0] : k);
    float *bias = sim_floats((1 + sim_min(m, BAND)) * n), *out = bias + n;
    if (op->operands[BIAS].handle)
        sim_load(bias, t[BIAS].data, t[BIAS].dtype, 0, n);
    for (int64_t first = 0; first < m; first += BAND) {
        int64_t rows = sim_min(BAND, m - first);
        sim_multiply(out, &t[X], first, rows, &w);
        for (int64_t i = 0; i < rows * n; i++)
            out[i] += bias[i % n];
        sim_jitter(out, rows * n, t[RESULT].dtype, (uint64_t)(m << 24 | first));
        sim_store(t[RESULT].data, t[RESULT].dtype, first * n, out, rows * n);
    }
    free(bias);
    free(w.data);
    return ACL_OK;
}

static aclnnStatus check_shapes(const Op *op, int64_t group) {
    const Tensor *t = op->tensors;
    SIM_REQUIRE(t[X].rank == 2 && t[WEIGHT].rank == 2 && sim_elements(&t[X]) && sim_elements(&t[WEIGHT]), ERR_INVALID,
                "x and weight must be matrices, and not empty");
    int64_t k = t[X].dims[1], n = sim_outputs(&t[WEIGHT]);
    SIM_REQUIRE(k == t[WEIGHT].dims[0], ERR_INVALID, "k is %" PRId64 " in x, but %" PRId64 " in weight", k,
                t[WEIGHT].dims[0]);
    SIM_REQUIRE(k <= MOST_K_OR_N && n <= MOST_K_OR_N, ERR_INVALID, "k and n must be at most %d", MOST_K_OR_N);
    SIM_REQUIRE(group >= 0 && group < k && group % GROUP_MULTIPLE == 0, ERR_INVALID,
                "antiquantGroupSize is %" PRId64 ", but must be 0, or a multiple of %d below k", group, GROUP_MULTIPLE);
    const Tensor *scales = DIMS(group ? (k + group - 1) / group : 1, n), *outputs = DIMS(n);
    SIM_TRY(sim_op_dims(op, SCALE, !group && t[SCALE].rank == 1 ? outputs : scales, ERR_INVALID));
    if (op->operands[OFFSET].handle)
        SIM_TRY(sim_op_dims(op, OFFSET, &t[SCALE], ERR_INVALID));
    if (op->operands[BIAS].handle)
        SIM_TRY(sim_op_dims(op, BIAS, t[BIAS].rank == 1 ? outputs : DIMS(1, n), ERR_INVALID));
    return sim_op_dims(op, RESULT, DIMS(t[X].dims[0], n), ERR_INVALID);
}

aclnnStatus aclnnWeightQuantBatchMatmulV2GetWorkspaceSize(const aclTensor *x, const aclTensor *weight,
                                                          const aclTensor *antiquantScale,
                                                          const aclTensor *antiquantOffset, const aclTensor *quantScale,
                                                          const aclTensor *quantOffset, const aclTensor *bias,
                                                          int antiquantGroupSize, const aclTensor *y,
                                                          uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply, .cube = true, .ints = {antiquantGroupSize}};
    const Operand operands[] = {{"x", x, IN | DENSE, HALVES},
                                {"weight", weight, IN | DENSE, DTYPE(INT8) | DTYPE(INT32)},
                                {"antiquantScale", antiquantScale, IN | DENSE, HALVES},
                                {"y", y, OUT | DENSE, HALVES},
                                {"antiquantOffset", antiquantOffset, IN | DENSE | OPTIONAL, HALVES},
                                {"bias", bias, IN | DENSE | OPTIONAL, DTYPE(FLOAT16) | DTYPE(FLOAT)}};
    SIM_TRY(sim_op_begin(&op, "aclnnWeightQuantBatchMatmulV2", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!quantScale && !quantOffset, ERR_INVALID, "a quantized y is not simulated");
    for (int i = SCALE; i <= OFFSET; i++)
        if (operands[i].handle)
            SIM_TRY(sim_op_dtype(&op, i, X));
    SIM_REQUIRE(!bias || (op.tensors[BIAS].dtype == ACL_FLOAT) == (op.tensors[X].dtype == ACL_BF16), ERR_INVALID,
                "bias must be float32 for a bfloat16 x, and float16 for a float16 one");
    SIM_TRY(check_shapes(&op, antiquantGroupSize));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnWeightQuantBatchMatmulV2)
