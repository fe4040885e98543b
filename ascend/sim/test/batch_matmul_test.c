// BatchMatMul.
#include "harness.h"

TEST(batch_matmul_takes_either_factor_transposed_or_shared) {
    const aclDataType dtypes[] = {ACL_BF16, ACL_FLOAT16, ACL_FLOAT};
    for (int i = 0; i < 3; i++) {
        aclTensor *a = tensor(dtypes[i], INTS(2, 2, 2), VALUES(1, 2, 3, 4, 0, 1, -1, 0));
        aclTensor *b = tensor(dtypes[i], INTS(2, 2, 2), VALUES(5, 6, 7, 8, 1, 2, 3, 4));
        aclTensor *out = blank(dtypes[i], INTS(2, 2, 2));
        RUN(aclnnBatchMatMul, a, b, out, 0);
        EXPECT(out, 0, 19, 22, 43, 50, 3, 4, -1, -2);
        RUN(aclnnBatchMatMul, a, view(b, INTS(2, 2, 2), INTS(4, 1, 2), 0), out, 0);
        EXPECT(out, 0, 17, 23, 39, 53, 2, 4, -1, -3);
        RUN(aclnnBatchMatMul, view(a, INTS(2, 2, 2), INTS(4, 1, 2), 0), b, out, 0);
        EXPECT(out, 0, 26, 30, 38, 44, -3, -4, 1, 2);
        RUN(aclnnBatchMatMul, a, view(b, INTS(1, 2, 2), INTS(4, 2, 1), 0), out, 0);
        EXPECT(out, 0, 19, 22, 43, 50, 7, 8, -5, -6);
    }
}

TEST(batch_matmul_refuses_factors_that_do_not_fit) {
    aclTensor *a = blank(ACL_BF16, INTS(2, 1, 3)), *b = blank(ACL_BF16, INTS(2, 3, 4));
    aclTensor *out = blank(ACL_BF16, INTS(2, 1, 4));
    REFUSED(161002, "3 dims", PLAN(aclnnBatchMatMul, a, blank(ACL_BF16, INTS(3, 4)), out, 0));
    REFUSED(161002, "cannot be multiplied", PLAN(aclnnBatchMatMul, a, a, out, 0));
    REFUSED(161002, "cannot be multiplied", PLAN(aclnnBatchMatMul, a, blank(ACL_BF16, INTS(3, 3, 4)), out, 0));
    REFUSED(161002, "must be [2,1,4]", PLAN(aclnnBatchMatMul, a, b, a, 0));
    REFUSED(161002, "mat2 is float16", PLAN(aclnnBatchMatMul, a, blank(ACL_FLOAT16, INTS(2, 3, 4)), out, 0));
}
