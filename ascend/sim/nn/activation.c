// Sigmoid, Silu, GeluV2, Softplus, SwiGlu, Softmax and LogSoftmax.
#include "op.h"

enum { X, RESULT };
enum { AXIS, LOGARITHM }; // ints
enum { BETA, THRESHOLD }; // reals

static float sigmoid(const Op *op, float x) {
    (void)op;
    return sim_sigmoid(x);
}

aclnnStatus aclnnSigmoidGetWorkspaceSize(const aclTensor *self, aclTensor *out, uint64_t *workspaceSize,
                                         aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.map = sigmoid};
    SIM_TRY(sim_op_map(&op, "aclnnSigmoid", self, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSigmoid)

static float silu(const Op *op, float x) { return x * sigmoid(op, x); }

aclnnStatus aclnnSiluGetWorkspaceSize(const aclTensor *self, aclTensor *out, uint64_t *workspaceSize,
                                      aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.map = silu};
    SIM_TRY(sim_op_map(&op, "aclnnSilu", self, out));
    SIM_TRY(sim_op_dtype(&op, RESULT, X));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSilu)

static float gelu_erf(const Op *op, float x) {
    (void)op;
    return 0.5f * x * (1 + erff(x * (float)M_SQRT1_2));
}

static float gelu_tanh(const Op *op, float x) {
    (void)op;
    return 0.5f * x * (1 + tanhf((float)(M_2_SQRTPI * M_SQRT1_2) * x * (1 + 0.044715f * x * x)));
}

aclnnStatus aclnnGeluV2GetWorkspaceSize(const aclTensor *x, int64_t approximate, aclTensor *y, uint64_t *workspaceSize,
                                        aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.map = approximate ? gelu_tanh : gelu_erf};
    SIM_TRY(sim_op_map(&op, "aclnnGeluV2", x, y));
    SIM_TRY(sim_op_dtype(&op, RESULT, X));
    SIM_REQUIRE(approximate == 0 || approximate == 1, ERR_INVALID, "approximate is %" PRId64 ", but must be 0 or 1",
                approximate);
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnGeluV2)

// This is the documents' formula, which loses the small results that log1p would keep.
static float softplus(const Op *op, float x) {
    float beta = (float)op->reals[BETA];
    return beta * x > op->reals[THRESHOLD] ? x : logf(1 + expf(beta * x)) / beta;
}

aclnnStatus aclnnSoftplusGetWorkspaceSize(const aclTensor *self, const aclScalar *beta, const aclScalar *threshold,
                                          aclTensor *out, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.map = softplus};
    SIM_TRY(sim_op_map(&op, "aclnnSoftplus", self, out));
    SIM_TRY(sim_op_scalar(&op, "beta", beta, ANY_DTYPE, &op.reals[BETA]));
    SIM_TRY(sim_op_scalar(&op, "threshold", threshold, ANY_DTYPE, &op.reals[THRESHOLD]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSoftplus)

static aclError swiglu(const Op *op, const Tensor *t) {
    int dim = (int)op->ints[AXIS];
    int64_t n = sim_product(&t[RESULT], dim, t[RESULT].rank);
    float *gate = sim_floats(2 * n), *up = gate + n;
    for (int64_t r = 0; r < sim_product(&t[X], 0, dim); r++) {
        sim_load(gate, t[X].data, t[X].dtype, 2 * r * n, 2 * n);
        for (int64_t i = 0; i < n; i++)
            gate[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, gate, n);
    }
    free(gate);
    return ACL_OK;
}

aclnnStatus aclnnSwiGluGetWorkspaceSize(const aclTensor *x, int64_t dim, const aclTensor *out, uint64_t *workspaceSize,
                                        aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = swiglu};
    const Operand operands[] = {{"x", x, IN | DENSE, FLOATS}, {"out", out, OUT | DENSE, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnSwiGlu", operands, SIM_COUNT(operands)));
    Tensor want = op.tensors[X];
    SIM_TRY(sim_axis(&want, &dim));
    SIM_REQUIRE(want.dims[dim] % 2 == 0, ERR_INVALID, "dim %" PRId64 " of %s is odd", dim, sim_shape(&want).text);
    want.dims[dim] /= 2;
    op.ints[AXIS] = dim;
    SIM_TRY(sim_op_dtype(&op, RESULT, X));
    SIM_TRY(sim_op_dims(&op, RESULT, &want, ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSwiGlu)

// A wider out gains no precision: the docs promise only that the result is converted to it.
static aclError softmax(const Op *op, const Tensor *t) {
    int64_t n = sim_last_dim(&t[X]);
    float *row = sim_floats(n);
    for (int64_t r = 0; r < sim_rows(&t[X]); r++) {
        sim_load(row, t[X].data, t[X].dtype, r * n, n);
        float largest, sum = sim_exp_shifted(row, n, &largest), log_sum = logf(sum);
        if (op->ints[LOGARITHM])
            sim_load(row, t[X].data, t[X].dtype, r * n, n);
        for (int64_t i = 0; i < n; i++)
            row[i] = op->ints[LOGARITHM] ? row[i] - largest - log_sum : row[i] / sum;
        sim_round(row, t[X].dtype, n);
        sim_store(t[RESULT].data, t[RESULT].dtype, r * n, row, n);
    }
    free(row);
    return ACL_OK;
}

static aclnnStatus plan_softmax(Op *op, const char *name, const aclTensor *self, int64_t dim, aclTensor *out) {
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(op, name, operands, SIM_COUNT(operands)));
    SIM_TRY(sim_axis(&op->tensors[X], &dim));
    SIM_TRY(sim_op_dims(op, RESULT, &op->tensors[X], ERR_INVALID));
    sim_move_last(&op->tensors[X], dim);
    sim_move_last(&op->tensors[RESULT], dim);
    return ACL_OK;
}

aclnnStatus aclnnSoftmaxGetWorkspaceSize(const aclTensor *self, int64_t dim, aclTensor *out, uint64_t *workspaceSize,
                                         aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = softmax};
    SIM_TRY(plan_softmax(&op, "aclnnSoftmax", self, dim, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSoftmax)

aclnnStatus aclnnLogSoftmaxGetWorkspaceSize(const aclTensor *self, int64_t dim, aclTensor *out, uint64_t *workspaceSize,
                                            aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = softmax, .ints = {[LOGARITHM] = true}};
    SIM_TRY(plan_softmax(&op, "aclnnLogSoftmax", self, dim, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnLogSoftmax)
