// The operators of libopapi_nn.
#include "harness.h"

static const aclDataType halves[] = {ACL_BF16, ACL_FLOAT16};

static aclTensor *table(void) { return tensor(ACL_BF16, INTS(3, 2), VALUES(1, 2, 3, 4, 5, 6)); }

TEST(embedding_gives_garbage_for_a_large_index_and_faults_on_a_negative_one) {
    aclTensor *ids = tensor(ACL_INT32, INTS(3), VALUES(2, 0, 3)), *out = blank(ACL_BF16, INTS(3, 2));
    RUN(aclnnEmbedding, table(), ids, out);
    EXPECT(out, 0, 5, 6, 1, 2, NAN, NAN);
    RUN(aclnnEmbedding, table(), tensor(ACL_INT64, INTS(3), VALUES(-1)), out);
    REFUSED(507035, "index -1", sync_stream());
    REFUSED(161002, "2 dims", PLAN(aclnnEmbedding, blank(ACL_BF16, INTS(6)), ids, out));
    REFUSED(161002, "indices cannot be int8", PLAN(aclnnEmbedding, table(), blank(ACL_INT8, INTS(3)), out));
    REFUSED(161002, "out is float16", PLAN(aclnnEmbedding, table(), ids, blank(ACL_FLOAT16, INTS(3, 2))));
    REFUSED(161002, "must be [3,2]", PLAN(aclnnEmbedding, table(), ids, blank(ACL_BF16, INTS(6))));
}

TEST(index_select_takes_rows_or_columns) {
    aclTensor *rows = blank(ACL_BF16, INTS(2, 2)), *columns = blank(ACL_BF16, INTS(3, 1));
    RUN(aclnnIndexSelect, table(), 0, tensor(ACL_INT64, INTS(2), VALUES(2, 1)), rows);
    RUN(aclnnIndexSelect, table(), -1, tensor(ACL_INT32, INTS(1), VALUES(1)), columns);
    EXPECT(rows, 0, 5, 6, 3, 4);
    EXPECT(columns, 0, 2, 4, 6);
    RUN(aclnnIndexSelect, table(), 1, tensor(ACL_INT32, INTS(1), VALUES(2)), columns);
    REFUSED(507035, "index 2 is outside 0 to 1", sync_stream());
    REFUSED(161002, "at most 1 dim", PLAN(aclnnIndexSelect, table(), 0, blank(ACL_INT32, INTS(2, 1)), rows));
    REFUSED(161002, "must be [1,2]", PLAN(aclnnIndexSelect, table(), 0, blank(ACL_INT32, INTS(1)), rows));
}

TEST(scatter_writes_only_the_named_rows) {
    aclTensor *cache = table(), *updates = tensor(ACL_BF16, INTS(2, 2), VALUES(7, 8, 9, 10));
    aclTensor *slots = tensor(ACL_INT32, INTS(2, 1), VALUES(2, 0));
    RUN(aclnnScatterNdUpdate, cache, slots, updates);
    EXPECT(cache, 0, 9, 10, 3, 4, 7, 8);
    RUN(aclnnScatterNdUpdate, cache, tensor(ACL_INT64, INTS(1, 2), VALUES(1, 1)), tensor(ACL_BF16, INTS(1), VALUES(0)));
    EXPECT(cache, 0, 9, 10, 3, 0, 7, 8);
    RUN(aclnnScatterNdUpdate, view(cache, INTS(3, 1), INTS(2, 1), 1), slots, view(updates, INTS(2, 1), INTS(2, 1), 0));
    EXPECT(cache, 0, 9, 9, 3, 0, 7, 7);
    RUN(aclnnScatterNdUpdate, cache, tensor(ACL_INT32, INTS(2, 1), VALUES(0, -1)), updates);
    REFUSED(507035, "index -1", sync_stream());
    REFUSED(161002, "2 or more dims", PLAN(aclnnScatterNdUpdate, cache, blank(ACL_INT32, INTS(2)), updates));
    REFUSED(161002, "must be [2,2]", PLAN(aclnnScatterNdUpdate, cache, slots, table()));
    REFUSED(161002, "updates is float32", PLAN(aclnnScatterNdUpdate, cache, slots, blank(ACL_FLOAT, INTS(2, 2))));
    REFUSED(161002, "varRef cannot be int32", PLAN(aclnnScatterNdUpdate, slots, slots, slots));
}

