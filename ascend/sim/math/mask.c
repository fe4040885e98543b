// LtScalar, which makes a mask, SWhere, which chooses by one, and InplaceMaskedFillScalar and InplaceZero, which fill.
#include "op.h"

enum { SELF, MASK };
enum { VALUE }; // reals

static aclError less(const Op *op, const Tensor *t) {
    for (int64_t i = 0, n = sim_elements(&t[SELF]); i < n; i++) {
        double value;
        sim_convert(&value, ACL_DOUBLE, t[SELF].data + (size_t)i * sim_dtype_size(t[SELF].dtype), t[SELF].dtype, 1);
        t[MASK].data[i] = value < op->reals[VALUE];
    }
    return ACL_OK;
}

aclnnStatus aclnnLtScalarGetWorkspaceSize(const aclTensor *self, const aclScalar *other, aclTensor *out,
                                          uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = less};
    const Operand operands[] = {{"self", self, IN, INDICES | FLOATS}, {"out", out, OUT, DTYPE(BOOL)}};
    SIM_TRY(sim_op_begin(&op, "aclnnLtScalar", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_op_scalar(&op, "other", other, ANY_DTYPE, &op.reals[VALUE]));
    SIM_TRY(sim_op_dims(&op, MASK, &op.tensors[SELF], ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnLtScalar)

enum { OTHER = MASK + 1, CHOSEN };

static aclError choose(const Op *op, const Tensor *t) {
    (void)op;
    size_t size = sim_dtype_size(t[SELF].dtype);
    for (size_t i = 0, n = (size_t)sim_elements(&t[SELF]); i < n; i++)
        memcpy(t[CHOSEN].data + i * size, t[t[MASK].data[i] ? SELF : OTHER].data + i * size, size);
    return ACL_OK;
}

aclnnStatus aclnnSWhereGetWorkspaceSize(const aclTensor *condition, const aclTensor *self, const aclTensor *other,
                                        aclTensor *out, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = choose};
    const Operand operands[] = {{"self", self, IN, FLOATS},
                                {"condition", condition, IN, DTYPE(BOOL)},
                                {"other", other, IN, FLOATS},
                                {"out", out, OUT, FLOATS}};
    SIM_TRY(sim_op_begin(&op, "aclnnSWhere", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_op_dtype(&op, OTHER, SELF));
    SIM_TRY(sim_op_dtype(&op, CHOSEN, SELF));
    for (int i = MASK; i <= CHOSEN; i++)
        SIM_TRY(sim_op_dims(&op, i, &op.tensors[SELF], ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnSWhere)

static aclError fill_masked(const Op *op, const Tensor *t) {
    size_t size = sim_dtype_size(t[SELF].dtype);
    for (size_t i = 0, n = (size_t)sim_elements(&t[SELF]); i < n; i++)
        if (t[MASK].data[i])
            sim_convert(t[SELF].data + i * size, t[SELF].dtype, &op->reals[VALUE], ACL_DOUBLE, 1);
    return ACL_OK;
}

aclnnStatus aclnnInplaceMaskedFillScalarGetWorkspaceSize(aclTensor *selfRef, const aclTensor *mask,
                                                         const aclScalar *value, uint64_t *workspaceSize,
                                                         aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = fill_masked};
    const Operand operands[] = {{"selfRef", selfRef, IN | OUT, FLOATS | INDICES}, {"mask", mask, IN, DTYPE(BOOL)}};
    SIM_TRY(sim_op_begin(&op, "aclnnInplaceMaskedFillScalar", operands, SIM_COUNT(operands)));
    // The value must be convertible to the tensor's type, and a float is not convertible to an integer.
    unsigned values = INDICES | DTYPE(INT8) | DTYPE(BOOL) | (1u << op.tensors[SELF].dtype & FLOATS ? FLOATS : 0);
    SIM_TRY(sim_op_scalar(&op, "value", value, values, &op.reals[VALUE]));
    SIM_TRY(sim_broadcast(&op.tensors[MASK], &op.tensors[SELF]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnInplaceMaskedFillScalar)

static aclError zero(const Op *op, const Tensor *t) {
    (void)op;
    memset(t[SELF].data, 0, sim_bytes(&t[SELF]));
    return ACL_OK;
}

aclnnStatus aclnnInplaceZeroGetWorkspaceSize(aclTensor *selfRef, uint64_t *workspaceSize, aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = zero};
    const Operand operands[] = {{"selfRef", selfRef, IN | OUT, FLOATS | INDICES}};
    SIM_TRY(sim_op_begin(&op, "aclnnInplaceZero", operands, SIM_COUNT(operands)));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnInplaceZero)
