// The operators of latent attention.
#include "harness.h"

enum { BLOCK = 16, BLOCKS = 3 };

// Sets the first element of each row of a tensor of zeros, from row first on.
static aclTensor *column(Ints dims, int64_t first, Values values) {
    aclTensor *t = tensor(ACL_BF16, dims, VALUES(0));
    for (size_t i = 0; i < values.count; i++)
        put(t, (first + (int64_t)i) * dims.at[dims.count - 1], VALUES(values.at[i]));
    return t;
}

static aclTensor *ints(Ints dims, Values values) { return tensor(ACL_INT32, dims, values); }

static aclTensor *causal_mask(void) {
    static char hidden[2048][2048];
    for (int row = 0; row < 2048; row++)
        memset(&hidden[row][row] + 1, 1, (size_t)(2047 - row));
    char *address = device_bytes(sizeof hidden);
    OK(aclrtMemcpy(address, sizeof hidden, hidden, sizeof hidden, ACL_MEMCPY_HOST_TO_DEVICE));
    return tensor_at(ACL_INT8, INTS(2048, 2048), address);
}

// One sequence, whose three keys are in the last block.
typedef struct {
    aclTensor *query, *query_rope, *latents, *key_rope, *table, *mask, *out;
    int64_t tokens, heads, keys;
} Call;

// The scale is ln 2, so a score of s has the weight 2 to the s. The latents are 1, 2 and 4, and the rotated keys 2, 0
// and -2. The second query thus gives the scores 3, 2 and 2; the first is zero, and gives equal weights.
static Call two_queries(bool sparse) {
    return (Call){
        .query = column(INTS(2, 1, 512), 1, VALUES(1)),
        .query_rope = column(INTS(2, 1, 64), 1, VALUES(1)),
        .latents = column(sparse ? INTS(BLOCKS, BLOCK, 1, 512) : INTS(BLOCKS, BLOCK, 512), 2 * BLOCK, VALUES(1, 2, 4)),
        .key_rope = column(sparse ? INTS(BLOCKS, BLOCK, 1, 64) : INTS(BLOCKS, BLOCK, 64), 2 * BLOCK, VALUES(2, 0, -2)),
        .table = ints(INTS(1, 4), VALUES(2)),
        .mask = sparse ? NULL : causal_mask(),
        .out = blank(ACL_BF16, INTS(2, 1, 512)),
        .tokens = 2,
        .heads = 1,
        .keys = 3,
    };
}

static Call reshaped(Call c, int64_t tokens, int64_t heads, int64_t keys) {
    c.query = blank(ACL_BF16, INTS(tokens, heads, 512));
    c.query_rope = blank(ACL_BF16, INTS(tokens, heads, 64));
    c.out = blank(ACL_BF16, INTS(tokens, heads, 512));
    c.tokens = tokens, c.heads = heads, c.keys = keys;
    return c;
}

static aclnnStatus plan_dense(Call c) {
    return PLAN(aclnnFusedInferAttentionScoreV3, c.query, list_of(c.latents), list_of(c.latents), NULL, c.mask,
                int_array(INTS(c.tokens)), int_array(INTS(c.keys)), NULL, NULL, NULL, NULL, NULL, NULL, NULL, c.table,
                NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, c.query_rope, c.key_rope, NULL, c.heads, M_LN2,
                INT32_MAX, INT32_MAX, "TND", 1, c.mask ? 3 : 0, 0, BLOCK, 0, false, 0, 0, c.out, NULL);
}

static aclnnStatus plan_sparse(Call c, const aclTensor *positions, int64_t mode) {
    return PLAN(aclnnSparseFlashAttention, c.query, c.latents, c.latents, positions, c.table,
                ints(INTS(1), VALUES(c.tokens)), ints(INTS(1), VALUES(c.keys)), c.query_rope, c.key_rope, M_LN2, 1,
                "TND", "PA_BSND", 3, INT64_MAX, INT64_MAX, mode, false, c.out,
                blank(ACL_FLOAT, INTS(1, c.tokens, c.heads)), blank(ACL_FLOAT, INTS(1, c.tokens, c.heads)));
}

TEST(latent_attention_adds_the_rope_parts_and_is_causal) {
    Call c = two_queries(false);
    OK(plan_dense(c));
    OK(LAUNCH(aclnnFusedInferAttentionScoreV3));
    OK(sync_stream());
    CHECK(element(c.out, 0) == 1.5 && element(c.out, 1) == 0 && element(c.out, 512) == (8 * 1 + 4 * 2 + 4 * 4) / 16.0);
    c.table = ints(INTS(1, 4), VALUES(BLOCKS));
    OK(plan_dense(c));
    OK(LAUNCH(aclnnFusedInferAttentionScoreV3));
    REFUSED(507015, "block 3 of a cache of 3", sync_stream());
}