TEST(rms_norm_normalises_the_dims_of_gamma) {
    // With epsilon 3, the mean squares 13 and 1 become 4 squared and 2 squared.
    aclTensor *x = tensor(ACL_BF16, INTS(1, 2, 2), VALUES(1, 5, -1, 1)), *y = blank(ACL_BF16, INTS(1, 2, 2));
    aclTensor *gamma = tensor(ACL_FLOAT, INTS(2), VALUES(2, 3)), *rstd = blank(ACL_FLOAT, INTS(1, 2, 1));
    RUN(aclnnRmsNorm, x, gamma, 3, y, rstd);
    EXPECT(y, 0, 0.5, 3.75, -1, 1.5);
    EXPECT(rstd, 0, 0.25, 0.5);
    REFUSED(161001, "rstd is NULL", PLAN(aclnnRmsNorm, x, gamma, 3, y, NULL));
    REFUSED(161002, "rstd cannot be", PLAN(aclnnRmsNorm, x, gamma, 3, y, blank(ACL_BF16, INTS(1, 2, 1))));
    REFUSED(161002, "gamma is float16", PLAN(aclnnRmsNorm, x, blank(ACL_FLOAT16, INTS(2)), 3, y, rstd));
    REFUSED(561002, "must be [1,2,1]", PLAN(aclnnRmsNorm, x, gamma, 3, y, blank(ACL_FLOAT, INTS(2))));
    REFUSED(561002, "last dims", PLAN(aclnnRmsNorm, x, blank(ACL_BF16, INTS(4)), 3, y, rstd));
}

TEST(add_rms_norm_also_gives_the_sum) {
    aclTensor *a = tensor(ACL_FLOAT16, INTS(1, 2), VALUES(3, 1)), *b = tensor(ACL_FLOAT16, INTS(1, 2), VALUES(-2, 4));
    aclTensor *gamma = tensor(ACL_FLOAT16, INTS(2), VALUES(2, 3)), *rstd = blank(ACL_FLOAT, INTS(1, 1));
    aclTensor *y = blank(ACL_FLOAT16, INTS(1, 2)), *sum = blank(ACL_FLOAT16, INTS(1, 2));
    RUN(aclnnAddRmsNorm, a, b, gamma, 3, y, rstd, sum);
    EXPECT(sum, 0, 1, 5);
    EXPECT(y, 0, 0.5, 3.75);
    EXPECT(rstd, 0, 0.25);
    REFUSED(161001, "xOut is NULL", PLAN(aclnnAddRmsNorm, a, b, gamma, 3, y, rstd, NULL));
    REFUSED(161002, "gamma is float32", PLAN(aclnnAddRmsNorm, a, b, blank(ACL_FLOAT, INTS(2)), 3, y, rstd, sum));
    REFUSED(161002, "x2 is [2]", PLAN(aclnnAddRmsNorm, a, gamma, gamma, 3, y, rstd, sum));
    REFUSED(161002, "negative", PLAN(aclnnAddRmsNorm, a, b, gamma, -1, y, rstd, sum));
}

TEST(matmul_takes_a_weight_either_way_round) {
    for (int i = 0; i < 2; i++) {
        aclTensor *x = tensor(halves[i], INTS(2, 3), VALUES(1, 2, 3, -1, 0, 2)), *out = blank(halves[i], INTS(2, 2));
        aclTensor *w = tensor(halves[i], INTS(6), VALUES(1, 2, 3, 4, 5, 6));
        RUN(aclnnMatmul, x, view(w, INTS(3, 2), INTS(1, 3), 0), out, 0);
        EXPECT(out, 0, 14, 32, 5, 8);
        RUN(aclnnMatmul, x, view(w, INTS(3, 2), INTS(2, 1), 0), out, 0);
        EXPECT(out, 0, 22, 28, 9, 10);
    }
}

