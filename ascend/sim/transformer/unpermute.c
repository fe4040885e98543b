// MoeTokenUnpermute, which adds up each token's rows with their weights.
#include "op.h"

enum { ROWS, ROW_INDICES, WEIGHTS, RESULT };
enum { MOST_PER_TOKEN = 512 };

// CANN's kernel skips a row whose weight is zero. The documents do not promise that, so here a NaN in it spreads.
static aclError unpermute(const Op *op, const Tensor *t) {
    (void)op;
    int64_t pairs = t[ROWS].dims[0], n = t[ROWS].dims[1], k = t[WEIGHTS].dims[1];
    for (int64_t i = 0; i < pairs; i++) {
        int64_t row = sim_index(&t[ROW_INDICES], i);
        SIM_REQUIRE(row >= 0 && row < pairs, ERR_INVALID,
                    "sortedIndices[%" PRId64 "] is %" PRId64 ", but there are %" PRId64 " rows", i, row, pairs);
    }
    float *sum = sim_floats(2 * n + k), *row = sum + n, *weights = row + n;
    for (int64_t token = 0; token < t[RESULT].dims[0]; token++) {
        sim_load(weights, t[WEIGHTS].data, t[WEIGHTS].dtype, token * k, k);
        memset(sum, 0, (size_t)n * sizeof *sum);
        for (int64_t i = 0; i < k; i++) {
            sim_load(row, t[ROWS].data, t[ROWS].dtype, sim_index(&t[ROW_INDICES], token * k + i) * n, n);
            for (int64_t c = 0; c < n; c++)
                sum[c] += weights[i] * row[c];
        }
        sim_store(t[RESULT].data, t[RESULT].dtype, token * n, sum, n);
    }
    free(sum);
    return ACL_OK;
}

aclnnStatus aclnnMoeTokenUnpermuteGetWorkspaceSize(const aclTensor *permutedTokens, const aclTensor *sortedIndices,
                                                   const aclTensor *probs, bool paddedMode,
                                                   const aclIntArray *restoreShape, aclTensor *out,
                                                   uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = unpermute};
    const Operand operands[] = {{"permutedTokens", permutedTokens, IN, FLOATS},
                                {"sortedIndices", sortedIndices, IN, DTYPE(INT32)},
                                {"probs", probs, IN, FLOATS},
                                {"out", out, OUT | DENSE, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnMoeTokenUnpermute", operands, SIM_COUNT(operands)));
    const Tensor *weights = &op.tensors[WEIGHTS];
    int64_t n = sim_last_dim(&op.tensors[ROWS]);
    SIM_REQUIRE(!paddedMode && !restoreShape, ERR_INVALID, "paddedMode must be false, and restoreShape NULL");
    SIM_REQUIRE(weights->rank == 2 && weights->dims[1] <= MOST_PER_TOKEN, ERR_INVALID,
                "probs must be a matrix with at most %d columns", MOST_PER_TOKEN);
    SIM_TRY(sim_op_dtype(&op, RESULT, ROWS));
    SIM_TRY(sim_op_dims(&op, ROWS, DIMS(sim_elements(weights), n), ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, ROW_INDICES, DIMS(sim_elements(weights)), ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, RESULT, DIMS(weights->dims[0], n), ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMoeTokenUnpermute)
