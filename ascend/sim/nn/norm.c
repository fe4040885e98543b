// RmsNorm and AddRmsNorm.
#include "op.h"

enum { EPSILON }; // reals

// Where each operator has its tensors.
typedef struct {
    int x, addend, gamma, y, rstd, sum;
} Places;

static const Places plain = {.x = 0, .gamma = 1, .y = 2, .rstd = 3};
static const Places added = {.x = 0, .addend = 1, .gamma = 2, .y = 3, .rstd = 4, .sum = 5};

static aclError normalise(const Op *op, const Tensor *t) {
    const Places *p = op->count > added.sum ? &added : &plain;
    aclDataType dtype = t[p->x].dtype;
    int64_t n = sim_elements(&t[p->gamma]);
    float *gamma = sim_floats(3 * n), *x = gamma + n, *addend = x + n;
    sim_load(gamma, t[p->gamma].data, t[p->gamma].dtype, 0, n);
    for (int64_t r = 0; r < sim_elements(&t[p->rstd]); r++) {
        sim_load(x, t[p->x].data, dtype, r * n, n);
        if (p == &added) {
            sim_load(addend, t[p->addend].data, dtype, r * n, n);
            for (int64_t i = 0; i < n; i++)
                x[i] += addend[i];
            sim_round(x, dtype, n);
            sim_store(t[p->sum].data, dtype, r * n, x, n);
        }
        float squares = 0;
        for (int64_t i = 0; i < n; i++)
            squares += x[i] * x[i];
        float rstd = 1 / sqrtf(squares / (float)n + (float)op->reals[EPSILON]);
        for (int64_t i = 0; i < n; i++)
            x[i] = x[i] * rstd * gamma[i];
        sim_store(t[p->y].data, dtype, r * n, x, n);
        ((float *)t[p->rstd].data)[r] = rstd;
    }
    free(gamma);
    return ACL_OK;
}

// The two operators document different codes for a wrong shape.
static aclnnStatus check(const Op *op, const Places *p, aclnnStatus code) {
    const Tensor *x = &op->tensors[p->x], *gamma = &op->tensors[p->gamma];
    int kept = x->rank - gamma->rank;
    SIM_REQUIRE(op->reals[EPSILON] >= 0, code, "epsilon is %g, but cannot be negative", op->reals[EPSILON]);
    SIM_REQUIRE(gamma->rank >= 1 && kept >= 0 && sim_elements(gamma) > 0 &&
                    memcmp(gamma->dims, x->dims + kept, (size_t)gamma->rank * sizeof *x->dims) == 0,
                code, "gamma is %s, but must have the last dims of %s", sim_shape(gamma).text, sim_shape(x).text);
    Tensor rstd = *x;
    for (int i = kept; i < x->rank; i++)
        rstd.dims[i] = 1;
    SIM_TRY(sim_op_dtype(op, p->y, p->x));
    SIM_TRY(sim_op_dims(op, p->y, x, code));
    return sim_op_dims(op, p->rstd, &rstd, code);
}

aclnnStatus aclnnRmsNormGetWorkspaceSize(const aclTensor *x, const aclTensor *gamma, double epsilon, const aclTensor *y,
                                         const aclTensor *rstd, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = normalise, .reals = {[EPSILON] = epsilon}};
    const Operand operands[] = {
        {"x", x, IN, FLOATS}, {"gamma", gamma, IN, FLOATS}, {"y", y, OUT, FLOATS}, {"rstd", rstd, OUT, DTYPE(FLOAT)}};
    SIM_TRY(sim_op_begin(&op, "aclnnRmsNorm", operands, SIM_COUNT(operands)));
    if (op.tensors[plain.gamma].dtype != ACL_FLOAT)
        SIM_TRY(sim_op_dtype(&op, plain.gamma, plain.x));
    SIM_TRY(check(&op, &plain, ERR_TILING));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnRmsNorm)

aclnnStatus aclnnAddRmsNormGetWorkspaceSize(const aclTensor *x1, const aclTensor *x2, const aclTensor *gamma,
                                            double epsilon, aclTensor *y, aclTensor *rstd, aclTensor *xOut,
                                            uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = normalise, .reals = {[EPSILON] = epsilon}};
    const Operand operands[] = {
        {"x1", x1, IN, FLOATS},
        {"x2", x2, IN, FLOATS},
        {"gamma", gamma, IN, FLOATS},
        {"y", y, OUT, FLOATS},
        {"rstd", rstd, OUT, DTYPE(FLOAT)},
        {"xOut", xOut, OUT, FLOATS},
    };
    SIM_TRY(sim_op_begin(&op, "aclnnAddRmsNorm", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_op_dtype(&op, added.addend, added.x));
    SIM_TRY(sim_op_dtype(&op, added.gamma, added.x));
    SIM_TRY(sim_op_dtype(&op, added.sum, added.x));
    SIM_TRY(sim_op_dims(&op, added.addend, &op.tensors[added.x], ERR_INVALID));
    SIM_TRY(sim_op_dims(&op, added.sum, &op.tensors[added.x], ERR_INVALID));
    SIM_TRY(check(&op, &added, ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnAddRmsNorm)
