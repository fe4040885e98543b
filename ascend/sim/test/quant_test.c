// The operators of W8A8.
#include "harness.h"

TEST(quantize_divides_shifts_rounds_to_even_and_saturates) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 3), VALUES(1, -2, 0.75, 1.25, 100, -100)), *y = blank(ACL_INT8, INTS(2, 3));
    aclTensor *scale = tensor(ACL_BF16, INTS(1), VALUES(0.5)), *zero = tensor(ACL_BF16, INTS(1), VALUES(-3));
    RUN(aclnnQuantize, x, scale, zero, ACL_INT8, -1, y);
    EXPECT(y, 0, -1, -7, -2, 0, 127, -128);
    RUN(aclnnQuantize, x, scale, NULL, ACL_INT8, 1, y);
    EXPECT(y, 0, 2, -4, 2, 2, 127, -128);
    REFUSED(161002, "scales is float32", PLAN(aclnnQuantize, x, blank(ACL_FLOAT, INTS(1)), zero, ACL_INT8, -1, y));
    REFUSED(161002, "zeroPoints cannot be", PLAN(aclnnQuantize, x, scale, blank(ACL_FLOAT, INTS(1)), ACL_INT8, -1, y));
    REFUSED(161002, "zeroPoints is int32", PLAN(aclnnQuantize, x, scale, blank(ACL_INT32, INTS(1)), ACL_INT8, -1, y));
    REFUSED(161002, "x is float32", PLAN(aclnnQuantize, blank(ACL_FLOAT, INTS(2, 3)), scale, zero, ACL_INT8, -1, y));
    REFUSED(161002, "scales is [2]", PLAN(aclnnQuantize, x, blank(ACL_BF16, INTS(2)), NULL, ACL_INT8, -1, y));
    REFUSED(161002, "zeroPoints is [3]", PLAN(aclnnQuantize, x, scale, blank(ACL_BF16, INTS(3)), ACL_INT8, -1, y));
    REFUSED(161002, "dtype is int32", PLAN(aclnnQuantize, x, scale, zero, ACL_INT32, -1, y));
    REFUSED(161002, "dim", PLAN(aclnnQuantize, x, scale, zero, ACL_INT8, 2, y));
    REFUSED(161002, "must be [2,3]", PLAN(aclnnQuantize, x, scale, zero, ACL_INT8, -1, blank(ACL_INT8, INTS(6))));
}

TEST(dynamic_quant_scales_each_row_to_127) {
    aclTensor *x = tensor(ACL_FLOAT16, INTS(2, 3), VALUES(254, -5, 9, 1, -31.75, 0)), *y = blank(ACL_INT8, INTS(2, 3));
    aclTensor *scales = blank(ACL_FLOAT, INTS(2)), *row = blank(ACL_FLOAT16, INTS(3));
    RUN(aclnnDynamicQuant, x, NULL, y, scales);
    EXPECT(y, 0, 127, -2, 4, 4, -127, 0);
    EXPECT(scales, 0, 2, 0.25);
    RUN(aclnnDynamicQuant, tensor(ACL_BF16, INTS(2, 3), VALUES(NAN, 1, 2, 0, 0, 0)), NULL, y, scales);
    EXPECT(scales, 0, NAN, 0);
    REFUSED(161002, "x cannot be float32", PLAN(aclnnDynamicQuant, blank(ACL_FLOAT, INTS(2, 3)), NULL, y, scales));
    REFUSED(161002, "2 or more dims", PLAN(aclnnDynamicQuant, row, NULL, y, scales));
    REFUSED(161002, "smoothScales", PLAN(aclnnDynamicQuant, x, row, y, scales));
    REFUSED(161002, "must be [2,3]", PLAN(aclnnDynamicQuant, x, NULL, blank(ACL_INT8, INTS(6)), scales));
    REFUSED(161002, "must be [2]", PLAN(aclnnDynamicQuant, x, NULL, y, blank(ACL_FLOAT, INTS(2, 1))));
}

// The product of these two, with x2 transposed, is [[-1, 11, 4], [-7, 7, -12]].
static aclTensor *x1(void) { return tensor(ACL_INT8, INTS(2, 2), VALUES(1, 2, -3, 4)); }
static aclTensor *x2(void) { return tensor(ACL_INT8, INTS(3, 2), VALUES(1, -1, 3, 4, 4, 0)); }

static aclnnStatus plan(aclTensor *tokens, aclTensor *scales, aclTensor *bias, aclTensor *out) {
    return PLAN(aclnnQuantMatmulV5, x1(), x2(), tokens, scales, NULL, NULL, NULL, NULL, bias, false, true, 0, out);
}

