// FusedInferAttentionScoreV3 on latents: the absorbed form of latent attention, in layout TND.
#include "latent.h"

enum { MAX_SEQUENCES = 4096, MAX_TOKENS = 1 << 19, EARLY_MAX_QUERIES = 16, MOST_SPLITS = 16 };
enum { SPARSE_NONE = 0, SPARSE_CAUSAL = 3 };

static aclError compute(const Op *op, const Tensor *t) {
    const int64_t *keys = op->lengths, *ends = keys + op->ints[SEQUENCES];
    if (op->operands[MASK].handle)
        SIM_TRY(attention_check_mask(t[MASK].data));
    for (int64_t i = 0, first = 0; i < op->ints[SEQUENCES]; first = ends[i++]) {
        Span s = {first, ends[i] - first, keys[i], (const int32_t *)t[TABLE].data + i * t[TABLE].dims[1]};
        SIM_TRY(latent_attend(op, t, &s, NULL));
    }
    return ACL_OK;
}

aclnnStatus latent_check_queries(const Op *op) {
    const Tensor *q = &op->tensors[QUERY];
    const int others[] = {KEY, VALUE, RESULT, QUERY_ROPE, KEY_ROPE};
    for (size_t i = 0; i < SIM_COUNT(others); i++)
        SIM_TRY(sim_op_dtype(op, others[i], QUERY));
    int64_t tokens = q->dims[0], heads = q->dims[1];
    SIM_REQUIRE(q->rank == 3 && tokens >= 1 && tokens <= MAX_TOKENS && q->dims[2] == LATENT_SIZE, ERR_TILING,
                "query is %s, but must be [T,N,512] with T from 1 to %d", sim_shape(q).text, MAX_TOKENS);
    SIM_REQUIRE(heads >= 1 && heads <= LATENT_MAX_HEADS && !(heads & (heads - 1)), ERR_TILING,
                "query has %" PRId64 " heads, but needs a power of two up to %d", heads, LATENT_MAX_HEADS);
    SIM_TRY(sim_op_dims(op, QUERY_ROPE, DIMS(tokens, heads, ROPE_SIZE), ERR_TILING));
    SIM_TRY(sim_op_dims(op, VALUE, &op->tensors[KEY], ERR_TILING));
    return sim_op_dims(op, RESULT, q, ERR_TILING);
}

static aclnnStatus check_caches(const Op *op) {
    const Tensor *t = op->tensors;
    int64_t blocks = t[KEY].dims[0], size = op->ints[BLOCK_SIZE];
    SIM_REQUIRE(size == 16 || size == 128, ERR_TILING, "blockSize is %" PRId64 ", but latents need 16 or 128", size);
    SIM_TRY(sim_op_dims(op, KEY, DIMS(blocks, size, LATENT_SIZE), ERR_TILING));
    SIM_TRY(sim_op_dims(op, KEY_ROPE, DIMS(blocks, size, ROPE_SIZE), ERR_TILING));
    return sim_op_dims(op, TABLE, DIMS(op->ints[SEQUENCES], sim_last_dim(&t[TABLE])), ERR_TILING);
}

static aclnnStatus check_queries(const Op *op, const IntArray *ends, const IntArray *keys, int64_t sparseMode) {
    int64_t most = 0, first = 0;
    for (int64_t i = 0; i < ends->count; first = ends->values[i++]) {
        int64_t queries = ends->values[i] - first;
        SIM_REQUIRE(queries >= 0 && queries <= keys->values[i], ERR_TILING,
                    "sequence %" PRId64 " has %" PRId64 " queries and %" PRId64 " keys", i, queries, keys->values[i]);
        most = sim_max(most, queries);
    }
    SIM_REQUIRE(first == op->tensors[QUERY].dims[0], ERR_TILING,
                "actualSeqLengths must be running totals that end at %" PRId64, op->tensors[QUERY].dims[0]);
    SIM_REQUIRE(most <= EARLY_MAX_QUERIES || sim_release() >= CANN_9_1, ERR_TILING,
                "a sequence has %" PRId64 " queries, but early CANN 8.5 takes %d on latents", most, EARLY_MAX_QUERIES);
    bool masked = op->operands[MASK].handle;
    SIM_REQUIRE(masked == (most > 1) && sparseMode == (masked ? SPARSE_CAUSAL : SPARSE_NONE), ERR_TILING,
                "latents take sparseMode 0 and no mask if no sequence has several queries, else 3 and a mask");
    return masked ? sim_op_dims(op, MASK, DIMS(MASK_SIZE, MASK_SIZE), ERR_TILING) : ACL_OK;
}

