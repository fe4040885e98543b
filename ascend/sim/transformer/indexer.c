// LightningIndexer, on a paged cache.
#include "latent.h"

enum { QUERIES, KEYS, WEIGHTS, QUERY_ENDS, KEY_LENGTHS, BLOCKS, POSITIONS, SCORES };
enum { INDEX_SIZE = 128, INDEX_HEADS = 64, MAX_COUNT = 2048 };

static SparseBatch batch_of(const Tensor *t) {
    return (SparseBatch){&t[QUERIES], &t[KEYS], &t[BLOCKS], &t[QUERY_ENDS], &t[KEY_LENGTHS]};
}

// Sets best to the count positions among keys that a token scores highest.
static void choose(int64_t *best, int64_t count, const Tensor *t, int64_t token, const Tensor *keys) {
    int64_t heads = t[QUERIES].dims[1], n = keys->dims[0];
    float *scores = sim_floats((1 + heads) * n), *products = scores + n, weights[INDEX_HEADS];
    sim_load(weights, t[WEIGHTS].data, t[WEIGHTS].dtype, token * heads, heads);
    sim_multiply(products, &t[QUERIES], token * heads, heads, keys);
    for (int64_t h = 0; h < heads; h++)
        for (int64_t j = 0; j < n; j++)
            scores[j] += weights[h] * (products[h * n + j] < 0 ? 0 : products[h * n + j]);
    sim_top_k(best, count, scores, n, true);
    free(scores);
}

// The documents promise no order, so a token that takes all its positions gets them last first, and needs no scores.
static void index_sequence(const Tensor *t, const Span *s) {
    int64_t count = sim_last_dim(&t[POSITIONS]), best[MAX_COUNT];
    Tensor keys = latent_gather(&t[KEYS], s);
    for (int64_t i = 0; i < s->tokens; i++) {
        int64_t token = s->first_token + i, visible = keys.dims[0] = span_visible(s, i);
        int32_t *positions = (int32_t *)t[POSITIONS].data + token * count;
        if (visible > count)
            choose(best, count, t, token, &keys);
        for (int64_t j = 0; j < count; j++)
            positions[j] = (int32_t)(visible > count ? best[j] : sim_max(visible - 1 - j, -1));
    }
    free(keys.data);
}

static aclError compute(const Op *op, const Tensor *t) {
    (void)op;
    SparseBatch batch = batch_of(t);
    for (int64_t i = 0; i < t[BLOCKS].dims[0]; i++) {
        Span s;
        SIM_TRY(sparse_span(&batch, i, &s));
        index_sequence(t, &s);
    }
    memset(t[SCORES].data, 0xff, sim_bytes(&t[SCORES]));
    return ACL_OK;
}

aclnnStatus aclnnLightningIndexerGetWorkspaceSize(INDEXER_PARAMETERS, uint64_t *workspaceSize,
                                                  aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = compute, .cube = true};
    const Operand operands[] = {
        [QUERIES] = {"query", query, IN | DENSE, HALVES},
        [KEYS] = {"key", key, IN | DENSE, HALVES},
        [WEIGHTS] = {"weights", weights, IN | DENSE, HALVES},
        [QUERY_ENDS] = {"actualSeqLengthsQuery", actualSeqLengthsQuery, IN | DENSE, DTYPE(INT32)},
        [KEY_LENGTHS] = {"actualSeqLengthsKey", actualSeqLengthsKey, IN | DENSE, DTYPE(INT32)},
        [BLOCKS] = {"blockTable", blockTable, IN | DENSE, DTYPE(INT32)},
        [POSITIONS] = {"sparseIndicesOut", sparseIndicesOut, OUT | DENSE, DTYPE(INT32)},
        [SCORES] = {"sparseValuesOut", sparseValuesOut, OUT | DENSE, HALVES},
    };
    SIM_TRY(sim_op_begin(&op, "aclnnLightningIndexer", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_op_dtype(&op, KEYS, QUERIES));
    SIM_TRY(sim_op_dtype(&op, WEIGHTS, QUERIES));
    SIM_TRY(sim_op_dtype(&op, SCORES, QUERIES));
    SIM_TRY(sparse_check_modes(layoutQuery, layoutKey, sparseMode, preTokens, nextTokens));
    SIM_REQUIRE(!returnValues, ERR_TILING, "a paged cache takes no returnValues");
    SIM_REQUIRE(sparseCount >= 1 && sparseCount <= MAX_COUNT, ERR_TILING,
                "sparseCount is %" PRId64 ", but must be from 1 to %d", sparseCount, MAX_COUNT);

    const Tensor *q = &op.tensors[QUERIES];
    int64_t tokens = q->dims[0], heads = q->dims[1], fewest = sim_release() >= CANN_9_1 ? 1 : INDEX_HEADS;
    SIM_REQUIRE(sim_same_dims(q, DIMS(tokens, heads, INDEX_SIZE)) && tokens >= 1, ERR_TILING,
                "query is %s, but must be [T,N,%d]", sim_shape(q).text, INDEX_SIZE);
    SIM_REQUIRE(heads >= fewest && heads <= INDEX_HEADS, ERR_TILING,
                "query has %" PRId64 " heads, but this release takes %" PRId64 " to %d", heads, fewest, INDEX_HEADS);
    SparseBatch batch = batch_of(op.tensors);
    SIM_TRY(sparse_check_batch(&batch, INDEX_SIZE));
    SIM_TRY(sim_op_dims(&op, WEIGHTS, DIMS(tokens, heads), ERR_TILING));
    SIM_TRY(sim_op_dims(&op, POSITIONS, DIMS(tokens, 1, sparseCount), ERR_TILING));
    SIM_TRY(sim_op_dims(&op, SCORES, DIMS(tokens, 1, sparseCount), ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnLightningIndexer)