TEST(matmul_matches_plain_loops_across_tile_edges) {
    enum { M = 53, K = 19, N = 7 };
    double x[M * K], w[N * K], want[M * N] = {0};
    for (int i = 0; i < M * K; i++)
        x[i] = i * i % 11 - 5;
    for (int i = 0; i < N * K; i++)
        w[i] = i * 5 % 13 - 6;
    for (int i = 0; i < M * N; i++)
        for (int k = 0; k < K; k++)
            want[i] += x[i / N * K + k] * w[i % N * K + k];
    aclTensor *weight = tensor(ACL_FLOAT16, INTS(N, K), (Values){N * K, w}), *out = blank(ACL_FLOAT16, INTS(M, N));
    RUN(aclnnMatmul, tensor(ACL_FLOAT16, INTS(M, K), (Values){M * K, x}), view(weight, INTS(K, N), INTS(1, K), 0), out,
        0);
    expect(out, 0, (Values){M * N, want}, __FILE__, __LINE__);
}

TEST(matmul_sums_in_float32_and_rounds_once) {
    // A bfloat16 sum of ones would stop at 256. Its steps around 601 are 4.
    aclTensor *x = tensor(ACL_BF16, INTS(1, 601), VALUES(1)), *w = tensor(ACL_BF16, INTS(601, 1), VALUES(1));
    aclTensor *out = blank(ACL_BF16, INTS(1, 1)), *wide = blank(ACL_FLOAT, INTS(1, 1));
    RUN(aclnnMatmul, x, w, out, 0);
    RUN(aclnnMatmul, x, w, wide, 0);
    EXPECT(out, 0, 600);
    EXPECT(wide, 0, 600);
    REFUSED(161002, "mat2 is float16", PLAN(aclnnMatmul, x, blank(ACL_FLOAT16, INTS(601, 1)), out, 0));
    REFUSED(161002, "mat2 is float32", PLAN(aclnnMatmul, x, blank(ACL_FLOAT, INTS(601, 1)), out, 0));
    REFUSED(161002, "cannot be multiplied", PLAN(aclnnMatmul, x, x, out, 0));
    REFUSED(161002, "must be [601,601]", PLAN(aclnnMatmul, w, x, out, 0));
    REFUSED(161002, "cubeMathType 2", PLAN(aclnnMatmul, x, w, out, 2));
}

// Counts the columns of row 0 that differ between a batch of one and of two. Each is 257, a tie in bfloat16.
static int differences_between_batches(void) {
    aclTensor *w = tensor(ACL_BF16, INTS(2, 64), VALUES(1)), *out[2];
    for (int i = 0; i < 2; i++) {
        out[i] = blank(ACL_BF16, INTS(i + 1, 64));
        RUN(aclnnMatmul, tensor(ACL_BF16, INTS(i + 1, 2), VALUES(256, 1)), w, out[i], 0);
        EXPECT(out[i], 1, 257);
    }
    int differences = 0;
    for (int i = 0; i < 64; i++)
        differences += element(out[0], i) != element(out[1], i);
    return differences;
}

TEST(rounding_varies_with_the_batch_only_on_request) {
    CHECK(differences_between_batches() == 0);
    restart_with("BELAY_SIM_BATCH_ROUNDING", "1");
    int differences = differences_between_batches();
    CHECK(differences > 0 && differences_between_batches() == differences);
}

TEST(addmm_scales_and_broadcasts_the_bias) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 3), VALUES(1, 2, 3, -1, 0, 2)), *out = blank(ACL_BF16, INTS(2, 2));
    aclTensor *bias = tensor(ACL_BF16, INTS(2), VALUES(10, 20));
    aclScalar *one = scalar(1), *narrow = aclCreateScalar(&(uint16_t){0x3f80}, ACL_BF16);
    RUN(aclnnAddmm, bias, x, table(), one, one, out, 0);
    EXPECT(out, 0, 32, 48, 19, 30);
    RUN(aclnnAddmm, tensor(ACL_BF16, INTS(2, 1), VALUES(10, 20)), x, table(), scalar(0.5f), scalar(2), out, 0);
    EXPECT(out, 0, 49, 61, 28, 30);
    REFUSED(161002, "beta cannot be bfloat16", PLAN(aclnnAddmm, bias, x, table(), narrow, one, out, 0));
    REFUSED(161001, "alpha is NULL", PLAN(aclnnAddmm, bias, x, table(), one, NULL, out, 0));
    REFUSED(161002, "broadcast", PLAN(aclnnAddmm, blank(ACL_BF16, INTS(3)), x, table(), one, one, out, 0));
    REFUSED(161002, "self is float32", PLAN(aclnnAddmm, blank(ACL_FLOAT, INTS(2)), x, table(), one, one, out, 0));
    REFUSED(161002, "mat1 needs 2", PLAN(aclnnAddmm, bias, blank(ACL_BF16, INTS(1, 2, 3)), table(), one, one, out, 0));
    OK(aclDestroyScalar(narrow));
}

