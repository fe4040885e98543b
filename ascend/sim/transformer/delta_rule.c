// RecurrentGatedDeltaRule, which runs a few tokens of each sequence and stores the state after each.
#include "op.h"

enum { QUERY, KEY, VALUE, BETA, STATES, LENGTHS, SLOTS, LOG_DECAY, RESULT };
enum { SCALE }; // reals
enum { MOST_TOKENS = 8, MOST_HEADS = 256, LARGEST_HEAD = 512 };

// The documents' bounds on beta and g are open, but rounding reaches their ends. NaN is not refused; it spreads.
static aclError check_range(const Op *op, const Tensor *t, int i, float low, float high) {
    int64_t n = sim_elements(&t[i]), at = 0;
    float *values = sim_floats(n);
    sim_load(values, t[i].data, t[i].dtype, 0, n);
    while (at < n && !(values[at] < low || values[at] > high))
        at++;
    free(values);
    SIM_REQUIRE(at == n, ERR_INVALID, "element %" PRId64 " of %s is outside %g to %g", at, op->operands[i].name, low,
                high);
    return ACL_OK;
}

// CANN leaves these rules to the caller.
static aclError check_contents(const Op *op, const Tensor *t) {
    int64_t total = 0, tokens = t[QUERY].dims[0], blocks = t[STATES].dims[0];
    for (int64_t i = 0; i < t[LENGTHS].dims[0]; i++) {
        int64_t length = sim_index(&t[LENGTHS], i);
        SIM_REQUIRE(length >= 1 && length <= MOST_TOKENS, ERR_INVALID,
                    "actualSeqLengths[%" PRId64 "] is %" PRId64 ", but must be from 1 to %d", i, length, MOST_TOKENS);
        total += length;
    }
    SIM_REQUIRE(total == tokens, ERR_INVALID, "actualSeqLengths adds up to %" PRId64 ", not %" PRId64, total, tokens);
    for (int64_t i = 0; i < tokens; i++) {
        int64_t slot = sim_index(&t[SLOTS], i);
        SIM_REQUIRE(slot >= 0 && slot < blocks, ERR_INVALID,
                    "ssmStateIndices[%" PRId64 "] is %" PRId64 ", but there are %" PRId64 " blocks", i, slot, blocks);
    }
    SIM_TRY(check_range(op, t, QUERY, -1, 1));
    SIM_TRY(check_range(op, t, KEY, -1, 1));
    SIM_TRY(check_range(op, t, BETA, 0, 1));
    return check_range(op, t, LOG_DECAY, -INFINITY, 0);
}

static float dot(const float *a, const float *b, int64_t n) {
    Lanes sums = {0};
    float sum = 0;
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES)
        sums += *(const Lanes *)(a + i) * *(const Lanes *)(b + i);
    for (; i < n; i++)
        sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    return sum;
}

// As in CANN's kernel, the state stays in float32 from a sequence's first token to its last.
static void run_head(const Op *op, const Tensor *t, int64_t first, int64_t end, int64_t head) {
    int64_t key_heads = t[KEY].dims[1], heads = t[VALUE].dims[1], dk = t[KEY].dims[2], dv = t[VALUE].dims[2];
    float *state = sim_floats(dv * dk + 2 * dk + dv), *q = state + dv * dk, *k = q + dk, *v = k + dk, beta, decay;
    sim_load(state, t[STATES].data, t[STATES].dtype, (sim_index(&t[SLOTS], first) * heads + head) * dv * dk, dv * dk);
    for (int64_t token = first; token < end; token++) {
        int64_t at = token * heads + head, key_at = token * key_heads + head / (heads / key_heads);
        sim_load(q, t[QUERY].data, ACL_BF16, key_at * dk, dk);
        sim_load(k, t[KEY].data, ACL_BF16, key_at * dk, dk);
        sim_load(v, t[VALUE].data, ACL_BF16, at * dv, dv);
        sim_load(&beta, t[BETA].data, ACL_BF16, at, 1);
        sim_load(&decay, t[LOG_DECAY].data, ACL_FLOAT, at, 1);
        decay = expf(decay);
        for (int64_t i = 0; i < dv; i++) {
            float *row = state + i * dk, change = beta * (v[i] - decay * dot(row, k, dk));
            for (int64_t j = 0; j < dk; j++)
                row[j] = decay * row[j] + change * k[j];
            v[i] = dot(row, q, dk) * (float)op->reals[SCALE];
        }
        sim_store(t[RESULT].data, ACL_BF16, at * dv, v, dv);
        int64_t slot = sim_index(&t[SLOTS], token);
        sim_store(t[STATES].data, t[STATES].dtype, (slot * heads + head) * dv * dk, state, dv * dk);
    }
    free(state);
}

