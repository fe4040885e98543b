// FusedInferAttentionScoreV3 in layout TND. By default, each limit is the narrowest that CANN has from 8.5 on.
#include "attention.h"

enum { MAX_SEQUENCES = 4096, MAX_TOKENS = 1 << 20, SPARSE_NONE = 0, SPARSE_CAUSAL = 3 };

static aclnnStatus check_query(const Op *op, const char *layout) {
    const Tensor *q = &op->tensors[QUERY];
    SIM_REQUIRE(layout, ERR_NULL, "inputLayout is NULL");
    SIM_REQUIRE(strcmp(layout, "TND") == 0, ERR_TILING, "only layout TND is simulated, not %.16s", layout);
    SIM_REQUIRE(q->rank == 3 && q->dims[1] == op->ints[HEADS] && q->dims[0] <= MAX_TOKENS, ERR_TILING,
                "query is %s, but must be [T,%" PRId64 ",D] with T at most %d", sim_shape(q).text, op->ints[HEADS],
                MAX_TOKENS);
    SIM_REQUIRE(q->dims[2] == 64 || q->dims[2] == 128 || q->dims[2] == 192, ERR_TILING,
                "the head size is %" PRId64 ", but layout TND takes 64, 128 or 192", q->dims[2]);
    return ACL_OK;
}

static aclnnStatus check_mode(const Op *op, int64_t sparseMode, int64_t innerPrecise) {
    const Tensor *mask = &op->tensors[MASK];
    SIM_REQUIRE(sparseMode == (op->operands[MASK].handle ? SPARSE_CAUSAL : SPARSE_NONE), ERR_TILING,
                "layout TND takes sparseMode 3 with a mask, or 0 without one");
    SIM_REQUIRE(sparseMode == SPARSE_NONE || (mask->rank >= 2 && mask->rank <= 4 && sim_last_dim(mask) == MASK_SIZE &&
                                              mask->dims[mask->rank - 2] == MASK_SIZE && sim_rows(mask) == MASK_SIZE),
                ERR_TILING, "attenMask is %s, but must be [2048,2048]", sim_shape(mask).text);
    SIM_REQUIRE(innerPrecise == 0 || (innerPrecise == 1 && op->ints[HEADS] == op->ints[KV_HEADS]), ERR_TILING,
                "innerPrecise is %" PRId64 ", but must be 0, or 1 without grouped heads", innerPrecise);
    return ACL_OK;
}

static aclnnStatus check_caches(Op *op) {
    Tensor *t = op->tensors;
    if (op->operands[TABLE].handle) {
        SIM_REQUIRE(op->ints[BLOCK_SIZE] == 128 || op->ints[BLOCK_SIZE] == 512, ERR_TILING,
                    "blockSize is %" PRId64 ", but must be 128 or 512", op->ints[BLOCK_SIZE]);
        return attention_page(op, true);
    }
    Tensor want = {.rank = 3, .dims = {t[KEY].dims[0], op->ints[KV_HEADS], t[QUERY].dims[2]}};
    SIM_TRY(sim_op_dims(op, KEY, &want, ERR_TILING));
    for (int i = KEY; i <= VALUE; i++) {
        t[i].rank = 4;
        t[i].dims[0] = 1;
        memcpy(t[i].dims + 1, want.dims, 3 * sizeof *want.dims);
        sim_make_dense(&t[i]);
    }
    return ACL_OK;
}

static aclnnStatus check_totals(const char *name, const IntArray *totals, int64_t end, int64_t *longest) {
    for (int64_t i = 0, previous = 0; i < totals->count; previous = totals->values[i++]) {
        SIM_REQUIRE(totals->values[i] >= previous, ERR_TILING, "%s must be running totals, but entry %" PRId64 " falls",
                    name, i);
        *longest = sim_max(*longest, totals->values[i] - previous);
    }
    SIM_REQUIRE(totals->values[totals->count - 1] == end, ERR_TILING,
                "%s must be running totals that end at %" PRId64 ", not %" PRId64, name, end,
                totals->values[totals->count - 1]);
    return ACL_OK;
}

static aclnnStatus check_lengths(const Op *op, const IntArray *tokens, const IntArray *keys, int64_t *longest) {
    bool paged = op->operands[TABLE].handle;
    int64_t longest_query = 0;
    SIM_TRY(check_totals("actualSeqLengths", tokens, op->tensors[QUERY].dims[0], &longest_query));
    SIM_TRY(paged ? attention_check_lengths(op, keys, longest)
                  : check_totals("actualSeqLengthsKv", keys, op->tensors[KEY].dims[1], longest));
    if (paged && sim_release() < CANN_9_1)
        SIM_TRY(attention_check_blocks(op, keys));
    for (int64_t i = 0; i < tokens->count && op->operands[MASK].handle; i++) {
        int64_t q = tokens->values[i] - (i ? tokens->values[i - 1] : 0);
        int64_t kv = keys->values[i] - (i && !paged ? keys->values[i - 1] : 0);
        SIM_REQUIRE(q <= kv, ERR_TILING, "sequence %" PRId64 " has %" PRId64 " queries, but only %" PRId64 " keys", i,
                    q, kv);
    }
    return ACL_OK;
}