TEST(inplace_addmm_adds_to_a_result_of_the_products_shape) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 3), VALUES(1, 2, 3, -1, 0, 2));
    aclTensor *sum = tensor(ACL_BF16, INTS(2, 2), VALUES(10, 20, 30, 40));
    aclScalar *one = scalar(1);
    RUN(aclnnInplaceAddmm, sum, x, table(), one, one, 0);
    EXPECT(sum, 0, 32, 48, 39, 50);
    RUN(aclnnInplaceAddmm, sum, x, table(), scalar(0.5f), scalar(2), 0);
    EXPECT(sum, 0, 60, 80, 37.5, 45);
    REFUSED(161002, "must be [2,2]", PLAN(aclnnInplaceAddmm, blank(ACL_BF16, INTS(1, 2)), x, table(), one, one, 0));
    REFUSED(161002, "selfRef is float32", PLAN(aclnnInplaceAddmm, blank(ACL_FLOAT, INTS(2, 2)), x, table(), one, one, 0));
    REFUSED(161001, "selfRef is NULL", PLAN(aclnnInplaceAddmm, NULL, x, table(), one, one, 0));
}

TEST(gelu_has_an_exact_form_and_an_approximate_one) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(4), VALUES(0, 1, -3, 200)), *y = blank(ACL_FLOAT, INTS(4));
    RUN(aclnnGeluV2, x, 0, y);
    EXPECT(y, 1e-6, 0, 0.8413447, -0.0040497, 200);
    RUN(aclnnGeluV2, x, 1, y);
    EXPECT(y, 1e-6, 0, 0.8411920, -0.0036374, 200);
    REFUSED(161002, "0 or 1", PLAN(aclnnGeluV2, x, 2, y));
    REFUSED(161002, "is float16", PLAN(aclnnGeluV2, x, 0, blank(ACL_FLOAT16, INTS(4))));
    REFUSED(161002, "must be [4]", PLAN(aclnnGeluV2, x, 0, blank(ACL_FLOAT, INTS(2, 2))));
}

TEST(swiglu_gates_the_second_half_with_the_first) {
    // sigmoid(ln 3) is 3/4.
    aclTensor *x = tensor(ACL_FLOAT, INTS(2, 4), VALUES(log(3), 0, 4, 5, 100, -100, 2, 3));
    aclTensor *out = blank(ACL_FLOAT, INTS(2, 2));
    RUN(aclnnSwiGlu, x, -1, out);
    EXPECT(out, 1e-6, 3 * log(3), 0, 200, 0);
    REFUSED(161002, "contiguous", PLAN(aclnnSwiGlu, view(x, INTS(2, 2), INTS(4, 1), 0), 1, out));
    REFUSED(161002, "odd", PLAN(aclnnSwiGlu, blank(ACL_FLOAT, INTS(2, 5)), 1, out));
    REFUSED(161002, "must be [1,4]", PLAN(aclnnSwiGlu, x, 0, out));
}

TEST(geglu_gates_the_second_half_with_the_gelu_of_the_first) {
    // The tanh form of GELU gives 0.841192 at 1, and so -0.158808 at -1.
    aclTensor *x = tensor(ACL_FLOAT, INTS(2, 4), VALUES(1, -1, 2, 10, 20, 0, 3, 3));
    aclTensor *out = blank(ACL_FLOAT, INTS(2, 2)), *gelu = blank(ACL_FLOAT, INTS(2, 2));
    RUN(aclnnGeGluV3, x, -1, 1, true, out, gelu);
    EXPECT(gelu, 1e-6, 0.841192, -0.158808, 20, 0);
    EXPECT(out, 1e-5, 1.682384, -1.58808, 60, 0);
    REFUSED(161001, "outGelu is NULL", PLAN(aclnnGeGluV3, x, -1, 1, true, out, NULL));
    REFUSED(161002, "outGelu is [2,4]", PLAN(aclnnGeGluV3, x, -1, 1, true, out, x));
    REFUSED(161002, "odd", PLAN(aclnnGeGluV3, blank(ACL_FLOAT, INTS(2, 5)), 1, 1, true, out, gelu));
    REFUSED(161002, "only the tanh form", PLAN(aclnnGeGluV3, x, -1, 1, false, out, gelu));
}

TEST(clipped_swiglu_cuts_off_both_halves_in_the_counted_rows) {
    // With this alpha, the sigmoid is 9/10 at the limit of 2, 3/4 at 1, and 1/28 at -3.
    aclTensor *x = tensor(ACL_FLOAT, INTS(3, 4), VALUES(5, 1, 7, -7, -3, 1, 1, 0, 1, 1, 1, INFINITY));
    aclTensor *out = blank(ACL_FLOAT, INTS(3, 2)), *counts = tensor(ACL_INT64, INTS(2), VALUES(0, 2));
    RUN(aclnnClippedSwiglu, x, counts, -1, log(3), 2, 1, false, out);
    EXPECT(out, 1e-6, 5.4, -0.75, -6.0 / 28, 0.75, NAN, NAN);
    RUN(aclnnClippedSwiglu, x, NULL, -1, log(3), 2, 1, false, out);
    EXPECT(out, 1e-6, 5.4, -0.75, -6.0 / 28, 0.75, 1.5, NAN);
    REFUSED(161002, "at most 1024", PLAN(aclnnClippedSwiglu, x, blank(ACL_INT64, INTS(1025)), -1, 1, 2, 1, false, out));
    REFUSED(161002, "not interleaved", PLAN(aclnnClippedSwiglu, x, NULL, -1, 1, 2, 1, true, out));
    put(counts, 0, VALUES(2));
    RUN(aclnnClippedSwiglu, x, counts, -1, 1, 2, 1, false, out);
    REFUSED(507035, "1 rows left", sync_stream());
}

TEST(layer_norm_centres_and_scales_each_row) {
    // Both rows have a variance of 9.
    aclTensor *x = tensor(ACL_FLOAT16, INTS(2, 2), VALUES(1, 7, 3, -3)), *out = blank(ACL_FLOAT16, INTS(2, 2));
    aclTensor *weight = tensor(ACL_FLOAT, INTS(2), VALUES(4, 8)), *bias = tensor(ACL_FLOAT, INTS(2), VALUES(1, 2));
    aclIntArray *shape = int_array(INTS(2));
    RUN(aclnnLayerNorm, x, shape, weight, bias, 7, out, NULL, NULL);
    EXPECT(out, 0, -2, 8, 4, -4);
    REFUSED(161002, "bias is float16", PLAN(aclnnLayerNorm, x, shape, weight, blank(ACL_FLOAT16, INTS(2)), 7, out, NULL, NULL));
    REFUSED(161002, "normalizedShape", PLAN(aclnnLayerNorm, x, int_array(INTS(4)), weight, bias, 7, out, NULL, NULL));
}

TEST(softmax_and_its_logarithm_work_along_any_dim) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(2, 2), VALUES(0, log(3), 0, -INFINITY)), *out = blank(ACL_FLOAT, INTS(2, 2));
    RUN(aclnnSoftmax, x, 1, out);
    EXPECT(out, 1e-7, 0.25, 0.75, 1, 0);
    RUN(aclnnSoftmax, x, 0, out);
    EXPECT(out, 1e-7, 0.5, 1, 0.5, 0);
    RUN(aclnnLogSoftmax, x, -1, out);
    EXPECT(out, 1e-6, log(0.25), log(0.75), 0, -INFINITY);
    RUN(aclnnSoftmax, tensor(ACL_FLOAT, INTS(2, 2), VALUES(1, NAN)), 1, out);
    EXPECT(out, 0, NAN);
    REFUSED(161002, "no dim -3", PLAN(aclnnLogSoftmax, x, -3, out));
    REFUSED(161002, "must be [2,2]", PLAN(aclnnSoftmax, x, 1, blank(ACL_FLOAT, INTS(4))));
}

TEST(sigmoid_saturates) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(4), VALUES(0, log(3), -200, 200)), *out = blank(ACL_FLOAT, INTS(4));
    RUN(aclnnSigmoid, x, out);
    EXPECT(out, 1e-7, 0.5, 0.75, 0, 1);
    REFUSED(161002, "must be [4]", PLAN(aclnnSigmoid, x, blank(ACL_FLOAT, INTS(2, 2))));
}
