// SparseFlashAttention, on a paged cache and with a choice of single tokens.
#include "latent.h"

enum { POSITIONS = MASK, QUERY_ENDS = LATENT_OPERANDS, KEY_LENGTHS, LARGEST, SUMS };
enum { ABSORBED = 2 }; // attentionMode

static SparseBatch batch_of(const Tensor *t) {
    return (SparseBatch){&t[QUERY], &t[KEY], &t[TABLE], &t[QUERY_ENDS], &t[KEY_LENGTHS]};
}

// A token's row has one or more positions that it can see, and then only -1.
static aclError check_positions(const Tensor *chosen, const Span *s) {
    int64_t count = sim_last_dim(chosen);
    for (int64_t i = 0; i < s->tokens; i++) {
        const int32_t *row = (const int32_t *)chosen->data + (s->first_token + i) * count;
        for (int64_t j = 0; j < count; j++)
            SIM_REQUIRE(row[j] == -1 ? j > 0 : row[j] >= 0 && row[j] < span_visible(s, i) && (j == 0 || row[j - 1] >= 0),
                        ERR_INVALID, "entry %" PRId64 " of sparseIndices is %d for a token that sees %" PRId64 " keys",
                        j, row[j], span_visible(s, i));
    }
    return ACL_OK;
}

static aclError compute(const Op *op, const Tensor *t) {
    SparseBatch batch = batch_of(t);
    for (int64_t i = 0; i < t[TABLE].dims[0]; i++) {
        Span s;
        SIM_TRY(sparse_span(&batch, i, &s));
        SIM_TRY(check_positions(&t[POSITIONS], &s));
        SIM_TRY(latent_attend(op, t, &s, &t[POSITIONS]));
    }
    for (int i = LARGEST; i <= SUMS; i++)
        memset(t[i].data, 0xff, sim_bytes(&t[i]));
    return ACL_OK;
}

aclnnStatus aclnnSparseFlashAttentionGetWorkspaceSize(SPARSE_ATTENTION_PARAMETERS, uint64_t *workspaceSize,
                                                      aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = compute, .cube = true, .reals[SCALE] = scaleValue};
    const Operand operands[] = {
        [QUERY] = {"query", query, IN | DENSE, HALVES},
        [KEY] = {"key", key, IN | DENSE, HALVES},
        [VALUE] = {"value", value, IN | DENSE, HALVES},
        [POSITIONS] = {"sparseIndices", sparseIndices, IN | DENSE, DTYPE(INT32)},
        [TABLE] = {"blockTable", blockTable, IN | DENSE, DTYPE(INT32)},
        [RESULT] = {"attentionOut", attentionOut, OUT | DENSE, HALVES},
        [QUERY_ROPE] = {"queryRope", queryRope, IN | DENSE, HALVES},
        [KEY_ROPE] = {"keyRope", keyRope, IN | DENSE, HALVES},
        [QUERY_ENDS] = {"actualSeqLengthsQuery", actualSeqLengthsQuery, IN | DENSE, DTYPE(INT32)},
        [KEY_LENGTHS] = {"actualSeqLengthsKv", actualSeqLengthsKv, IN | DENSE, DTYPE(INT32)},
        [LARGEST] = {"softmaxMax", softmaxMax, OUT | DENSE, DTYPE(FLOAT)},
        [SUMS] = {"softmaxSum", softmaxSum, OUT | DENSE, DTYPE(FLOAT)},
    };
    SIM_TRY(sim_op_begin(&op, "aclnnSparseFlashAttention", operands, SIM_COUNT(operands)));
    SIM_TRY(sparse_check_modes(layoutQuery, layoutKv, sparseMode, preTokens, nextTokens));
    SIM_REQUIRE(attentionMode == ABSORBED, ERR_TILING, "attentionMode must be 2");
    SIM_REQUIRE(sparseBlockSize == 1, ERR_TILING, "only sparseBlockSize 1 is simulated");
    SIM_REQUIRE(!returnSoftmaxLse, ERR_TILING, "a paged cache takes no returnSoftmaxLse");
    SIM_TRY(latent_check_queries(&op));

    const Tensor *t = op.tensors;
    int64_t tokens = t[QUERY].dims[0], count = sim_max(1, sim_last_dim(&t[POSITIONS]));
    SparseBatch batch = batch_of(t);
    SIM_TRY(sparse_check_batch(&batch, LATENT_SIZE));
    SIM_REQUIRE(t[VALUE].base == t[KEY].base && t[VALUE].offset == t[KEY].offset, ERR_TILING,
                "key and value must be the same memory");
    SIM_TRY(sim_op_dims(&op, KEY_ROPE, DIMS(t[KEY].dims[0], t[KEY].dims[1], 1, ROPE_SIZE), ERR_TILING));
    SIM_TRY(sim_op_dims(&op, POSITIONS, DIMS(tokens, 1, count), ERR_TILING));
    for (int i = LARGEST; i <= SUMS; i++)
        SIM_TRY(sim_op_dims(&op, i, DIMS(1, tokens, t[QUERY].dims[1]), ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSparseFlashAttention)
