// The operators that choose experts, sort tokens by expert, and add up the results.
#include "harness.h"

// The softmax of these logits is 0.1, 0.4, 0.2 and 0.3.
#define LOGITS 0, log(4), log(2), log(3)

TEST(softmax_gating_renormalises_on_request) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(2, 4), VALUES(LOGITS, 5, 5, 5, 5)), *scores = blank(ACL_FLOAT, INTS(2, 4));
    aclTensor *y = blank(ACL_FLOAT, INTS(2, 2)), *ids = blank(ACL_INT32, INTS(2, 2));
    RUN(aclnnMoeGatingTopKSoftmaxV2, x, NULL, 2, 0, true, y, ids, scores);
    EXPECT(y, 1e-6, 0.4, 0.3, 0.25, 0.25);
    EXPECT(ids, 0, 1, 3, 0, 1);
    EXPECT(scores, 1e-6, 0.1, 0.4, 0.2, 0.3, 0.25, 0.25, 0.25, 0.25);
    RUN(aclnnMoeGatingTopKSoftmaxV2, x, NULL, 2, 1, true, y, ids, scores);
    EXPECT(y, 1e-6, 4.0 / 7, 3.0 / 7, 0.5, 0.5);
    EXPECT(ids, 0, 1, 3, 0, 1);
    EXPECT(scores, 0, NAN);
    RUN(aclnnMoeGatingTopKSoftmaxV2, x, NULL, 2, 0, false, y, ids, NULL);
    EXPECT(y, 1e-6, 0.4, 0.3, 0.25, 0.25);
#define GATE(k, renorm, y, scores) PLAN(aclnnMoeGatingTopKSoftmaxV2, x, NULL, k, renorm, true, y, ids, scores)
    REFUSED(561002, "from 1 to 4", GATE(5, 0, y, scores));
    REFUSED(561002, "must be [2,3]", GATE(3, 0, y, scores));
    REFUSED(561002, "renorm", GATE(2, 2, y, scores));
    REFUSED(161001, "softmaxResultOut is NULL", GATE(2, 0, y, NULL));
    REFUSED(161002, "yOut is bfloat16", GATE(2, 0, blank(ACL_BF16, INTS(2, 2)), scores));
}

enum { BY_BEST, BY_BEST_TWO };
enum { SOFTMAX, SIGMOID };

// The sigmoid of log(p / (1 - p)) is p. The first group has the best expert, and the second the best pair.
TEST(grouped_gating_chooses_with_the_bias_and_weighs_without_it) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(1, 6), VALUES(log(9), -log(9), -log(4), 0, log(3), -log(3)));
    aclTensor *y = blank(ACL_FLOAT, INTS(1, 2)), *ids = blank(ACL_INT32, INTS(1, 2));
    aclTensor *scores = blank(ACL_FLOAT, INTS(1, 6));
    RUN(aclnnMoeGatingTopK, x, NULL, 2, 1, 2, BY_BEST_TWO, 0, SIGMOID, true, 2.5, 1e-20, y, ids, scores);
    EXPECT(scores, 1e-6, 0.9, 0.1, 0.2, 0.5, 0.75, 0.25);
    EXPECT(ids, 0, 4, 3);
    EXPECT(y, 1e-6, 1.5, 1);
    RUN(aclnnMoeGatingTopK, x, NULL, 2, 1, 2, BY_BEST, 0, SIGMOID, false, 1, 0.9, y, ids, scores);
    EXPECT(ids, 0, 0, 2);
    EXPECT(y, 1e-6, 0.45, 0.1);
    EXPECT(scores, 0, NAN);
    // Every biased score is negative, and still no expert of the other group is chosen.
    aclTensor *bias = tensor(ACL_FLOAT, INTS(6), VALUES(-2, -2, -2, -2, -2, -1));
    RUN(aclnnMoeGatingTopK, x, bias, 2, 1, 2, BY_BEST_TWO, 0, SIGMOID, false, 1, 1e-20, y, ids, scores);
    EXPECT(ids, 0, 5, 4);
    EXPECT(y, 1e-6, 0.25, 0.75);
}

