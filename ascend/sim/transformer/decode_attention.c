// IncreFlashAttentionV4, with a block table.
#include "attention.h"

// Checks the query against its layout, and views it and the result as [sequences, heads, head size].
static aclnnStatus normalise_query(Op *op, const char *layout) {
    const Tensor *q = &op->tensors[QUERY];
    int64_t b = q->dims[0], n = op->ints[HEADS], d = sim_last_dim(q);
    Tensor want;
    SIM_REQUIRE(layout, ERR_NULL, "inputLayout is NULL");
    if (strcmp(layout, "BSH") == 0) {
        d /= n;
        want = (Tensor){.rank = 3, .dims = {b, 1, n * d}};
    } else if (strcmp(layout, "BSND") == 0) {
        want = (Tensor){.rank = 4, .dims = {b, 1, n, d}};
    } else {
        SIM_REQUIRE(strcmp(layout, "BNSD") == 0, ERR_TILING, "the layout is %.16s, not BSH, BSND or BNSD", layout);
        want = (Tensor){.rank = 4, .dims = {b, n, 1, d}};
    }
    SIM_TRY(sim_op_dims(op, QUERY, &want, ERR_TILING));
    SIM_REQUIRE(b <= 65536 && d >= 1 && d <= 512, ERR_TILING,
                "query is %s, but the batch is at most 65536 and the head size at most 512", sim_shape(q).text);
    for (int i = QUERY; i <= RESULT; i += RESULT - QUERY) {
        op->tensors[i].rank = 3;
        memcpy(op->tensors[i].dims, (int64_t[]){b, n, d}, 3 * sizeof(int64_t));
        sim_make_dense(&op->tensors[i]);
    }
    op->ints[SEQUENCES] = b;
    return ACL_OK;
}

aclnnStatus aclnnIncreFlashAttentionV4GetWorkspaceSize(
    const aclTensor *query, const aclTensorList *key, const aclTensorList *value, const aclTensor *pseShift,
    const aclTensor *attenMask, const aclIntArray *actualSeqLengths, const aclTensor *dequantScale1,
    const aclTensor *quantScale1, const aclTensor *dequantScale2, const aclTensor *quantScale2,
    const aclTensor *quantOffset2, const aclTensor *antiquantScale, const aclTensor *antiquantOffset,
    const aclTensor *blockTable, const aclTensor *kvPaddingSize, int64_t numHeads, double scaleValue, char *inputLayout,
    int64_t numKeyValueHeads, int64_t blockSize, int64_t innerPrecise, const aclTensor *attentionOut,
    uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {0};
    AttentionArguments arguments = {
        query, key, value, NULL, blockTable, attentionOut, numHeads, numKeyValueHeads, blockSize, scaleValue};
    const void *const absent[] = {pseShift,     dequantScale1,  quantScale1,     dequantScale2, quantScale2,
                                  quantOffset2, antiquantScale, antiquantOffset, kvPaddingSize};
    SIM_TRY(attention_begin(&op, "aclnnIncreFlashAttentionV4", &arguments));
    SIM_TRY(attention_absent(absent, SIM_COUNT(absent)));
    SIM_REQUIRE(blockTable && !attenMask, ERR_TILING, "only a block table without a mask is simulated");
    SIM_REQUIRE(innerPrecise == 0 || innerPrecise == 1, ERR_TILING, "innerPrecise must be 0 or 1");
    SIM_REQUIRE(blockSize >= 16 && blockSize <= 512 && blockSize % 16 == 0, ERR_TILING,
                "blockSize is %" PRId64 ", but must be a multiple of 16 up to 512", blockSize);
    SIM_TRY(normalise_query(&op, inputLayout));
    SIM_TRY(attention_page(&op, strcmp(inputLayout, "BNSD") == 0));

    const IntArray *keys = sim_op_use(&op, SIM_INT_ARRAY, "actualSeqLengths", actualSeqLengths);
    if (!keys)
        return ERR_TILING;
    SIM_REQUIRE(keys->count == op.ints[SEQUENCES], ERR_TILING,
                "actualSeqLengths has %" PRId64 " entries for %" PRId64 " sequences", keys->count, op.ints[SEQUENCES]);
    int64_t longest;
    SIM_TRY(attention_check_lengths(&op, keys, &longest));
    SIM_TRY(attention_check_blocks(&op, keys));
    op.scratch = attention_scratch(&op, longest);
    return sim_op_finish_with(&op, SIM_EXECUTOR, keys, NULL, workspaceSize, executor);
}
SIM_PHASE_2(aclnnIncreFlashAttentionV4)
