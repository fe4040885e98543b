// The gated delta rule, and the functions that its gates take.
#include "harness.h"

TEST(elementwise_functions_follow_their_formulas) {
    aclTensor *x = tensor(ACL_FLOAT, INTS(4), VALUES(0, log(3), -200, 200)), *y = blank(ACL_FLOAT, INTS(4));
    RUN(aclnnSilu, x, y);
    EXPECT(y, 1e-6, 0, 0.75 * log(3), 0, 200);
    RUN(aclnnSoftplus, x, scalar(1), scalar(20), y);
    EXPECT(y, 1e-6, log(2), log(4), 0, 200);
    RUN(aclnnSoftplus, x, scalar(2), scalar(2), y);
    EXPECT(y, 1e-6, log(2) / 2, log(3), 0, 200);
    RUN(aclnnExp, tensor(ACL_FLOAT, INTS(4), VALUES(0, log(3), -200, -log(2))), y);
    EXPECT(y, 1e-6, 1, 3, 0, 0.5);
    REFUSED(161002, "out is bfloat16", PLAN(aclnnSilu, x, blank(ACL_BF16, INTS(4))));
    REFUSED(161002, "must be [4]", PLAN(aclnnExp, x, blank(ACL_FLOAT, INTS(2, 2))));
    REFUSED(161001, "threshold is NULL", PLAN(aclnnSoftplus, x, scalar(1), NULL, y));
}

typedef struct {
    aclTensor *q, *k, *v, *beta, *states, *lengths, *slots, *g, *out;
} Call;

// Two value heads of size 1 share a key head of size 2. The first sequence has two tokens, and the second one.
static Call new_call(aclDataType state_dtype) {
    return (Call){
        .q = tensor(ACL_BF16, INTS(3, 1, 2), VALUES(1, 0, 1, 1, 0, 1)),
        .k = tensor(ACL_BF16, INTS(3, 1, 2), VALUES(1, 0, 0, 1, 0, 1)),
        .v = tensor(ACL_BF16, INTS(3, 2, 1), VALUES(6, 1, 2, 2, 4, 0)),
        .beta = tensor(ACL_BF16, INTS(3, 2), VALUES(0.5, 1)),
        .states = tensor(state_dtype, INTS(4, 2, 1, 2), VALUES(4, 8)),
        .lengths = tensor(ACL_INT32, INTS(2), VALUES(2, 1)),
        .slots = tensor(ACL_INT32, INTS(3), VALUES(2, 0, 3)),
        .g = tensor(ACL_FLOAT, INTS(3, 2), VALUES(-log(2), 0)),
        .out = blank(ACL_BF16, INTS(3, 2, 1)),
    };
}

static aclnnStatus plan(Call c) {
    return PLAN(aclnnRecurrentGatedDeltaRule, c.q, c.k, c.v, c.beta, c.states, c.lengths, c.slots, c.g, NULL, NULL, 2,
                c.out);
}

static aclError run(Call c) {
    OK(plan(c));
    OK(LAUNCH(aclnnRecurrentGatedDeltaRule));
    return sync_stream();
}

// The first head halves its state and moves halfway to the value. The second keeps it and takes the value.
static void check_results(aclDataType state_dtype) {
    Call c = new_call(state_dtype);
    OK(run(c));
    EXPECT(c.out, 0, 8, 2, 8, 6, 8, 0);
    EXPECT(c.states, 1e-6, 2, 2, 1, 2, 4, 8, 4, 8, 4, 4, 1, 8, 2, 4, 4, 0);
}

TEST(delta_rule_stores_the_state_after_each_token) { check_results(ACL_BF16); }

TEST(delta_rule_takes_a_float32_state_only_in_later_releases) {
    REFUSED(161002, "stateRef cannot be float32", plan(new_call(ACL_FLOAT)));
    restart_with("BELAY_SIM_VERSION", "9.1.0");
    check_results(ACL_FLOAT);
}

#define WITH(field, value) (c = new_call(ACL_BF16), c.field = (value), c)

TEST(delta_rule_refuses_other_types_and_shapes) {
    Call c;
    REFUSED(161002, "query cannot be float16", plan(WITH(q, blank(ACL_FLOAT16, INTS(3, 1, 2)))));
    REFUSED(161002, "g cannot be bfloat16", plan(WITH(g, blank(ACL_BF16, INTS(3, 2)))));
    REFUSED(561002, "one for each of 3 tokens", plan(WITH(states, blank(ACL_BF16, INTS(2, 2, 1, 2)))));
    REFUSED(561002, "must be [4,2,1,2]", plan(WITH(states, blank(ACL_BF16, INTS(4, 2, 2, 1)))));
    REFUSED(561002, "multiple of the key heads", plan(WITH(q, blank(ACL_BF16, INTS(3, 3, 2)))));
    REFUSED(561002, "at most 256", plan(WITH(v, blank(ACL_BF16, INTS(3, 257, 1)))));
    REFUSED(561002, "at most 512", plan(WITH(v, blank(ACL_BF16, INTS(3, 2, 513)))));
    REFUSED(561002, "must be [3]", plan(WITH(slots, blank(ACL_INT32, INTS(2)))));
}

TEST(delta_rule_faults_on_what_the_caller_must_rule_out) {
    Call c;
    REFUSED(507035, "from 1 to 8", run(WITH(lengths, tensor(ACL_INT32, INTS(2), VALUES(3, 0)))));
    REFUSED(507035, "from 1 to 8", run(WITH(lengths, tensor(ACL_INT32, INTS(1), VALUES(9)))));
    REFUSED(507035, "adds up to 2", run(WITH(lengths, tensor(ACL_INT32, INTS(2), VALUES(1)))));
    REFUSED(507035, "is -1", run(WITH(slots, tensor(ACL_INT32, INTS(3), VALUES(0, 1, -1)))));
    REFUSED(507035, "key is outside", run(WITH(k, tensor(ACL_BF16, INTS(3, 1, 2), VALUES(2)))));
    REFUSED(507035, "g is outside", run(WITH(g, tensor(ACL_FLOAT, INTS(3, 2), VALUES(0.5)))));
}
