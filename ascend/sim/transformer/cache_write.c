// ScatterPaKvCache, into a cache in format ND and without compression.
#include "op.h"

enum { KEY, VALUE, KEY_CACHE, VALUE_CACHE, SLOTS };

// The documents forbid a slot that repeats. Here it is poisoned.
static aclError write_slots(const Op *op, const Tensor *t) {
    (void)op;
    int64_t tokens = t[SLOTS].dims[0], slots = sim_product(&t[KEY_CACHE], 0, 2);
    size_t row = sim_bytes(&t[KEY]) / (size_t)tokens;
    bool *written = sim_alloc((size_t)slots);
    int64_t slot = 0;
    for (int64_t r = 0; r < tokens && (slot = sim_index(&t[SLOTS], r)) >= 0 && slot < slots; r++) {
        for (int i = 0; i < 2; i++) {
            char *target = t[KEY_CACHE + i].data + slot * row;
            if (written[slot])
                memset(target, 0xff, row);
            else
                memcpy(target, t[KEY + i].data + r * row, row);
        }
        written[slot] = true;
    }
    free(written);
    SIM_REQUIRE(slot >= 0 && slot < slots, ERR_INVALID, "slot %" PRId64 " is outside 0 to %" PRId64, slot, slots - 1);
    return ACL_OK;
}

SIM_SINCE(CANN_9_1, aclnnScatterPaKvCacheGetWorkspaceSize)
aclnnStatus aclnnScatterPaKvCacheGetWorkspaceSize(const aclTensor *key, aclTensor *keyCacheRef,
                                                  const aclTensor *slotMapping, const aclTensor *value,
                                                  aclTensor *valueCacheRef, const aclTensor *compressLens,
                                                  const aclTensor *compressSeqOffset, const aclTensor *seqLens,
                                                  char *cacheMode, char *scatterMode, const aclIntArray *strides,
                                                  const aclIntArray *offsets, uint64_t *workspaceSize,
                                                  aclOpExecutor **executor) {
    SIM_ENTER();
    (void)strides, (void)offsets; // They apply only in scatterMode Nct.
    Op op = {.compute = write_slots};
    const unsigned dtypes = HALVES | DTYPE(INT8);
    const Operand operands[] = {{"key", key, IN, dtypes},
                                {"value", value, IN, dtypes},
                                {"keyCacheRef", keyCacheRef, IN | OUT | DENSE, dtypes},
                                {"valueCacheRef", valueCacheRef, IN | OUT | DENSE, dtypes},
                                {"slotMapping", slotMapping, IN, INDICES}};
    SIM_TRY(sim_op_begin(&op, "aclnnScatterPaKvCache", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!compressLens && !compressSeqOffset && !seqLens && (!cacheMode || strcmp(cacheMode, "Norm") == 0) &&
                    (!scatterMode || strcmp(scatterMode, "None") == 0),
                ERR_INVALID, "only cacheMode Norm and scatterMode None are simulated");
    const Tensor *k = &op.tensors[KEY], *cache = &op.tensors[KEY_CACHE];
    SIM_REQUIRE(k->rank == 3 && sim_elements(k) > 0, ERR_INVALID, "key must have 3 dims, and not be empty");
    for (int i = VALUE; i <= VALUE_CACHE; i++) {
        SIM_TRY(sim_op_dtype(&op, i, KEY));
        SIM_TRY(sim_op_dims(&op, i, i == VALUE ? k : DIMS(cache->dims[0], cache->dims[1], k->dims[1], k->dims[2]),
                            ERR_TILING));
    }
    SIM_TRY(sim_op_dims(&op, SLOTS, DIMS(k->dims[0]), ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnScatterPaKvCache)