// A sizing executor is for any lengths that the block table has room for, so the given ones are only counted.
static aclnnStatus plan(SimKind kind, FUSED_ATTENTION_PARAMETERS, uint64_t *workspaceSize, aclOpExecutor **executor) {
    (void)preTokens, (void)nextTokens, (void)softmaxLse;
    Op op = {0};
    AttentionArguments arguments = {
        query, key, value, attenMask, blockTable, attentionOut, numHeads, numKeyValueHeads, blockSize, scaleValue};
    const void *const absent[] = {
        pseShift,
        deqScale1,
        quantScale1,
        deqScale2,
        quantScale2,
        quantOffset2,
        antiquantScale,
        antiquantOffset,
        queryPaddingSize,
        kvPaddingSize,
        keyAntiquantScale,
        keyAntiquantOffset,
        valueAntiquantScale,
        valueAntiquantOffset,
        keySharedPrefix,
        valueSharedPrefix,
        queryRope,
        keyRope,
        keyRopeAntiquantScale,
        actualSharedPrefixLen,
    };
    SIM_TRY(attention_begin(&op, "aclnnFusedInferAttentionScoreV3", &arguments));
    SIM_TRY(attention_absent(absent, SIM_COUNT(absent)));
    SIM_REQUIRE(!antiquantMode && !keyAntiquantMode && !valueAntiquantMode && !softmaxLseFlag, ERR_TILING,
                "antiquant modes and softmaxLse are not simulated");
    SIM_TRY(check_query(&op, inputLayout));
    SIM_TRY(check_mode(&op, sparseMode, innerPrecise));

    const IntArray *tokens = sim_op_use(&op, SIM_INT_ARRAY, "actualSeqLengths", actualSeqLengths);
    const IntArray *keys = sim_op_use(&op, SIM_INT_ARRAY, "actualSeqLengthsKv", actualSeqLengthsKv);
    if (!tokens || !keys)
        return ERR_TILING;
    SIM_REQUIRE(tokens->count == keys->count && keys->count >= 1 && keys->count <= MAX_SEQUENCES, ERR_TILING,
                "the length arrays have %" PRId64 " and %" PRId64 " entries, but need the same number, from 1 to %d",
                tokens->count, keys->count, MAX_SEQUENCES);
    op.ints[SEQUENCES] = keys->count;
    SIM_TRY(check_caches(&op));

    int64_t longest = 0;
    if (kind == SIM_EXECUTOR)
        SIM_TRY(check_lengths(&op, tokens, keys, &longest));
    else
        longest = op.tensors[KEY].dims[1] * (blockTable ? op.tensors[TABLE].dims[1] : 1);
    op.scratch = attention_scratch(&op, longest);
    return sim_op_finish_with(&op, kind, keys, tokens, workspaceSize, executor);
}

#define ARGUMENTS                                                                                                    \
    query, key, value, pseShift, attenMask, actualSeqLengths, actualSeqLengthsKv, deqScale1, quantScale1, deqScale2, \
        quantScale2, quantOffset2, antiquantScale, antiquantOffset, blockTable, queryPaddingSize, kvPaddingSize,     \
        keyAntiquantScale, keyAntiquantOffset, valueAntiquantScale, valueAntiquantOffset, keySharedPrefix,           \
        valueSharedPrefix, actualSharedPrefixLen, queryRope, keyRope, keyRopeAntiquantScale, numHeads, scaleValue,   \
        preTokens, nextTokens, inputLayout, numKeyValueHeads, sparseMode, innerPrecise, blockSize, antiquantMode,    \
        softmaxLseFlag, keyAntiquantMode, valueAntiquantMode, attentionOut, softmaxLse, workspaceSize, executor

aclnnStatus aclnnFusedInferAttentionScoreV3GetWorkspaceSize(FUSED_ATTENTION_PARAMETERS, uint64_t *workspaceSize,
                                                            aclOpExecutor **executor) {
    SIM_ENTER();
    return plan(SIM_EXECUTOR, ARGUMENTS);
}

aclnnStatus aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize(FUSED_ATTENTION_PARAMETERS, uint64_t *workspaceSize,
                                                               aclOpExecutor **executor) {
    SIM_ENTER();
    return plan(SIM_SIZING_EXECUTOR, ARGUMENTS);
}

SIM_PHASE_2(aclnnFusedInferAttentionScoreV3)
