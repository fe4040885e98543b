// The matmuls of 16-bit floats by integer weights.
#include "harness.h"

static aclnnStatus plan(aclTensor *x, aclTensor *w, aclTensor *scale, aclTensor *offset, aclTensor *bias, int group,
                        aclTensor *y) {
    return PLAN(aclnnWeightQuantBatchMatmulV2, x, w, scale, offset, NULL, NULL, bias, group, y);
}

// Each row of these int4 weights is 1, -2, 3, -8, 7, 0, 0, 0.
static aclTensor *nibbles(Ints dims) { return tensor(ACL_INT32, dims, VALUES(0x000783e1)); }

// The first group's scales are 1, and the second's 0.5.
static aclTensor *group_scales(Ints dims) {
    return tensor(ACL_FLOAT16, dims, VALUES(1, 1, 1, 1, 1, 1, 1, 1, .5, .5, .5, .5, .5, .5, .5, .5));
}

TEST(weight_quant_matmul_adds_the_offset_before_the_scale) {
    aclTensor *x = tensor(ACL_BF16, INTS(1, 2), VALUES(1, 2)), *w = tensor(ACL_INT8, INTS(2, 2), VALUES(1, -2, 3, 4));
    aclTensor *scale = tensor(ACL_BF16, INTS(2), VALUES(2, 0.5)), *y = blank(ACL_BF16, INTS(1, 2));
    OK(plan(x, w, scale, tensor(ACL_BF16, INTS(2), VALUES(1, -4)), tensor(ACL_FLOAT, INTS(2), VALUES(10, 0)), 0, y));
    OK(LAUNCH(aclnnWeightQuantBatchMatmulV2));
    EXPECT(y, 0, 30, -3);
    REFUSED(161002, "bias must be float32", plan(x, w, scale, NULL, blank(ACL_FLOAT16, INTS(2)), 0, y));
    REFUSED(161002, "antiquantScale is float16", plan(x, w, blank(ACL_FLOAT16, INTS(2)), NULL, NULL, 0, y));
    REFUSED(161002, "antiquantOffset is [1,2]", plan(x, w, scale, blank(ACL_BF16, INTS(1, 2)), NULL, 0, y));
    REFUSED(161002, "k is 2 in x", plan(x, blank(ACL_INT8, INTS(3, 2)), scale, NULL, NULL, 0, y));
    REFUSED(161002, "65535", plan(x, blank(ACL_INT32, INTS(2, 8192)), scale, NULL, NULL, 0, y));
}

TEST(weight_quant_matmul_unpacks_int4_in_groups) {
    aclTensor *x = tensor(ACL_FLOAT16, INTS(1, 64), VALUES(1)), *w = nibbles(INTS(64, 1));
    aclTensor *scale = group_scales(INTS(2, 8)), *y = blank(ACL_FLOAT16, INTS(1, 8));
    OK(plan(x, w, scale, NULL, NULL, 32, y));
    OK(LAUNCH(aclnnWeightQuantBatchMatmulV2));
    EXPECT(y, 0, 48, -96, 144, -384, 336, 0, 0, 0);
    REFUSED(161002, "antiquantGroupSize is 16", plan(x, w, scale, NULL, NULL, 16, y));
    REFUSED(161002, "antiquantGroupSize is 64", plan(x, w, scale, NULL, NULL, 64, y));
    REFUSED(161002, "must be [1,8]", plan(x, w, scale, NULL, NULL, 0, y));
}

static aclnnStatus plan_grouped(aclTensor *w, aclTensor *scale, aclTensor *offset, aclTensor *y) {
    return PLAN(aclnnGroupedMatmulV5, list_of(tensor(ACL_FLOAT16, INTS(1, 64), VALUES(1))), list_of(w), NULL, NULL,
                NULL, list_of(scale), list_of(offset), NULL, tensor(ACL_INT64, INTS(2), VALUES(0, 1)), NULL, NULL, NULL,
                2, 0, 1, 0, NULL, list_of(y), NULL, NULL);
}

TEST(grouped_matmul_takes_groups_only_of_symmetric_int4) {
    aclTensor *w = nibbles(INTS(2, 64, 1)), *scale = group_scales(INTS(2, 2, 8)), *y = blank(ACL_FLOAT16, INTS(1, 8));
    aclTensor *zeros = tensor(ACL_FLOAT16, INTS(2, 2, 8), VALUES(0));
    OK(plan_grouped(w, scale, zeros, y));
    OK(LAUNCH(aclnnGroupedMatmulV5));
    EXPECT(y, 0, 48, -96, 144, -384, 336, 0, 0, 0);
    OK(plan_grouped(w, group_scales(INTS(2, 8)), tensor(ACL_FLOAT16, INTS(2, 8), VALUES(1)), y));
    OK(LAUNCH(aclnnGroupedMatmulV5));
    EXPECT(y, 0, 64, -32, 128, -224, 256, 32, 32, 32);
    REFUSED(161002, "antiquantOffset cannot be NULL", plan_grouped(w, scale, NULL, y));
    REFUSED(161002, "must be [2,8]", plan_grouped(blank(ACL_INT8, INTS(2, 64, 8)), scale, zeros, y));
    REFUSED(161002, "divide k", plan_grouped(w, blank(ACL_FLOAT16, INTS(2, 3, 8)), zeros, y));
}
