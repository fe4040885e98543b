// The operators of libopapi_math.
#include "harness.h"

static aclTensor *cast(aclTensor *x, aclDataType dtype, int64_t n) {
    aclTensor *out = blank(dtype, INTS(n));
    RUN(aclnnCast, x, dtype, out);
    return out;
}

TEST(cast_rounds_to_nearest_and_ties_to_even) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(6), VALUES(257, 259, 257.5, -1.5, NAN, 3.4e38));
    EXPECT(cast(x, ACL_BF16, 6), 0, 256, 260, 258, -1.5, NAN, INFINITY);
    x = tensor(ACL_FLOAT, INTS(9), VALUES(2049, 2051, 65519, 65520, -1e9, NAN, 0x1p-25, 0x3p-25, 0x7ffp-25));
    aclTensor *half = cast(x, ACL_FLOAT16, 9);
    EXPECT(half, 0, 2048, 2052, 65504, INFINITY, -INFINITY, NAN, 0, 0x1p-23, 0x1p-14);
    EXPECT(cast(half, ACL_FLOAT, 9), 0, 2048, 2052, 65504, INFINITY, -INFINITY, NAN, 0, 0x1p-23, 0x1p-14);
}

TEST(cast_truncates_to_integers) {
    aclTensor *whole = cast(tensor(ACL_BF16, INTS(3), VALUES(2.75, -2.75, NAN)), ACL_INT32, 3);
    EXPECT(whole, 0, 2, -2, 0);
    EXPECT(cast(whole, ACL_INT64, 3), 0, 2, -2, 0);
    EXPECT(cast(whole, ACL_FLOAT16, 3), 0, 2, -2, 0);
    REFUSED(161002, "dtype is int64", PLAN(aclnnCast, whole, ACL_INT64, blank(ACL_FLOAT, INTS(3))));
    REFUSED(161002, "must be [3]", PLAN(aclnnCast, whole, ACL_FLOAT, blank(ACL_FLOAT, INTS(1, 3))));
}

TEST(inplace_copy_follows_strides_and_broadcasts) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 3), VALUES(1, 2, 3, 4, 5, 6)), *out = blank(ACL_FLOAT, INTS(2, 2));
    RUN(aclnnInplaceCopy, out, view(x, INTS(2, 2), INTS(3, 1), 1));
    EXPECT(out, 0, 2, 3, 5, 6);
    RUN(aclnnInplaceCopy, view(x, INTS(2, 2), INTS(3, 2), 0), tensor(ACL_BF16, INTS(2), VALUES(8, 9)));
    EXPECT(x, 0, 8, 2, 9, 8, 5, 9);
    REFUSED(161002, "cannot be broadcast", PLAN(aclnnInplaceCopy, out, x));
}

TEST(arg_max_takes_the_first_of_equals) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 3), VALUES(-3, 7, 7, 2, NAN, 9));
    aclTensor *rows = blank(ACL_INT32, INTS(2)), *columns = blank(ACL_INT64, INTS(1, 3));
    RUN(aclnnArgMax, x, -1, false, rows);
    RUN(aclnnArgMax, x, 0, true, columns);
    EXPECT(rows, 0, 1, 1);
    EXPECT(columns, 0, 1, 1, 1);
    put(x, 0, VALUES(8));
    RUN(aclnnArgMax, x, 0, true, columns);
    EXPECT(columns, 0, 0, 1, 1);
    REFUSED(161002, "no dim 2", PLAN(aclnnArgMax, x, 2, false, rows));
    REFUSED(161002, "must be [2,1]", PLAN(aclnnArgMax, x, 1, true, rows));
    REFUSED(161002, "out cannot be float32", PLAN(aclnnArgMax, x, 1, false, blank(ACL_FLOAT, INTS(2))));
}

TEST(topk_is_sorted) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(2, 5), VALUES(1, 5, -2, 5, 3, -1, -INFINITY, -4, 0, -3));
    aclTensor *values = blank(ACL_FLOAT, INTS(2, 3)), *ids = blank(ACL_INT64, INTS(2, 3));
    RUN(aclnnTopk, x, 3, -1, true, true, values, ids);
    EXPECT(values, 0, 5, 5, 3, 0, -1, -3);
    EXPECT(ids, 0, 1, 3, 4, 3, 0, 4);
    RUN(aclnnTopk, x, 3, 1, false, true, values, ids);
    EXPECT(values, 0, -2, 1, 3, -INFINITY, -4, -3);
    EXPECT(ids, 0, 2, 0, 4, 1, 2, 4);
    REFUSED(161002, "sorted", PLAN(aclnnTopk, x, 3, 1, true, false, values, ids));
    REFUSED(161002, "from 0 to 5", PLAN(aclnnTopk, x, 6, 1, true, true, values, ids));
    REFUSED(161002, "must be [2,2]", PLAN(aclnnTopk, x, 2, 1, true, true, values, ids));
    REFUSED(161002, "cannot be int32", PLAN(aclnnTopk, x, 3, 1, true, true, values, blank(ACL_INT32, INTS(2, 3))));
    REFUSED(161002, "values is bfloat16", PLAN(aclnnTopk, x, 3, 1, true, true, blank(ACL_BF16, INTS(2, 3)), ids));
}

