// MoeInitRoutingV3, which gives each pair of a token and a chosen expert a row, with the rows in order of expert.
#include "op.h"

enum { X, EXPERTS, ROWS, ROW_INDICES, COUNTS, SCALES };
enum { EXPERT_COUNT, FIRST, QUANTIZE }; // ints
enum { MOST_EXPERTS = 10240, COUNT_PER_EXPERT = 1, UNQUANTIZED = -1, DYNAMIC_QUANTIZATION = 1 };

// Sets the counts and the row indices, which are -1 for experts outside the range. The sort is stable.
static aclError sort_by_expert(const Op *op, const Tensor *t) {
    const int32_t *experts = (const int32_t *)t[EXPERTS].data;
    int64_t pairs = sim_elements(&t[EXPERTS]), held = t[COUNTS].dims[0];
    int64_t *counts = memset(t[COUNTS].data, 0, sim_bytes(&t[COUNTS]));
    for (int64_t i = 0; i < pairs; i++) {
        int64_t e = experts[i] - op->ints[FIRST];
        SIM_REQUIRE(experts[i] >= 0 && experts[i] < op->ints[EXPERT_COUNT], ERR_INVALID,
                    "expertIdx[%" PRId64 "] is %d, but there are %" PRId64 " experts", i, experts[i],
                    op->ints[EXPERT_COUNT]);
        if (e >= 0 && e < held)
            counts[e]++;
    }
    int64_t *next = sim_alloc((size_t)held * sizeof *next);
    for (int64_t e = 1; e < held; e++)
        next[e] = next[e - 1] + counts[e - 1];
    for (int64_t i = 0; i < pairs; i++) {
        int64_t e = experts[i] - op->ints[FIRST];
        ((int32_t *)t[ROW_INDICES].data)[i] = e >= 0 && e < held ? (int32_t)next[e]++ : -1;
    }
    free(next);
    return ACL_OK;
}

// The rows and scales that no pair takes are undefined, so they are poisoned.
static aclError route(const Op *op, const Tensor *t) {
    SIM_TRY(sort_by_expert(op, t));
    memset(t[ROWS].data, 0xff, sim_bytes(&t[ROWS]));
    memset(t[SCALES].data, 0xff, sim_bytes(&t[SCALES]));
    int64_t n = t[X].dims[1], k = t[EXPERTS].dims[1], size = n * (int64_t)sim_dtype_size(t[ROWS].dtype);
    float *values = sim_floats(n), scale = 0;
    int8_t *quantized = sim_alloc((size_t)n);
    for (int64_t token = 0; token < t[X].dims[0]; token++) {
        if (op->ints[QUANTIZE]) {
            sim_load(values, t[X].data, t[X].dtype, token * n, n);
            scale = sim_quantize_row(quantized, values, n);
        }
        const void *from = op->ints[QUANTIZE] ? (char *)quantized : t[X].data + token * size;
        for (int64_t i = token * k; i < (token + 1) * k; i++) {
            int64_t row = sim_index(&t[ROW_INDICES], i);
            if (row < 0)
                continue;
            memcpy(t[ROWS].data + row * size, from, (size_t)size);
            if (op->ints[QUANTIZE])
                ((float *)t[SCALES].data)[row] = scale;
        }
    }
    free(values);
    free(quantized);
    return ACL_OK;
}

static aclnnStatus check_range(Op *op, const aclIntArray *handle) {
    const IntArray *range = sim_op_use(op, SIM_INT_ARRAY, "activeExpertRange", handle);
    if (!range)
        return ERR_NULL;
    int64_t experts = op->ints[EXPERT_COUNT];
    SIM_REQUIRE(experts <= MOST_EXPERTS, ERR_TILING, "expertNum must be at most %d", MOST_EXPERTS);
    SIM_REQUIRE(range->count == 2 && range->values[0] >= 0 && range->values[0] < range->values[1] &&
                    range->values[1] <= experts,
                ERR_TILING, "activeExpertRange must be a start and a later end, within %" PRId64 " experts", experts);
    op->ints[FIRST] = range->values[0];
    return sim_op_dims(op, COUNTS, DIMS(range->values[1] - range->values[0]), ERR_TILING);
}

static aclnnStatus check_shapes(const Op *op, int64_t activeNum) {
    const Tensor *x = &op->tensors[X], *experts = &op->tensors[EXPERTS];
    SIM_REQUIRE(x->rank == 2 && experts->rank == 2 && x->dims[0] == experts->dims[0], ERR_TILING,
                "x is %s and expertIdx is %s, but they must be matrices with a row for each token", sim_shape(x).text,
                sim_shape(experts).text);
    int64_t pairs = sim_elements(experts);
    SIM_REQUIRE(activeNum == pairs, ERR_TILING, "activeNum is %" PRId64 ", but must be %" PRId64, activeNum, pairs);
    SIM_TRY(sim_op_dims(op, ROWS, DIMS(pairs, x->dims[1]), ERR_TILING));
    SIM_TRY(sim_op_dims(op, ROW_INDICES, DIMS(pairs), ERR_TILING));
    return sim_op_dims(op, SCALES, DIMS(pairs), ERR_TILING);
}

aclnnStatus aclnnMoeInitRoutingV3GetWorkspaceSize(
    const aclTensor *x, const aclTensor *expertIdx, const aclTensor *scale, const aclTensor *offset, int64_t activeNum,
    int64_t expertCapacity, int64_t expertNum, int64_t dropPadMode, int64_t expertTokensNumType,
    bool expertTokensNumFlag, int64_t quantMode, const aclIntArray *activeExpertRange, int64_t rowIdxType,
    const aclTensor *expandedXOut, const aclTensor *expandedRowIdxOut, const aclTensor *expertTokensCountOut,
    const aclTensor *expandedScaleOut, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    (void)expertCapacity; // CANN does not look at it unless it drops tokens.
    bool quantize = quantMode == DYNAMIC_QUANTIZATION;
    Op op = {.compute = route, .ints = {[EXPERT_COUNT] = expertNum, [QUANTIZE] = quantize}};
    const Operand operands[] = {{"x", x, IN | DENSE, FLOATS},
                                {"expertIdx", expertIdx, IN | DENSE, DTYPE(INT32)},
                                {"expandedXOut", expandedXOut, OUT | DENSE, quantize ? DTYPE(INT8) : FLOATS},
                                {"expandedRowIdxOut", expandedRowIdxOut, OUT | DENSE, DTYPE(INT32)},
                                {"expertTokensCountOut", expertTokensCountOut, OUT | DENSE, DTYPE(INT64)},
                                {"expandedScaleOut", expandedScaleOut, OUT | DENSE, DTYPE(FLOAT)}};
    SIM_TRY(sim_op_begin(&op, "aclnnMoeInitRoutingV3", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(quantize || quantMode == UNQUANTIZED, ERR_TILING, "quantMode must be -1 or 1");
    SIM_REQUIRE(dropPadMode == 0 && expertTokensNumFlag, ERR_TILING,
                "dropPadMode must be 0, and expertTokensNumFlag true");
    SIM_REQUIRE(expertTokensNumType == COUNT_PER_EXPERT && rowIdxType == 0, ERR_TILING,
                "only expertTokensNumType 1 and rowIdxType 0 are simulated");
    SIM_REQUIRE(!scale && !offset, ERR_INVALID, "scale and offset are not simulated");
    if (!quantize)
        SIM_TRY(sim_op_dtype(&op, ROWS, X));
    SIM_TRY(check_range(&op, activeExpertRange));
    SIM_TRY(check_shapes(&op, activeNum));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMoeInitRoutingV3)
