// What the operators of latent attention share. Their caches are paged and have one head, so a block is a dense matrix.
#ifndef SIM_LATENT_H
#define SIM_LATENT_H

#include "attention.h"

enum { QUERY_ROPE = RESULT + 1, KEY_ROPE, LATENT_OPERANDS };
enum { LATENT_SIZE = 512, ROPE_SIZE = 64, LATENT_MAX_HEADS = 128 };

// One sequence of a batch. Its queries are the last of its keys' positions.
typedef struct {
    int64_t first_token, tokens, keys;
    const int32_t *blocks;
} Span;

static inline int64_t span_visible(const Span *s, int64_t token) { return s->keys - s->tokens + token + 1; }

// latent_kernel.c

// Copies a sequence's rows of a cache to a matrix, whose data the caller frees.
Tensor latent_gather(const Tensor *cache, const Span *s);
// Checks a sequence's entries in the block table.
aclError latent_check_blocks(const Tensor *cache, const Span *s);
// Computes a sequence's rows of the result. chosen is NULL, or [tokens, 1, count] positions that have been checked.
aclError latent_attend(const Op *op, const Tensor *t, const Span *s, const Tensor *chosen);

// latent_attention.c

// Checks the queries and the result against each other, and the dtypes of the caches.
aclnnStatus latent_check_queries(const Op *op);
// Phase 1 of FusedInferAttentionScoreV3 with separate RoPE parts.
aclnnStatus latent_attention_plan(FUSED_ATTENTION_PARAMETERS, uint64_t *workspaceSize, aclOpExecutor **executor);

// sparse_batch.c

// The arguments that both sparse operators take. Their lengths are on the device, so only a kernel can check them.
typedef struct {
    const Tensor *query, *cache, *table, *query_ends, *key_lengths;
} SparseBatch;

aclnnStatus sparse_check_modes(const char *query_layout, const char *key_layout, int64_t sparseMode, int64_t preTokens,
                               int64_t nextTokens);
// Checks the shapes, for a cache with rows of this width.
aclnnStatus sparse_check_batch(const SparseBatch *b, int64_t width);
// Reads and checks sequence i in a kernel.
aclError sparse_span(const SparseBatch *b, int64_t i, Span *s);

#endif
