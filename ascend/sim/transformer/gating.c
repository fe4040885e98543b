// MoeGatingTopKSoftmaxV2 and MoeGatingTopK, which choose each token's experts and weigh them.
#include "op.h"

enum { X, WEIGHTS, EXPERTS, SCORES, BIAS };
enum { RENORM, WANT_SCORES, SIGMOID, GROUPS, TOP_GROUPS, BEST_TWO }; // ints
enum { SCALE, EPSILON };                                             // reals
enum { MOST_CHOSEN = 1024, MOST_EXPERTS = 2048, GROUP_ALIGNMENT = 32 };

static void softmax(float *row, int64_t n) {
    float largest, sum = sim_exp_shifted(row, n, &largest);
    for (int64_t i = 0; i < n; i++)
        row[i] /= sum;
}

// Scores that were not asked for are undefined, so they are poisoned.
static void store_token(const Op *op, const Tensor *t, int64_t r, const int64_t *chosen, const float *weights,
                        const float *scores) {
    int64_t n = sim_last_dim(&t[X]), k = sim_last_dim(&t[WEIGHTS]);
    sim_store(t[WEIGHTS].data, t[WEIGHTS].dtype, r * k, weights, k);
    for (int64_t i = 0; i < k; i++)
        ((int32_t *)t[EXPERTS].data)[r * k + i] = (int32_t)chosen[i];
    if (op->ints[WANT_SCORES])
        sim_store(t[SCORES].data, ACL_FLOAT, r * n, scores, n);
    else if (r == 0)
        memset(t[SCORES].data, 0xff, sim_bytes(&t[SCORES]));
}

static aclnnStatus check_outputs(const Op *op, int64_t k) {
    Tensor want = op->tensors[X];
    want.dims[want.rank - 1] = k;
    SIM_TRY(sim_op_dtype(op, WEIGHTS, X));
    SIM_TRY(sim_op_dims(op, WEIGHTS, &want, ERR_TILING));
    return sim_op_dims(op, EXPERTS, &want, ERR_TILING);
}

static aclError gate_by_softmax(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[X]), k = sim_last_dim(&t[WEIGHTS]), chosen[MOST_CHOSEN];
    float *scores = sim_floats(n + k), *weights = scores + n;
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(scores, t[X].data, t[X].dtype, r * n, n);
        if (!op->ints[RENORM])
            softmax(scores, n);
        sim_top_k(chosen, k, scores, n, true);
        for (int64_t i = 0; i < k; i++)
            weights[i] = scores[chosen[i]];
        if (op->ints[RENORM])
            softmax(weights, k);
        store_token(op, t, r, chosen, weights, scores);
    }
    free(scores);
    return ACL_OK;
}

aclnnStatus aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize(const aclTensor *x, const aclTensor *finished, int64_t k,
                                                        int64_t renorm, bool outputSoftmaxResultFlag,
                                                        const aclTensor *yOut, const aclTensor *expertIdxOut,
                                                        const aclTensor *softmaxResultOut, uint64_t *workspaceSize,
                                                        aclOpExecutor **executor) {
    SIM_ENTER();
    bool want_scores = outputSoftmaxResultFlag && renorm == 0;
    Op op = {.compute = gate_by_softmax, .ints = {[RENORM] = renorm, [WANT_SCORES] = want_scores}};
    const Operand operands[] = {
        {"x", x, IN, FLOATS},
        {"yOut", yOut, OUT | DENSE, FLOATS},
        {"expertIdxOut", expertIdxOut, OUT | DENSE, DTYPE(INT32)},
        {"softmaxResultOut", softmaxResultOut, OUT | DENSE | (want_scores ? 0 : OPTIONAL), DTYPE(FLOAT)}};
    SIM_TRY(sim_op_begin(&op, "aclnnMoeGatingTopKSoftmaxV2", operands, SIM_COUNT(operands)));
    const Tensor *logits = &op.tensors[X];
    int64_t most = sim_min(sim_last_dim(logits), MOST_CHOSEN);
    SIM_REQUIRE(!finished, ERR_INVALID, "finished is not simulated");
    SIM_REQUIRE(logits->rank == 2 || logits->rank == 3, ERR_TILING, "x needs 2 or 3 dims");
    SIM_REQUIRE(renorm == 0 || renorm == 1, ERR_TILING, "renorm must be 0 or 1");
    SIM_REQUIRE(k >= 1 && k <= most, ERR_TILING, "k is %" PRId64 ", but must be from 1 to %" PRId64, k, most);
    SIM_TRY(check_outputs(&op, k));
    if (want_scores)
        SIM_TRY(sim_op_dims(&op, SCORES, logits, ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMoeGatingTopKSoftmaxV2)

// Chooses k experts from the best groups. It overwrites the scores.
static void choose_in_groups(const Op *op, int64_t *chosen, int64_t k, float *scores, int64_t n) {
    int64_t groups = op->ints[GROUPS], size = n / groups, best[2], candidates[MOST_EXPERTS], count = 0;
    float group_scores[MOST_EXPERTS / GROUP_ALIGNMENT];
    bool kept[MOST_EXPERTS / GROUP_ALIGNMENT] = {0};
    for (int64_t g = 0; g < groups; g++) {
        const float *group = scores + g * size;
        sim_top_k(best, 2, group, size, true);
        group_scores[g] = group[best[0]] + (op->ints[BEST_TWO] ? group[best[1]] : 0);
    }
    sim_top_k(chosen, op->ints[TOP_GROUPS], group_scores, groups, true);
    for (int64_t i = 0; i < op->ints[TOP_GROUPS]; i++)
        kept[chosen[i]] = true;
    for (int64_t e = 0; e < n; e++) {
        if (kept[e / size]) {
            scores[count] = scores[e];
            candidates[count++] = e;
        }
    }
    sim_top_k(chosen, k, scores, count, true);
    for (int64_t i = 0; i < k; i++)
        chosen[i] = candidates[chosen[i]];
}

// The documented formula has the bias in the weights, and normalises all of them. This follows CANN's kernel:
// the bias affects only the choice, and only sigmoid weights are normalised.
static aclError gate_in_groups(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[X]), k = sim_last_dim(&t[WEIGHTS]), chosen[MOST_EXPERTS];
    float *scores = sim_floats(3 * n + k), *bias = scores + n, *biased = bias + n, *weights = biased + n;
    if (op->operands[BIAS].handle)
        sim_load(bias, t[BIAS].data, t[BIAS].dtype, 0, n);
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(scores, t[X].data, t[X].dtype, r * n, n);
        if (!op->ints[SIGMOID])
            softmax(scores, n);
        for (int64_t e = 0; e < n; e++) {
            scores[e] = op->ints[SIGMOID] ? sim_sigmoid(scores[e]) : scores[e];
            biased[e] = scores[e] + bias[e];
        }
        choose_in_groups(op, chosen, k, biased, n);
        float sum = 0;
        for (int64_t i = 0; i < k; i++)
            sum += scores[chosen[i]];
        float divisor = op->ints[SIGMOID] ? sum + (float)op->reals[EPSILON] : 1;
        for (int64_t i = 0; i < k; i++)
            weights[i] = scores[chosen[i]] / divisor * (float)op->reals[SCALE];
        store_token(op, t, r, chosen, weights, scores);
    }
    free(scores);
    return ACL_OK;
}

