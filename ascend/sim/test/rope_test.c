// RopeWithSinCosCache.
#include "harness.h"

enum { D = 64, ROTARY = 32, HALF = ROTARY / 2 };

// Position 0 turns nothing. Position 1 has cosine 0.5 and, for pair i, sine i.
static aclTensor *cos_sin(void) {
    aclTensor *cache = blank(ACL_FLOAT16, INTS(2, ROTARY));
    for (int i = 0; i < HALF; i++) {
        put(cache, i, VALUES(1));
        put(cache, HALF + i, VALUES(0));
        put(cache, ROTARY + i, VALUES(0.5));
        put(cache, ROTARY + HALF + i, VALUES(i));
    }
    return cache;
}

TEST(rope_turns_pairs_in_each_head_of_a_fused_row) {
    double row[3 * D]; // two query heads and a key head, each counting up from its index
    for (int i = 0; i < 3 * D; i++)
        row[i] = i % D + i / D;
    aclTensor *qk = tensor(ACL_FLOAT16, INTS(2, 3 * D), (Values){3 * D, row});
    aclTensor *q = view(qk, INTS(2, 2 * D), INTS(3 * D, 1), 0), *k = view(qk, INTS(2, D), INTS(3 * D, 1), 2 * D);
    aclTensor *q_out = blank(ACL_FLOAT16, INTS(2, 2 * D)), *k_out = blank(ACL_FLOAT16, INTS(2, D));
    aclTensor *positions = tensor(ACL_INT64, INTS(2), VALUES(1, 0));
    aclIntArray *none = int_array(INTS(0, 0, 0));

    RUN(aclnnRopeWithSinCosCache, positions, q, k, cos_sin(), none, D, true, q_out, k_out);
    OK(sync_stream());
    CHECK(element(q_out, 3) == 3 * 0.5 - 19 * 3 && element(q_out, 19) == 19 * 0.5 + 3 * 3);
    CHECK(element(q_out, D + 3) == 4 * 0.5 - 20 * 3 && element(k_out, 19) == 21 * 0.5 + 5 * 3);
    CHECK(element(q_out, 40) == 40 && element(q_out, 2 * D + 3) == 3 && element(k_out, D + 19) == 21);

    RUN(aclnnRopeWithSinCosCache, positions, q, k, cos_sin(), none, D, false, q_out, k_out);
    OK(sync_stream());
    CHECK(element(q_out, 6) == 6 * 0.5 - 7 * 3 && element(q_out, 7) == 7 * 0.5 + 6 * 3);
}

TEST(rope_keeps_its_limits) {
    aclTensor *x = blank(ACL_FLOAT16, INTS(1, 96)), *q_out = blank(ACL_FLOAT16, INTS(1, 96));
    aclTensor *k_out = blank(ACL_FLOAT16, INTS(1, 96)), *wide = blank(ACL_FLOAT16, INTS(192));
    aclTensor *at = tensor(ACL_INT64, INTS(1), VALUES(2)), *cache = cos_sin();
    aclIntArray *none = int_array(INTS(0, 0, 0));
#define ROPE(positions, q, cache, sections, head) \
    PLAN(aclnnRopeWithSinCosCache, positions, q, x, cache, sections, head, true, q_out, k_out)
    REFUSED(161002, "positions cannot be int32", ROPE(blank(ACL_INT32, INTS(1)), x, cache, none, 32));
    REFUSED(161002, "positions is [2]", ROPE(blank(ACL_INT64, INTS(2)), x, cache, none, 32));
    REFUSED(161002, "cosSinCache is float32", ROPE(at, x, blank(ACL_FLOAT, INTS(2, 32)), none, 32));
    REFUSED(161002, "2 dims", ROPE(at, blank(ACL_FLOAT16, INTS(1, 3, 32)), cache, none, 32));
    REFUSED(161002, "each row", ROPE(at, view(wide, INTS(1, 96), INTS(192, 2), 0), cache, none, 32));
    REFUSED(161001, "mropeSection is NULL", ROPE(at, x, cache, NULL, 32));
    REFUSED(161002, "needs 3 entries", ROPE(at, x, cache, int_array(INTS(0)), 32));
    REFUSED(161002, "multimodal", ROPE(at, x, cache, int_array(INTS(8, 4, 4)), 32));
    REFUSED(561002, "multiples of 32", ROPE(at, x, cache, none, 48));
    REFUSED(561002, "multiples of 32", ROPE(at, x, blank(ACL_FLOAT16, INTS(2, 16)), none, 32));
    REFUSED(561002, "whole number of heads", ROPE(at, x, cache, none, 64));
    OK(ROPE(at, x, cache, none, 32));
    OK(LAUNCH(aclnnRopeWithSinCosCache));
    REFUSED(507035, "position 2 is outside", sync_stream());
}

static aclnnStatus plan_heads(int64_t heads, int64_t size) {
    aclTensor *q = blank(ACL_FLOAT16, INTS(1, heads * size)), *k = blank(ACL_FLOAT16, INTS(1, size));
    aclnnStatus status = PLAN(aclnnRopeWithSinCosCache, blank(ACL_INT64, INTS(1)), q, k,
                              blank(ACL_FLOAT16, INTS(1, size)), int_array(INTS(0, 0, 0)), size, true, q, k);
    return status ? status : aclDestroyAclOpExecutor(executor);
}

TEST(only_early_rope_has_a_limit_on_heads) {
    const int64_t sizes[] = {64, 128, 192}, most[] = {85, 42, 28};
    for (int i = 0; i < 3; i++) {
        OK(plan_heads(most[i], sizes[i]));
        REFUSED(561002, "divides by zero", plan_heads(most[i] + 1, sizes[i]));
    }
    restart_with("BELAY_SIM_VERSION", "9.1.0");
    OK(plan_heads(256, 192));
}
