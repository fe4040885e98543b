// What the two attention operators share.
//
// After phase 1, query and out are [tokens, heads, head size], and key and value are views
// [blocks, block size, KV heads, head size]. Without a block table there is one block, which holds all sequences.
// op->lengths has each sequence's KV length, or running totals without a block table. Running totals of the query
// lengths may follow; otherwise each sequence has one token.
#ifndef SIM_ATTENTION_H
#define SIM_ATTENTION_H

#include "op.h"

enum { QUERY, KEY, VALUE, MASK, TABLE, RESULT };
enum { SEQUENCES, HEADS, KV_HEADS, BLOCK_SIZE }; // ints
enum { SCALE };                                  // reals
enum { MASK_SIZE = 2048 };

typedef struct {
    const aclTensor *query;
    const aclTensorList *key, *value;
    const aclTensor *mask, *table, *out;
    int64_t heads, kv_heads, block_size;
    double scale;
} AttentionArguments;

// Starts phase 1, with the checks that do not depend on the layout.
aclnnStatus attention_begin(Op *op, const char *name, const AttentionArguments *arguments);
// Refuses the optional features that are not simulated.
aclnnStatus attention_absent(const void *const *features, size_t count);
// Checks the caches against the normalised query, and makes the views of them.
aclnnStatus attention_page(Op *op, bool allow_4d);
// Checks KV lengths against the block table, and gives the longest.
aclnnStatus attention_check_lengths(const Op *op, const IntArray *lengths, int64_t *longest);
// Checks that the cache has as many blocks as the sequences would take if they shared none.
aclnnStatus attention_check_blocks(const Op *op, const IntArray *lengths);
// The workspace that a batch needs when its longest sequence has this length.
uint64_t attention_scratch(const Op *op, int64_t longest);

Kernel attention_compute;

#endif