TEST(grouped_gating_does_not_normalise_softmax_weights) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(1, 4), VALUES(LOGITS)), *y = blank(ACL_FLOAT, INTS(1, 2));
    RUN(aclnnMoeGatingTopK, x, NULL, 2, 1, 1, BY_BEST, 0, SOFTMAX, false, 2, 0, y, blank(ACL_INT32, INTS(1, 2)),
        blank(ACL_FLOAT, INTS(1, 4)));
    EXPECT(y, 1e-6, 0.8, 0.6);
}

static aclnnStatus plan_gating(int64_t experts, int64_t k, int64_t kGroup, int64_t groups, int64_t renorm,
                               aclTensor *bias) {
    return PLAN(aclnnMoeGatingTopK, blank(ACL_FLOAT, INTS(1, experts)), bias, k, kGroup, groups, BY_BEST_TWO, renorm,
                SIGMOID, false, 1, 1e-20, blank(ACL_FLOAT, INTS(1, k)), blank(ACL_INT32, INTS(1, k)),
                blank(ACL_FLOAT, INTS(1, experts)));
}

TEST(grouped_gating_has_limits) {
    REFUSED(561002, "more than 2", plan_gating(8, 2, 1, 4, 0, NULL));
    REFUSED(561002, "equal groups", plan_gating(7, 2, 1, 2, 0, NULL));
    REFUSED(561002, "more than 2048", plan_gating(195, 2, 1, 65, 0, NULL));
    REFUSED(561002, "kGroup", plan_gating(8, 2, 3, 2, 0, NULL));
    REFUSED(561002, "from 1 to 4", plan_gating(8, 5, 1, 2, 0, NULL));
    REFUSED(561002, "renorm", plan_gating(8, 2, 1, 2, 1, NULL));
    REFUSED(161002, "bias is bfloat16", plan_gating(8, 2, 1, 2, 0, blank(ACL_BF16, INTS(8))));
    REFUSED(561002, "must be [8]", plan_gating(8, 2, 1, 2, 0, blank(ACL_FLOAT, INTS(1, 8))));
    OK(plan_gating(2048, 2048, 64, 64, 0, NULL));
    OK(LAUNCH(aclnnMoeGatingTopK));
    OK(sync_stream());
}

// Three tokens of width 2, each with two of four experts.
typedef struct {
    aclTensor *x, *ids, *rows, *indices, *counts, *scales;
    int64_t first, end, active, quant_mode;
} Routing;

static Routing routing(int64_t first, int64_t end, bool quantize) {
    return (Routing){.x = tensor(ACL_BF16, INTS(3, 2), VALUES(127, 2, -3, 254, 63.5, 6)),
                     .ids = tensor(ACL_INT32, INTS(3, 2), VALUES(3, 1, 0, 3, 1, 0)),
                     .rows = tensor(quantize ? ACL_INT8 : ACL_BF16, INTS(6, 2), VALUES(0)),
                     .indices = blank(ACL_INT32, INTS(6)),
                     .counts = blank(ACL_INT64, INTS(end - first)),
                     .scales = tensor(ACL_FLOAT, INTS(6), VALUES(0)),
                     .first = first,
                     .end = end,
                     .active = 6,
                     .quant_mode = quantize ? 1 : -1};
}

static aclnnStatus plan_routing(Routing r) {
    return PLAN(aclnnMoeInitRoutingV3, r.x, r.ids, NULL, NULL, r.active, 0, 4, 0, 1, true, r.quant_mode,
                int_array(INTS(r.first, r.end)), 0, r.rows, r.indices, r.counts, r.scales);
}

static Routing route(Routing r) {
    OK(plan_routing(r));
    OK(LAUNCH(aclnnMoeInitRoutingV3));
    return r;
}

