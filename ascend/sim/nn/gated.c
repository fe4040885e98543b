// GeGluV3 and ClippedSwiglu, which multiply one half of a row by a function of the other.
#include "op.h"

enum { X, RESULT, GELU, COUNTS = GELU };
enum { ALPHA, LIMIT }; // reals
enum { MOST_GROUPS = 1024 };

static aclnnStatus check_halves(const Op *op, int result, int64_t dim) {
    Tensor want = op->tensors[X];
    SIM_TRY(sim_axis(&want, &dim));
    SIM_REQUIRE(dim == want.rank - 1, ERR_INVALID, "only the last dim is simulated");
    SIM_REQUIRE(want.dims[dim] % 2 == 0, ERR_INVALID, "the last dim of %s is odd", sim_shape(&want).text);
    want.dims[dim] /= 2;
    SIM_TRY(sim_op_dtype(op, result, X));
    return sim_op_dims(op, result, &want, ERR_INVALID);
}

// The product is taken of the rounded GELU, which is an output too.
static aclError geglu(const Op *op, const Tensor *t) {
    (void)op;
    int64_t n = sim_last_dim(&t[RESULT]);
    float *gate = sim_floats(2 * n), *up = gate + n;
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(gate, t[X].data, t[X].dtype, 2 * r * n, 2 * n);
        for (int64_t i = 0; i < n; i++)
            gate[i] *= (1 + tanhf(sqrtf(2 / (float)M_PI) * gate[i] * (1 + 0.044715f * gate[i] * gate[i]))) / 2;
        sim_round(gate, t[GELU].dtype, n);
        sim_store(t[GELU].data, t[GELU].dtype, r * n, gate, n);
        for (int64_t i = 0; i < n; i++)
            gate[i] *= up[i];
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, gate, n);
    }
    free(gate);
    return ACL_OK;
}

aclnnStatus aclnnGeGluV3GetWorkspaceSize(const aclTensor *self, int64_t dim, int64_t approximate, bool activateLeft,
                                         aclTensor *out, aclTensor *outGelu, uint64_t *workspaceSize,
                                         aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = geglu};
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"out", out, OUT, FLOATS}, {"outGelu", outGelu, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnGeGluV3", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(approximate == 1 && activateLeft, ERR_INVALID, "only the tanh form, on the left half, is simulated");
    SIM_TRY(check_halves(&op, RESULT, dim));
    SIM_TRY(check_halves(&op, GELU, dim));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnGeGluV3)

static aclError count_rows(const Op *op, const Tensor *t, int64_t *rows) {
    *rows = op->operands[COUNTS].handle ? 0 : sim_rows(&t[X]);
    for (int64_t i = 0; op->operands[COUNTS].handle && i < t[COUNTS].dims[0]; i++) {
        int64_t count = sim_index(&t[COUNTS], i), left = sim_rows(&t[X]) - *rows;
        SIM_REQUIRE(count >= 0 && count <= left, ERR_INVALID,
                    "groupIndex[%" PRId64 "] is %" PRId64 ", but x has %" PRId64 " rows left", i, count, left);
        *rows += count;
    }
    return ACL_OK;
}

// The documents allow no NaN or infinity in x. Here such a value gives NaN.
static aclError clipped_swiglu(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[RESULT]), rows;
    SIM_TRY(count_rows(op, t, &rows));
    float alpha = (float)op->reals[ALPHA], limit = (float)op->reals[LIMIT], *gate = sim_floats(2 * n), *up = gate + n;
    for (int64_t r = 0; r < rows; r++) {
        sim_load(gate, t[X].data, t[X].dtype, 2 * r * n, 2 * n);
        for (int64_t i = 0; i < n; i++) {
            float g = fminf(gate[i], limit), u = fminf(fmaxf(up[i], -limit), limit);
            gate[i] = isfinite(gate[i]) && isfinite(up[i]) ? g * sim_sigmoid(alpha * g) * (u + 1) : NAN;
        }
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, gate, n);
    }
    free(gate);
    return ACL_OK;
}

aclnnStatus aclnnClippedSwigluGetWorkspaceSize(const aclTensor *x, const aclTensor *groupIndex, int64_t dim,
                                               double alpha, double limit, double bias, bool interleaved,
                                               const aclTensor *out, uint64_t *workspaceSize,
                                               aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = clipped_swiglu, .reals = {[ALPHA] = alpha, [LIMIT] = limit}};
    const Operand operands[] = {{"x", x, IN | DENSE, FLOATS},
                                {"out", out, OUT | DENSE, FLOATS},
                                {"groupIndex", groupIndex, IN | DENSE | OPTIONAL, DTYPE(INT64)}};
    SIM_TRY(sim_op_begin(&op, "aclnnClippedSwiglu", operands, SIM_COUNT(operands)));
    SIM_REQUIRE(bias == 1 && !interleaved, ERR_INVALID, "only a bias of 1, and halves that are not interleaved, are simulated");
    SIM_REQUIRE(!groupIndex || (op.tensors[COUNTS].rank == 1 && op.tensors[COUNTS].dims[0] <= MOST_GROUPS), ERR_INVALID,
                "groupIndex needs one dim, of at most %d", MOST_GROUPS);
    SIM_TRY(check_halves(&op, RESULT, dim));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnClippedSwiglu)
