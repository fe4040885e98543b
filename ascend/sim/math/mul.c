// Mul, with broadcasting and the promotion of mixed types.
#include "op.h"

enum { SELF, OTHER, RESULT };

// The product has the promoted type: float32, unless both factors have one 16-bit type.
static aclError multiply(const Op *op, const Tensor *t) {
    (void)op;
    int64_t n = sim_elements(&t[RESULT]);
    float *factors[] = {sim_floats(n), sim_floats(n)};
    for (int i = SELF; i <= OTHER; i++) {
        Tensor wide = t[i], dense = t[RESULT];
        sim_broadcast(&wide, &dense);
        dense.dtype = ACL_FLOAT;
        dense.data = (char *)factors[i];
        sim_copy(&dense, &wide);
    }
    for (int64_t i = 0; i < n; i++)
        factors[SELF][i] *= factors[OTHER][i];
    sim_round(factors[SELF], t[SELF].dtype == t[OTHER].dtype ? t[SELF].dtype : ACL_FLOAT, n);
    sim_store(t[RESULT].data, t[RESULT].dtype, 0, factors[SELF], n);
    free(factors[SELF]);
    free(factors[OTHER]);
    return ACL_OK;
}

static int64_t dim_from_end(const Tensor *t, int i) { return i <= t->rank ? t->dims[t->rank - i] : 1; }

aclnnStatus aclnnMulGetWorkspaceSize(const aclTensor *self, const aclTensor *other, aclTensor *out,
                                     uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = multiply};
    const Operand operands[] = {{"self", self, IN, FLOATS}, {"other", other, IN, FLOATS}, {"out", out, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnMul", operands, SIM_COUNT(operands)));
    Tensor a = op.tensors[SELF], b = op.tensors[OTHER], want = {.rank = (int)sim_max(a.rank, b.rank)};
    for (int i = 1; i <= want.rank; i++)
        want.dims[want.rank - i] = dim_from_end(&a, i) == 1 ? dim_from_end(&b, i) : dim_from_end(&a, i);
    SIM_TRY(sim_broadcast(&b, &want));
    SIM_TRY(sim_op_dims(&op, RESULT, &want, ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnMul)
