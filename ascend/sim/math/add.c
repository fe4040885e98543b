// InplaceAdd, with broadcasting.
#include "op.h"

enum { SELF, OTHER };

static aclError add(const Op *op, const Tensor *t) {
    int64_t n = sim_elements(&t[SELF]);
    float *sum = sim_floats(2 * n), *term = sum + n;
    Tensor dense = t[SELF];
    dense.dtype = ACL_FLOAT;
    dense.data = (char *)term;
    sim_copy(&dense, &t[OTHER]);
    sim_load(sum, t[SELF].data, t[SELF].dtype, 0, n);
    for (int64_t i = 0; i < n; i++)
        sum[i] += (float)op->reals[0] * term[i];
    sim_store(t[SELF].data, t[SELF].dtype, 0, sum, n);
    free(sum);
    return ACL_OK;
}

aclnnStatus aclnnInplaceAddGetWorkspaceSize(const aclTensor *selfRef, const aclTensor *other, const aclScalar *alpha,
                                            uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = add};
    const Operand operands[] = {{"selfRef", selfRef, IN | OUT, FLOATS}, {"other", other, IN | STRIDED, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnInplaceAdd", operands, SIM_COUNT(operands)));
    const Scalar *factor = sim_op_use(&op, SIM_SCALAR, "alpha", alpha);
    if (!factor)
        return ERR_NULL;
    op.reals[0] = factor->value;
    SIM_TRY(sim_broadcast(&op.tensors[OTHER], &op.tensors[SELF]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnInplaceAdd)