TEST(latent_attention_has_the_limits_of_its_release) {
    Call c = two_queries(false);
    REFUSED(561002, "power of two", plan_dense(reshaped(c, 2, 3, 3)));
    REFUSED(561002, "power of two", plan_dense(reshaped(c, 2, 256, 3)));
    REFUSED(561002, "no mask", plan_dense(reshaped(c, 1, 1, 3)));
    REFUSED(561002, "2 queries and 1 keys", plan_dense(reshaped(c, 2, 1, 1)));
    REFUSED(561002, "early CANN 8.5 takes 16", plan_dense(reshaped(c, 17, 1, 17)));
    REFUSED(561002, "the cache has 3", plan_dense(reshaped(c, 2, 1, 4 * BLOCK)));
    c.key_rope = NULL;
    REFUSED(561002, "need queryRope, keyRope", plan_dense(c));

    restart_with("BELAY_SIM_VERSION", "9.1.0");
    OK(plan_dense(reshaped(two_queries(false), 17, 1, 4 * BLOCK)));
    OK(aclDestroyAclOpExecutor(executor));
}

TEST(sparse_attention_reads_only_the_chosen_keys) {
    Call c = two_queries(true);
    OK(plan_sparse(c, ints(INTS(2, 1, 2), VALUES(1, -1, 2, 1)), 2));
    OK(LAUNCH(aclnnSparseFlashAttention));
    OK(sync_stream());
    CHECK(element(c.out, 0) == 2 && element(c.out, 512) == 3);

    aclTensor *positions = ints(INTS(2, 1, 2), VALUES(2, 0));
    REFUSED(561002, "attentionMode", plan_sparse(c, positions, 0));
    REFUSED(561002, "power of two", plan_sparse(reshaped(c, 2, 3, 3), positions, 2));
    REFUSED(561002, "must be [3,1,2]", plan_sparse(reshaped(c, 3, 1, 3), positions, 2));
    REFUSED(561002, "[blocks,block size,1,512]", plan_sparse(two_queries(false), positions, 2));
    OK(plan_sparse(c, positions, 2));
    OK(LAUNCH(aclnnSparseFlashAttention));
    REFUSED(507015, "is 2 for a token that sees 2 keys", sync_stream());
}

// The keys are 1, -3, 2 and 1. Each token's first two heads have the queries 1 and -1, and the weights 1 and 0.25.
static aclnnStatus plan_index(aclTensor *positions, int64_t heads, int64_t count, int64_t keys) {
    aclTensor *query = tensor(ACL_BF16, INTS(4, heads, 128), VALUES(0));
    aclTensor *weights = tensor(ACL_BF16, INTS(4, heads), VALUES(0));
    for (int64_t head = 0; head < 4 * heads; head += heads) {
        put(query, head * 128, VALUES(1));
        put(query, (head + 1) * 128, VALUES(-1));
        put(weights, head, VALUES(1, 0.25));
    }
    return PLAN(aclnnLightningIndexer, query, column(INTS(BLOCKS, BLOCK, 1, 128), BLOCK, VALUES(1, -3, 2, 1)), weights,
                ints(INTS(1), VALUES(4)), ints(INTS(1), VALUES(keys)), ints(INTS(1, 1), VALUES(1)), "TND", "PA_BSND",
                count, 3, INT64_MAX, INT64_MAX, false, positions, blank(ACL_BF16, INTS(4, 1, count)));
}

TEST(indexer_chooses_the_highest_scores) {
    aclTensor *positions = blank(ACL_INT32, INTS(4, 1, 2));
    REFUSED(561002, "takes 64 to 64", plan_index(positions, 32, 2, 4));
    REFUSED(561002, "from 1 to 2048", plan_index(positions, 64, 2049, 4));
    REFUSED(561002, "must be [4,1,3]", plan_index(positions, 64, 3, 4));
    OK(plan_index(positions, 64, 2, 4));
    OK(LAUNCH(aclnnLightningIndexer));
    EXPECT(positions, 0, 0, -1, 1, 0, 2, 0, 2, 0); // The scores are 1, 0.75, 2 and 1.
    OK(plan_index(positions, 64, 2, BLOCK + 1));
    OK(LAUNCH(aclnnLightningIndexer));
    REFUSED(507015, "17 keys, for 4 queries and 1 blocks", sync_stream());

    restart_with("BELAY_SIM_VERSION", "9.1.0");
    OK(plan_index(blank(ACL_INT32, INTS(4, 1, 2)), 32, 2, 4));
    OK(aclDestroyAclOpExecutor(executor));
}
