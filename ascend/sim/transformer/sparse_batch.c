// The rules that LightningIndexer and SparseFlashAttention share.
#include "latent.h"

enum { SPARSE_CAUSAL = 3, BLOCK_UNIT = 16, MAX_BLOCK_SIZE = 1024 };

aclnnStatus sparse_check_modes(const char *query_layout, const char *key_layout, int64_t sparseMode, int64_t preTokens,
                               int64_t nextTokens) {
    SIM_REQUIRE(query_layout && key_layout && strcmp(query_layout, "TND") == 0 && strcmp(key_layout, "PA_BSND") == 0,
                ERR_TILING, "only the layouts TND and PA_BSND are simulated");
    SIM_REQUIRE(sparseMode == SPARSE_CAUSAL, ERR_TILING, "only sparseMode 3 is simulated");
    SIM_REQUIRE(preTokens == INT64_MAX && nextTokens == INT64_MAX, ERR_TILING,
                "preTokens and nextTokens must be INT64_MAX");
    return ACL_OK;
}

aclnnStatus sparse_check_batch(const SparseBatch *b, int64_t width) {
    int64_t blocks = b->cache->dims[0], size = b->cache->dims[1];
    SIM_REQUIRE(sim_same_dims(b->cache, DIMS(blocks, size, 1, width)) && blocks >= 1, ERR_TILING,
                "key is %s, but must be [blocks,block size,1,%" PRId64 "]", sim_shape(b->cache).text, width);
    SIM_REQUIRE(size >= BLOCK_UNIT && size <= MAX_BLOCK_SIZE && size % BLOCK_UNIT == 0, ERR_TILING,
                "the block size is %" PRId64 ", but must be a multiple of %d up to %d", size, BLOCK_UNIT,
                MAX_BLOCK_SIZE);
    const Tensor *each = DIMS(b->table->dims[0]);
    SIM_REQUIRE(b->table->rank == 2 && sim_elements(b->table) > 0 && sim_same_dims(b->query_ends, each) &&
                    sim_same_dims(b->key_lengths, each),
                ERR_TILING, "blockTable is %s, but needs a row for each entry of both length tensors",
                sim_shape(b->table).text);
    return ACL_OK;
}

aclError sparse_span(const SparseBatch *b, int64_t i, Span *s) {
    int64_t first = i ? sim_index(b->query_ends, i - 1) : 0, end = sim_index(b->query_ends, i);
    int64_t tokens = b->query->dims[0], width = b->table->dims[1];
    *s = (Span){first, end - first, sim_index(b->key_lengths, i), (const int32_t *)b->table->data + i * width};
    SIM_REQUIRE(first <= end && (i + 1 < b->table->dims[0] ? end <= tokens : end == tokens), ERR_INVALID,
                "the query lengths must be running totals that end at %" PRId64, tokens);
    SIM_REQUIRE(s->keys >= s->tokens && s->keys <= width * b->cache->dims[1], ERR_INVALID,
                "sequence %" PRId64 " has %" PRId64 " keys, for %" PRId64 " queries and %" PRId64 " blocks", i, s->keys,
                s->tokens, width);
    return latent_check_blocks(b->cache, s);
}