static aclError recur(const Op *op, const Tensor *t) {
    SIM_TRY(check_contents(op, t));
    for (int64_t i = 0, first = 0; i < t[LENGTHS].dims[0]; i++) {
        int64_t end = first + sim_index(&t[LENGTHS], i);
        for (int64_t head = 0; head < t[VALUE].dims[1]; head++)
            run_head(op, t, first, end, head);
        first = end;
    }
    return ACL_OK;
}

static aclnnStatus check_shapes(const Op *op) {
    const Tensor *t = op->tensors;
    SIM_REQUIRE(t[QUERY].rank == 3 && t[VALUE].rank == 3 && t[LENGTHS].rank == 1, ERR_TILING,
                "query and value need 3 dims, and actualSeqLengths 1");
    SIM_REQUIRE(sim_elements(&t[QUERY]) && sim_elements(&t[VALUE]) && sim_elements(&t[LENGTHS]), ERR_TILING,
                "no tensor may be empty");
    int64_t tokens = t[QUERY].dims[0], heads = t[VALUE].dims[1], dk = t[QUERY].dims[2], dv = t[VALUE].dims[2];
    SIM_REQUIRE(heads <= MOST_HEADS && heads % t[QUERY].dims[1] == 0, ERR_TILING,
                "the value heads must be a multiple of the key heads, and at most %d", MOST_HEADS);
    SIM_REQUIRE(dk <= LARGEST_HEAD && dv <= LARGEST_HEAD, ERR_TILING, "a head's size is at most %d", LARGEST_HEAD);
    SIM_TRY(sim_op_dims(op, KEY, &t[QUERY], ERR_TILING));
    SIM_TRY(sim_op_dims(op, VALUE, DIMS(tokens, heads, dv), ERR_TILING));
    SIM_TRY(sim_op_dims(op, BETA, DIMS(tokens, heads), ERR_TILING));
    SIM_TRY(sim_op_dims(op, LOG_DECAY, DIMS(tokens, heads), ERR_TILING));
    SIM_TRY(sim_op_dims(op, SLOTS, DIMS(tokens), ERR_TILING));
    SIM_TRY(sim_op_dims(op, STATES, DIMS(t[STATES].dims[0], heads, dv, dk), ERR_TILING));
    SIM_REQUIRE(t[STATES].dims[0] >= tokens, ERR_TILING,
                "stateRef has %" PRId64 " blocks, but needs one for each of %" PRId64 " tokens", t[STATES].dims[0],
                tokens);
    return sim_op_dims(op, RESULT, &t[VALUE], ERR_TILING);
}

aclnnStatus aclnnRecurrentGatedDeltaRuleGetWorkspaceSize(const aclTensor *query, const aclTensor *key,
                                                         const aclTensor *value, const aclTensor *beta,
                                                         aclTensor *stateRef, const aclTensor *actualSeqLengths,
                                                         const aclTensor *ssmStateIndices, const aclTensor *g,
                                                         const aclTensor *gk, const aclTensor *numAcceptedTokens,
                                                         float scaleValue, aclTensor *out, uint64_t *workspaceSize,
                                                         aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = recur, .reals = {[SCALE] = scaleValue}};
    const unsigned state_dtypes = DTYPE(BF16) | (sim_release() >= CANN_9_1 ? DTYPE(FLOAT) : 0);
    const Operand operands[] = {{"query", query, IN, DTYPE(BF16)},
                                {"key", key, IN, DTYPE(BF16)},
                                {"value", value, IN, DTYPE(BF16)},
                                {"beta", beta, IN, DTYPE(BF16)},
                                {"stateRef", stateRef, IN | OUT | DENSE, state_dtypes},
                                {"actualSeqLengths", actualSeqLengths, IN, DTYPE(INT32)},
                                {"ssmStateIndices", ssmStateIndices, IN, DTYPE(INT32)},
                                {"g", g, IN, DTYPE(FLOAT)},
                                {"out", out, OUT, DTYPE(BF16)}};
    SIM_TRY(sim_op_begin(&op, "aclnnRecurrentGatedDeltaRule", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(!gk && !numAcceptedTokens, ERR_INVALID, "gk and numAcceptedTokens are not simulated; pass NULL");
    SIM_TRY(check_shapes(&op));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnRecurrentGatedDeltaRule)
