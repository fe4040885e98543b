// GroupedMatmulV5, alone and as part of a layer of experts.
#include "harness.h"

typedef struct {
    aclTensor *x, *weight, *counts, *out, *scale, *token_scale, *bias;
} Grouped;

static aclnnStatus plan_lists(aclTensorList *x, Grouped g) {
    return PLAN(aclnnGroupedMatmulV5, x, list_of(g.weight), list_of(g.bias), list_of(g.scale), NULL, NULL, NULL,
                list_of(g.token_scale), g.counts, NULL, NULL, NULL, 2, 0, 1, 0, NULL, list_of(g.out), NULL, NULL);
}

static aclnnStatus plan(Grouped g) { return plan_lists(list_of(g.x), g); }

static aclTensor *run(Grouped g) {
    OK(plan(g));
    OK(LAUNCH(aclnnGroupedMatmulV5));
    return g.out;
}

static Grouped changed;
#define WITH(g, field, value) (changed = g, changed.field = value, changed)

// Expert 0 has two rows, expert 1 none, and expert 2 one. The last row is in no group.
static Grouped example(aclDataType in, aclDataType out) {
    return (Grouped){.x = tensor(in, INTS(4, 2), VALUES(1, 2, 3, 4, 5, 6, 7, 8)),
                     .weight = tensor(in, INTS(3, 2, 2), VALUES(1, 2, 3, 4, 9, 9, 9, 9, 0, -1, 2, 0)),
                     .counts = tensor(ACL_INT64, INTS(3), VALUES(2, 0, 1)),
                     .out = blank(out, INTS(4, 2))};
}

static aclTensor *transposed(aclTensor *w, int64_t experts, int64_t k, int64_t n) {
    return view(w, INTS(experts, k, n), INTS(k * n, 1, k), 0);
}

TEST(grouped_matmul_gives_each_group_its_own_weight) {
    for (int i = 0; i < 3; i++) {
        aclDataType dtype = (aclDataType[]){ACL_BF16, ACL_FLOAT16, ACL_FLOAT}[i];
        Grouped g = example(dtype, dtype);
        EXPECT(run(g), 0, 7, 10, 15, 22, 12, -5, NAN, NAN);
        put(g.out, 6, VALUES(0, 42));
        EXPECT(run(WITH(g, weight, transposed(g.weight, 3, 2, 2))), 0, 5, 11, 11, 25, -6, 10, 0, 42);
    }
}

TEST(grouped_matmul_adds_each_groups_bias) {
    Grouped g = example(ACL_BF16, ACL_BF16), half = example(ACL_FLOAT16, ACL_FLOAT16);
    g.bias = tensor(ACL_FLOAT, INTS(3, 2), VALUES(1, 2, 50, 50, 3, 4));
    half.bias = tensor(ACL_FLOAT16, INTS(3, 2), VALUES(1, 2, 50, 50, 3, 4));
    EXPECT(run(g), 0, 8, 12, 16, 24, 15, -1, NAN, NAN);
    EXPECT(run(half), 0, 8, 12, 16, 24, 15, -1, NAN, NAN);
    REFUSED(161002, "bias cannot be bfloat16", plan(WITH(g, bias, blank(ACL_BF16, INTS(3, 2)))));
    REFUSED(161002, "bias cannot be float32", plan(WITH(half, bias, g.bias)));
    REFUSED(161002, "must be [3,2]", plan(WITH(g, bias, blank(ACL_FLOAT, INTS(2)))));
}

// The sizes are multiples of no tile, and the group is longer than a band. Only expert 1's weight is not NaN.
TEST(grouped_matmul_handles_odd_sizes_in_both_layouts) {
    Grouped g = {.x = tensor(ACL_FLOAT, INTS(50, 9), VALUES(1, 1, 1, 1, 1, 1, 1, 1, 2, 0, 0, 0, 0, 0, 0, 0, 0, -1)),
                 .weight = blank(ACL_FLOAT, INTS(3, 9, 5)),
                 .counts = tensor(ACL_INT64, INTS(3), VALUES(0, 50, 0)),
                 .out = blank(ACL_FLOAT, INTS(50, 5))};
    for (int i = 0; i < 45; i++)
        put(g.weight, 45 + i, VALUES(i));
    EXPECT(run(g), 0, 220, 230, 240, 250, 260, -40, -41, -42, -43, -44);
    EXPECT(run(WITH(g, weight, transposed(g.weight, 3, 9, 5))), 0, 44, 134, 224, 314, 404, -8, -17, -26, -35, -44);
}

TEST(grouped_matmul_faults_on_counts_that_do_not_fit) {
    Grouped g = example(ACL_BF16, ACL_BF16);
    put(g.counts, 1, VALUES(2));
    run(g);
    REFUSED(507015, "groupList[2] is 1, but x has 0 rows left", sync_stream());
    run(WITH(g, counts, blank(ACL_INT64, INTS(3))));
    REFUSED(507015, "groupList[0] is -1", sync_stream());
}

TEST(grouped_matmul_has_rules) {
    Grouped g = example(ACL_BF16, ACL_BF16);
    REFUSED(161001, "weight is NULL", plan(WITH(g, weight, NULL)));
    REFUSED(161002, "weight is float16", plan(WITH(g, weight, blank(ACL_FLOAT16, INTS(3, 2, 2)))));
    REFUSED(161002, "out is float32", plan(WITH(g, out, blank(ACL_FLOAT, INTS(4, 2)))));
    REFUSED(161002, "must be [4,2]", plan(WITH(g, out, blank(ACL_BF16, INTS(3, 2)))));
    REFUSED(161002, "[groups,k,n]", plan(WITH(g, weight, blank(ACL_BF16, INTS(3, 3, 2)))));
    REFUSED(161002, "weight must be contiguous", plan(WITH(g, weight, view(g.weight, INTS(3, 2, 2), INTS(2, 6, 1), 0))));
    REFUSED(161002, "x cannot be transposed", plan(WITH(g, x, view(g.x, INTS(4, 2), INTS(1, 4), 0))));
    REFUSED(161002, "at most 65535", plan(WITH(g, weight, blank(ACL_BF16, INTS(3, 2, 65536)))));
    REFUSED(161002, "1025 groups", plan(WITH(g, weight, blank(ACL_BF16, INTS(1025, 2, 2)))));
    REFUSED(161002, "groupList cannot be int32", plan(WITH(g, counts, blank(ACL_INT32, INTS(3)))));
    REFUSED(161002, "must be [3]", plan(WITH(g, counts, blank(ACL_INT64, INTS(4)))));
    REFUSED(161002, "scale must be NULL", plan(WITH(g, scale, blank(ACL_BF16, INTS(3, 2)))));
}

TEST(grouped_matmul_needs_its_lists_until_phase_2) {
    Grouped g = example(ACL_BF16, ACL_BF16);
    const int64_t dims[] = {4, 2};
    const aclTensor *item = aclCreateTensor(dims, 2, ACL_BF16, NULL, 0, ACL_FORMAT_ND, dims, 2, address_of(g.x));
    aclTensorList *list = aclCreateTensorList(&item, 1), *empty = aclCreateTensorList(NULL, 0);
    REFUSED(161002, "x must hold one tensor", plan_lists(empty, g));
    OK(plan_lists(list, g));
    OK(aclDestroyTensorList(list));
    OK(aclDestroyTensorList(empty));
    REFUSED(161002, "x was destroyed before phase 2", LAUNCH(aclnnGroupedMatmulV5));
}

TEST(grouped_matmul_scales_int8_by_channel_and_token) {
    for (int bfloat = 0; bfloat < 2; bfloat++) {
        Grouped g = example(ACL_INT8, bfloat ? ACL_BF16 : ACL_FLOAT16);
        g.scale = tensor(bfloat ? ACL_BF16 : ACL_FLOAT, INTS(3, 2), VALUES(1, 0.5, NAN, NAN, 2, 4));
        g.token_scale = tensor(ACL_FLOAT, INTS(4), VALUES(1, 2, 0.25, 1));
        EXPECT(run(g), 0, 7, 5, 30, 22, 6, -5, NAN, NAN);
        EXPECT(run(WITH(g, weight, transposed(g.weight, 3, 2, 2))), 0, 5, 5.5, 22, 25, -3, 10, NAN, NAN);
        REFUSED(161002, "scale cannot be", plan(WITH(g, scale, blank(bfloat ? ACL_FLOAT : ACL_BF16, INTS(3, 2)))));
        REFUSED(161002, "scale cannot be NULL", plan(WITH(g, scale, NULL)));
        REFUSED(161002, "must be [4]", plan(WITH(g, token_scale, blank(ACL_FLOAT, INTS(4, 1)))));
    }
}