aclnnStatus latent_attention_plan(FUSED_ATTENTION_PARAMETERS, uint64_t *workspaceSize, aclOpExecutor **executor) {
    (void)preTokens, (void)nextTokens, (void)softmaxLse;
    Op op = {.compute = compute, .cube = true, .ints[BLOCK_SIZE] = blockSize, .reals[SCALE] = scaleValue};
    const void *const absent[] = {
        pseShift,          deqScale1,          quantScale1,           deqScale2,
        quantScale2,       quantOffset2,       antiquantScale,        antiquantOffset,
        queryPaddingSize,  kvPaddingSize,      keyAntiquantScale,     keyAntiquantOffset,
        keySharedPrefix,   valueSharedPrefix,  valueAntiquantScale,   valueAntiquantOffset,
        keyRopeAntiquantScale, actualSharedPrefixLen,
    };
    SIM_TRY(attention_absent(absent, SIM_COUNT(absent)));
    SIM_REQUIRE(!antiquantMode && !keyAntiquantMode && !valueAntiquantMode && !softmaxLseFlag, ERR_TILING,
                "latents take no antiquant mode and no softmaxLse");
    SIM_REQUIRE(queryRope && keyRope && blockTable, ERR_TILING, "latents need queryRope, keyRope and blockTable");
    SIM_REQUIRE(inputLayout && strcmp(inputLayout, "TND") == 0, ERR_TILING, "latents are simulated only in layout TND");
    SIM_REQUIRE(innerPrecise == 0 || innerPrecise == 1, ERR_TILING, "innerPrecise must be 0 or 1");

    const aclTensor *keys = NULL, *values = NULL;
    SIM_TRY(sim_op_only_tensor(&op, "key", key, ERR_TILING, &keys));
    SIM_TRY(sim_op_only_tensor(&op, "value", value, ERR_TILING, &values));
    const Operand operands[] = {
        [QUERY] = {"query", query, IN | DENSE, HALVES},
        [KEY] = {"key", keys, IN | DENSE, HALVES},
        [VALUE] = {"value", values, IN | DENSE, HALVES},
        [MASK] = {"attenMask", attenMask, IN | DENSE | OPTIONAL, DTYPE(BOOL) | DTYPE(INT8) | DTYPE(UINT8)},
        [TABLE] = {"blockTable", blockTable, IN | DENSE, DTYPE(INT32)},
        [RESULT] = {"attentionOut", attentionOut, OUT | DENSE, HALVES},
        [QUERY_ROPE] = {"queryRope", queryRope, IN | DENSE, HALVES},
        [KEY_ROPE] = {"keyRope", keyRope, IN | DENSE, HALVES},
    };
    SIM_TRY(sim_op_begin(&op, "aclnnFusedInferAttentionScoreV3", operands, SIM_COUNT(operands)));
    SIM_TRY(latent_check_queries(&op));
    SIM_REQUIRE(numHeads == op.tensors[QUERY].dims[1] && numKeyValueHeads == 1, ERR_TILING,
                "numHeads must be that of query, and numKeyValueHeads 1");

    const IntArray *ends = sim_op_use(&op, SIM_INT_ARRAY, "actualSeqLengths", actualSeqLengths);
    const IntArray *lengths = sim_op_use(&op, SIM_INT_ARRAY, "actualSeqLengthsKv", actualSeqLengthsKv);
    if (!ends || !lengths)
        return ERR_TILING;
    SIM_REQUIRE(ends->count == lengths->count && ends->count <= MAX_SEQUENCES, ERR_TILING,
                "the length arrays need the same number of entries, up to %d", MAX_SEQUENCES);
    op.ints[SEQUENCES] = ends->count;
    int64_t longest = 0;
    SIM_TRY(check_caches(&op));
    SIM_TRY(check_queries(&op, ends, lengths, sparseMode));
    SIM_TRY(attention_check_lengths(&op, lengths, &longest));
    if (sim_release() < CANN_9_1)
        SIM_TRY(attention_check_blocks(&op, lengths));
    op.scratch = (uint64_t)(8 * sim_rows(&op.tensors[QUERY]) * sim_min(sim_ceil_div(longest, 128), MOST_SPLITS));
    return sim_op_finish_with(&op, SIM_EXECUTOR, lengths, ends, workspaceSize, executor);
}
