// IncreFlashAttentionV4, with a block table.
#include "attention.h"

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
        query, key, value, attenMask, blockTable, attentionOut, numHeads, numKeyValueHeads, blockSize, scaleValue, NULL};
    const void *const absent[] = {pseShift,     dequantScale1,  quantScale1,     dequantScale2, quantScale2,
                                  quantOffset2, antiquantScale, antiquantOffset, kvPaddingSize};
    SIM_TRY(attention_begin(&op, "aclnnIncreFlashAttentionV4", &arguments));
    SIM_TRY(attention_absent(absent, SIM_COUNT(absent)));
    SIM_REQUIRE(blockTable, ERR_TILING, "only a block table is simulated");
    SIM_REQUIRE(innerPrecise == 0 || innerPrecise == 1, ERR_TILING, "innerPrecise must be 0 or 1");
    SIM_REQUIRE(blockSize >= 16 && blockSize <= 512 && blockSize % 16 == 0, ERR_TILING,
                "blockSize is %" PRId64 ", but must be a multiple of 16 up to 512", blockSize);
    SIM_TRY(attention_flatten(&op, inputLayout, 1));
    SIM_TRY(attention_page(&op, strcmp(inputLayout, "BNSD") == 0));
    SIM_TRY(attention_check_row_mask(&op));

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