static aclnnStatus check_groups(int64_t experts, int64_t k, int64_t kGroup, int64_t groupCount) {
    SIM_REQUIRE(groupCount >= 1 && experts % groupCount == 0 && experts / groupCount > 2, ERR_TILING,
                "%" PRId64 " experts do not form %" PRId64 " equal groups of more than 2", experts, groupCount);
    int64_t size = experts / groupCount;
    SIM_REQUIRE((int64_t)sim_align((uint64_t)size, GROUP_ALIGNMENT) * groupCount <= MOST_EXPERTS, ERR_TILING,
                "with each group rounded up to a multiple of %d, there are more than %d experts", GROUP_ALIGNMENT,
                MOST_EXPERTS);
    SIM_REQUIRE(kGroup >= 1 && kGroup <= groupCount, ERR_TILING, "kGroup must be from 1 to %" PRId64, groupCount);
    SIM_REQUIRE(k >= 1 && k <= kGroup * size, ERR_TILING, "k is %" PRId64 ", but must be from 1 to %" PRId64, k,
                kGroup * size);
    return ACL_OK;
}

aclnnStatus aclnnMoeGatingTopKGetWorkspaceSize(const aclTensor *x, const aclTensor *bias, int64_t k, int64_t kGroup,
                                               int64_t groupCount, int64_t groupSelectMode, int64_t renorm,
                                               int64_t normType, bool outFlag, double routedScalingFactor, double eps,
                                               const aclTensor *yOut, const aclTensor *expertIdxOut,
                                               const aclTensor *outOut, uint64_t *workspaceSize,
                                               aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = gate_in_groups,
             .ints = {[WANT_SCORES] = outFlag,
                      [SIGMOID] = normType,
                      [GROUPS] = groupCount,
                      [TOP_GROUPS] = kGroup,
                      [BEST_TWO] = groupSelectMode},
             .reals = {[SCALE] = routedScalingFactor, [EPSILON] = eps}};
    const Operand operands[] = {{"x", x, IN, FLOATS},
                                {"yOut", yOut, OUT | DENSE, FLOATS},
                                {"expertIdxOut", expertIdxOut, OUT | DENSE, DTYPE(INT32)},
                                {"outOut", outOut, OUT | DENSE, DTYPE(FLOAT)},
                                {"bias", bias, IN | OPTIONAL, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnMoeGatingTopK", operands, SIM_COUNT(operands)));
    const Tensor *logits = &op.tensors[X];
    SIM_REQUIRE(logits->rank == 2, ERR_TILING, "x needs 2 dims");
    SIM_REQUIRE(renorm == 0, ERR_TILING, "renorm must be 0");
    SIM_REQUIRE((normType == 0 || normType == 1) && (groupSelectMode == 0 || groupSelectMode == 1), ERR_TILING,
                "normType and groupSelectMode must be 0 or 1");
    SIM_TRY(check_groups(logits->dims[1], k, kGroup, groupCount));
    if (bias) {
        SIM_TRY(sim_op_dtype(&op, BIAS, X));
        SIM_TRY(sim_op_dims(&op, BIAS, DIMS(logits->dims[1]), ERR_TILING));
    }
    SIM_TRY(check_outputs(&op, k));
    SIM_TRY(sim_op_dims(&op, SCORES, logits, ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMoeGatingTopK)