TEST(routing_sorts_by_expert_and_then_by_token) {
    Routing r = route(routing(0, 4, false));
    EXPECT(r.counts, 0, 2, 2, 0, 2);
    EXPECT(r.indices, 0, 4, 2, 0, 5, 3, 1);
    EXPECT(r.rows, 0, -3, 254, 63.5, 6, 127, 2, 63.5, 6, 127, 2, -3, 254);
    put(r.ids, 5, VALUES(4));
    route(r);
    REFUSED(507035, "expertIdx[5] is 4", sync_stream());
}

TEST(routing_gives_no_row_to_an_expert_outside_the_range) {
    Routing r = route(routing(1, 3, false));
    EXPECT(r.counts, 0, 2, 0);
    EXPECT(r.indices, 0, -1, 0, -1, -1, 1, -1);
    EXPECT(r.rows, 0, 127, 2, 63.5, 6, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN);
}

TEST(routing_quantizes_each_row) {
    Routing r = route(routing(0, 2, true));
    EXPECT(r.rows, 0, -2, 127, 127, 12, 127, 2, 127, 12, -1, -1, -1, -1);
    EXPECT(r.scales, 0, 2, 0.5, 1, 0.5, NAN, NAN);
}

TEST(routing_has_rules) {
    Routing good = routing(0, 4, false), r;
#define ROUTING_WITH(field, value) (r = good, r.field = value, plan_routing(r))
    REFUSED(561002, "activeNum is 0", ROUTING_WITH(active, 0));
    REFUSED(561002, "quantMode", ROUTING_WITH(quant_mode, 0));
    REFUSED(161002, "expandedXOut cannot be bfloat16", ROUTING_WITH(quant_mode, 1));
    REFUSED(561002, "within 4 experts", ROUTING_WITH(end, 5));
    REFUSED(561002, "a later end", ROUTING_WITH(first, 4));
    REFUSED(561002, "must be [3]", ROUTING_WITH(first, 1));
    REFUSED(161001, "expandedScaleOut is NULL", ROUTING_WITH(scales, NULL));
    REFUSED(161002, "cannot be int32", ROUTING_WITH(counts, blank(ACL_INT32, INTS(4))));
    REFUSED(561002, "must be [6]", ROUTING_WITH(indices, blank(ACL_INT32, INTS(3, 2))));
    REFUSED(561002, "a row for each token", ROUTING_WITH(ids, blank(ACL_INT32, INTS(2, 3))));
}

TEST(unpermute_adds_up_weighted_rows) {
    aclTensor *rows = tensor(ACL_BF16, INTS(4, 2), VALUES(1, 2, 10, 20, 4, 8, 30, 40));
    aclTensor *indices = tensor(ACL_INT32, INTS(4), VALUES(2, 1, 3, 0)), *out = blank(ACL_BF16, INTS(2, 2));
    aclTensor *probs = tensor(ACL_FLOAT, INTS(2, 2), VALUES(0.25, 0.5, 2, 0));
    RUN(aclnnMoeTokenUnpermute, rows, indices, probs, false, NULL, out);
    EXPECT(out, 0, 6, 12, 60, 80);
    put(rows, 0, VALUES(NAN));
    RUN(aclnnMoeTokenUnpermute, rows, indices, probs, false, NULL, out);
    EXPECT(out, 0, 6, 12, NAN, 80);
    for (int bad = -1; bad <= 4; bad += 5) {
        put(indices, 3, VALUES(bad));
        RUN(aclnnMoeTokenUnpermute, rows, indices, probs, false, NULL, out);
        REFUSED(507035, "sortedIndices[3]", sync_stream());
    }
#define UNPERMUTE(indices, padded, out) PLAN(aclnnMoeTokenUnpermute, rows, indices, probs, padded, NULL, out)
    REFUSED(161002, "paddedMode", UNPERMUTE(indices, true, out));
    REFUSED(161002, "must be [4]", UNPERMUTE(blank(ACL_INT32, INTS(2, 2)), false, out));
    REFUSED(161002, "out is float32", UNPERMUTE(indices, false, blank(ACL_FLOAT, INTS(2, 2))));
}