TEST(log_sum_exp_does_not_overflow) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(3, 2), VALUES(100, 100, 0, log(3), -INFINITY, -INFINITY));
    aclTensor *rows = blank(ACL_FLOAT, INTS(3)), *all = blank(ACL_FLOAT, INTS(1, 1));
    RUN(aclnnLogSumExp, x, int_array(INTS(-1)), false, rows);
    EXPECT(rows, 1e-5, 100 + log(2), log(4), -INFINITY);
    RUN(aclnnLogSumExp, tensor(ACL_FLOAT, INTS(101, 3), VALUES(0, -1, -2)), int_array(INTS(1, 0)), true, all);
    EXPECT(all, 1e-6, log(101 * (1 + exp(-1) + exp(-2))));
    REFUSED(161001, "dim is NULL", PLAN(aclnnLogSumExp, x, NULL, false, rows));
    REFUSED(161002, "twice", PLAN(aclnnLogSumExp, x, int_array(INTS(1, -1)), false, rows));
    REFUSED(161002, "must be [2]", PLAN(aclnnLogSumExp, x, int_array(INTS(0)), false, rows));
}

TEST(mul_broadcasts_and_promotes) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 2), VALUES(1, 2, 3, 255)), *out = blank(ACL_FLOAT, INTS(2, 2));
    RUN(aclnnMul, x, tensor(ACL_FLOAT, INTS(2, 1), VALUES(0.5, 3)), out);
    EXPECT(out, 0, 0.5, 1, 9, 765);
    RUN(aclnnMul, tensor(ACL_BF16, INTS(2), VALUES(0.5, 3)), x, out);
    EXPECT(out, 0, 0.5, 6, 1.5, 764); // 765 in bfloat16
    REFUSED(161002, "broadcast", PLAN(aclnnMul, x, blank(ACL_FLOAT, INTS(3)), out));
    REFUSED(161002, "out is", PLAN(aclnnMul, x, x, blank(ACL_FLOAT, INTS(4))));
    REFUSED(161002, "other cannot be", PLAN(aclnnMul, x, blank(ACL_UINT16, INTS(2)), out));
}

TEST(add_scales_its_second_term) {
    aclTensor *x = tensor(ACL_FLOAT16, INTS(2, 2), VALUES(1, 2, 3, 4)), *out = blank(ACL_FLOAT16, INTS(2, 2));
    RUN(aclnnAdd, x, tensor(ACL_FLOAT16, INTS(2), VALUES(8, -2)), scalar(0.25), out);
    EXPECT(out, 0, 3, 1.5, 5, 3.5);
    REFUSED(161001, "alpha is NULL", PLAN(aclnnAdd, x, x, NULL, out));
    REFUSED(161002, "out is", PLAN(aclnnAdd, x, x, scalar(1), blank(ACL_FLOAT16, INTS(4))));
}

// In bfloat16, 0.22 is 225/1024. Three times that is 675/1024, which rounds to 676/1024.
TEST(add_rounds_alpha_and_the_product_in_bfloat16) {
    aclTensor *x = tensor(ACL_BF16, INTS(2), VALUES(-225, -0.65625)), *y = tensor(ACL_BF16, INTS(2), VALUES(1024, 3));
    RUN(aclnnInplaceAdd, x, y, scalar(0.22f));
    EXPECT(x, 0, 0, 4.0 / 1024);
}

// The factor is 1 + 2^-11 - 2^-20, which is 1 in float16. Times 2047 it would round to 2048.
TEST(muls_rounds_its_factor_only_for_float16) {
    aclTensor *half = blank(ACL_FLOAT16, INTS(1)), *out = blank(ACL_BF16, INTS(2));
    RUN(aclnnMuls, tensor(ACL_FLOAT16, INTS(1), VALUES(2047)), scalar(1 + 0x1p-11f - 0x1p-20f), half);
    EXPECT(half, 0, 2047);
    RUN(aclnnMuls, tensor(ACL_BF16, INTS(2), VALUES(255, -2)), scalar(1.003f), out);
    EXPECT(out, 0, 256, -2); // 255.77 and -2.006
    REFUSED(161002, "must be [1]", PLAN(aclnnMuls, half, scalar(2), out));
}

TEST(a_mask_selects_what_is_filled) {
    aclTensor *ids = tensor(ACL_INT32, INTS(2, 2), VALUES(-1, 0, 3, -1)), *mask = blank(ACL_BOOL, INTS(2, 2));
    aclTensor *x = tensor(ACL_BF16, INTS(2, 2), VALUES(NAN, 2, 3, 4));
    RUN(aclnnLtScalar, ids, integer(0), mask);
    RUN(aclnnInplaceMaskedFillScalar, ids, mask, integer(7));
    RUN(aclnnInplaceMaskedFillScalar, x, mask, integer(0));
    EXPECT(mask, 0, 1, 0, 0, 1);
    EXPECT(ids, 0, 7, 0, 3, 7);
    EXPECT(x, 0, 0, 2, 3, 0);
    RUN(aclnnInplaceMaskedFillScalar, x, tensor(ACL_BOOL, INTS(2, 1), VALUES(0, 1)), scalar(0.5));
    EXPECT(x, 0, 0, 2, 0.5, 0.5);
    REFUSED(161002, "value cannot be float32", PLAN(aclnnInplaceMaskedFillScalar, ids, mask, scalar(1)));
    REFUSED(161002, "mask cannot be int32", PLAN(aclnnInplaceMaskedFillScalar, x, ids, scalar(1)));
    REFUSED(161002, "must be [2,2]", PLAN(aclnnLtScalar, ids, integer(0), blank(ACL_BOOL, INTS(4))));
}

TEST(inplace_zero_clears_only_its_view) {
    aclTensor *x = blank(ACL_BF16, INTS(2, 2));
    RUN(aclnnInplaceZero, view(x, INTS(2), INTS(2), 1));
    EXPECT(x, 0, NAN, 0, NAN, 0);
}