// Each of expert 1's 64 rows of weights is 1, 2, -1, -8, 7, 0, 0, 3. The scale is 1/64, so the bias is 8 times those.
TEST(grouped_matmul_unpacks_int4_and_relies_on_the_bias) {
    const double scale = 0x3c800000 + 0x1fff; // The low 13 bits are not read.
    Grouped g = {.x = tensor(ACL_INT8, INTS(2, 64), VALUES(-128, 127, 5, 8)),
                 .weight = tensor(ACL_INT32, INTS(2, 64, 1), VALUES(0x30078f21)),
                 .counts = tensor(ACL_INT64, INTS(2), VALUES(0, 2)),
                 .out = blank(ACL_FLOAT16, INTS(2, 8)),
                 .scale = tensor(ACL_UINT64, INTS(2, 1, 8), VALUES(scale)),
                 .token_scale = tensor(ACL_FLOAT, INTS(2), VALUES(1, 2)),
                 .bias = blank(ACL_FLOAT, INTS(2, 8))};
    put(g.weight, 0, VALUES(0));
    put(g.scale, 0, VALUES(0));
    put(g.bias, 8, VALUES(8, 16, -8, -64, 56, 0, 0, 24));
    EXPECT(run(g), 0, 3, 6, -3, -24, 21, 0, 0, 9, 6, 12, -6, -48, 42, 0, 0, 18); // The mean of x is 3.
    EXPECT(run(WITH(g, bias, tensor(ACL_FLOAT, INTS(2, 8), VALUES(0)))), 0, -5, -10, 5, 40, -35, 0, 0, -15, -10, -20,
           10, 80, -70, 0, 0, -30);
    REFUSED(161002, "bias cannot be NULL", plan(WITH(g, bias, NULL)));
    REFUSED(161002, "scale cannot be float32", plan(WITH(g, scale, blank(ACL_FLOAT, INTS(2, 1, 8)))));
    REFUSED(161002, "must be [2,1,8]", plan(WITH(g, scale, blank(ACL_UINT64, INTS(2, 8)))));
    g.out = blank(ACL_FLOAT16, INTS(2, 16));
    REFUSED(161002, "transposed", plan(WITH(g, weight, transposed(blank(ACL_INT32, INTS(2, 2, 64)), 2, 64, 2))));
    g.x = blank(ACL_INT8, INTS(2, 32));
    REFUSED(561002, "multiple of 64", plan(WITH(g, weight, blank(ACL_INT32, INTS(2, 32, 2)))));
}

// Queues a layer for two tokens of width 1, which each choose two experts. The experts multiply by 1, 10 and 100.
static void run_layer(aclTensor *out, aclTensor *x, aclTensor *logits, aclTensor *weight) {
    aclTensor *probs = blank(ACL_FLOAT, INTS(2, 2)), *ids = blank(ACL_INT32, INTS(2, 2));
    aclTensor *indices = blank(ACL_INT32, INTS(4));
    Grouped g = {.x = blank(ACL_BF16, INTS(4, 1)),
                 .weight = weight,
                 .counts = blank(ACL_INT64, INTS(3)),
                 .out = blank(ACL_BF16, INTS(4, 1))};
    RUN(aclnnMoeGatingTopKSoftmaxV2, logits, NULL, 2, 1, false, probs, ids, NULL);
    RUN(aclnnMoeInitRoutingV3, x, ids, NULL, NULL, 4, 0, 3, 0, 1, true, -1, int_array(INTS(0, 3)), 0, g.x, indices,
        g.counts, blank(ACL_FLOAT, INTS(4)));
    aclTensor *rows = run(g);
    RUN(aclnnMoeTokenUnpermute, rows, indices, probs, false, NULL, out);
}

TEST(a_replayed_layer_of_experts_follows_new_routing) {
    aclTensor *x = tensor(ACL_BF16, INTS(2, 1), VALUES(2, 4)), *out = blank(ACL_BF16, INTS(2, 1));
    aclTensor *logits = blank(ACL_FLOAT, INTS(2, 3)), *weight = tensor(ACL_BF16, INTS(3, 1, 1), VALUES(1, 10, 100));
    aclmdlRI graph;
    OK(aclmdlRICaptureBegin(stream, CAPTURE_GLOBAL));
    run_layer(out, x, logits, weight);
    OK(aclmdlRICaptureEnd(stream, &graph));
    put(logits, 0, VALUES(1, 1, 0, 1, 1, 0));
    OK(aclmdlRIExecuteAsync(graph, stream));
    EXPECT(out, 0, 11, 22);
    put(logits, 0, VALUES(0, 1, 1, 1, 0, 1));
    OK(aclmdlRIExecuteAsync(graph, stream));
    EXPECT(out, 0, 110, 202);
    OK(aclmdlRIDestroy(graph));
}

TEST(a_layer_of_experts_runs_without_arithmetic) {
    restart_with("BELAY_SIM_NO_MATH", "1");
    aclTensor *out = blank(ACL_BF16, INTS(2, 1));
    run_layer(out, tensor(ACL_BF16, INTS(2, 1), VALUES(1)), blank(ACL_FLOAT, INTS(2, 3)),
              tensor(ACL_BF16, INTS(3, 1, 1), VALUES(1)));
    EXPECT(out, 0, 0);
}