TEST(quant_matmul_adds_an_int32_bias_before_its_scales_and_a_float_one_after) {
    aclTensor *tokens = tensor(ACL_FLOAT, INTS(2), VALUES(2, 0.5)), *out = blank(ACL_BF16, INTS(2, 3));
    aclTensor *scales = tensor(ACL_FLOAT, INTS(3), VALUES(1, 2, 4));
    OK(plan(tokens, scales, tensor(ACL_FLOAT, INTS(3), VALUES(1, 0, -1)), out));
    OK(LAUNCH(aclnnQuantMatmulV5));
    EXPECT(out, 0, -1, 44, 31, -2.5, 7, -25);
    OK(plan(NULL, scales, tensor(ACL_INT32, INTS(3), VALUES(1, 0, -1)), out));
    OK(LAUNCH(aclnnQuantMatmulV5));
    EXPECT(out, 0, 0, 22, 12, -6, 14, -52);
    aclTensor *untransposed = tensor(ACL_INT8, INTS(2, 3), VALUES(1, 3, 4, -1, 4, 0));
    RUN(aclnnQuantMatmulV5, x1(), untransposed, NULL, scales, NULL, NULL, NULL, NULL, NULL, false, false, 0, out);
    EXPECT(out, 0, -1, 22, 16, -7, 14, -48);
}

TEST(quant_matmul_to_float16_takes_packed_scales_unless_tokens_have_theirs) {
    // 0x3f801fff is 1 in its top 19 bits, and nearly 1.001 in all.
    aclTensor *packed = tensor(ACL_INT64, INTS(3), VALUES(0x40003f801fff)), *out = blank(ACL_FLOAT16, INTS(2, 3));
    aclTensor *floats = blank(ACL_FLOAT, INTS(3)), *tokens = blank(ACL_FLOAT, INTS(2));
    OK(plan(NULL, packed, NULL, out));
    OK(LAUNCH(aclnnQuantMatmulV5));
    EXPECT(out, 0, -1, 11, 4, -7, 7, -12);
    REFUSED(161002, "x2Scale cannot be float32 for a float16 out without", plan(NULL, floats, NULL, out));
    REFUSED(161002, "x2Scale cannot be int64 for a float16 out with ", plan(tokens, packed, NULL, out));
    REFUSED(161002, "x2Scale cannot be int64 for a bfloat16", plan(NULL, packed, NULL, blank(ACL_BF16, INTS(2, 3))));
    REFUSED(161002, "bias cannot be float32", plan(NULL, packed, floats, out));
    REFUSED(161002, "bias cannot be bfloat16", plan(tokens, floats, blank(ACL_BF16, INTS(3)), out));
}

static aclnnStatus plan_on(aclTensor *a, aclTensor *b, aclTensor *offset, int64_t groupSize) {
    return PLAN(aclnnQuantMatmulV5, a, b, NULL, blank(ACL_FLOAT, INTS(3)), NULL, NULL, offset, NULL, NULL, false, true,
                groupSize, blank(ACL_BF16, INTS(2, 3)));
}

TEST(quant_matmul_checks_its_shapes) {
    aclTensor *scales = blank(ACL_FLOAT, INTS(3)), *out = blank(ACL_BF16, INTS(2, 3));
    REFUSED(161001, "x2Scale is NULL", plan(NULL, NULL, NULL, out));
    REFUSED(161002, "x2Scale is [3,1]", plan(NULL, blank(ACL_FLOAT, INTS(3, 1)), NULL, out));
    REFUSED(161002, "x1Scale is [2,1]", plan(blank(ACL_FLOAT, INTS(2, 1)), scales, NULL, out));
    REFUSED(161002, "bias is [2]", plan(NULL, scales, blank(ACL_INT32, INTS(2)), out));
    REFUSED(161002, "must be [2,3]", plan(NULL, scales, NULL, blank(ACL_BF16, INTS(3, 2))));
    REFUSED(161002, "x1 cannot be bfloat16", plan_on(out, x2(), NULL, 0));
    REFUSED(161002, "not empty", plan_on(blank(ACL_INT8, INTS(0, 2)), x2(), NULL, 0));
    REFUSED(161002, "k is 3 in x1", plan_on(blank(ACL_INT8, INTS(2, 3)), x2(), NULL, 0));
    REFUSED(161002, "65535", plan_on(blank(ACL_INT8, INTS(2, 65536)), blank(ACL_INT8, INTS(3, 65536)), NULL, 0));
    REFUSED(161002, "offsets must be NULL", plan_on(x1(), x2(), scales, 0));
    REFUSED(161002, "groups", plan_on(x1(), x2(), NULL, 256));
}

TEST(inplace_add_broadcasts_only_the_other) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 2), VALUES(1, 2, 3, 4)), *row = tensor(ACL_BF16, INTS(2), VALUES(10, -1));
    RUN(aclnnInplaceAdd, x, row, scalar(2));
    EXPECT(x, 0, 21, 0, 23, 2);
    REFUSED(161001, "alpha is NULL", PLAN(aclnnInplaceAdd, x, row, NULL));
    REFUSED(161002, "broadcast", PLAN(aclnnInplaceAdd, row, x, scalar(1)));
}
