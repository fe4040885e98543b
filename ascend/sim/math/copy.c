// InplaceCopy and Cast.
#include "op.h"

enum { DST, SRC };

static aclError copy(const Op *op, const Tensor *t) {
    (void)op;
    sim_copy(&t[DST], &t[SRC]);
    return ACL_OK;
}

void sim_op_contiguous(Op *op, int i) { op->operands[i].use &= ~(unsigned)STRIDED; }

aclnnStatus aclnnInplaceCopyGetWorkspaceSize(aclTensor *selfRef, const aclTensor *src, uint64_t *workspaceSize,
                                             aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = copy};
    const Operand operands[] = {{"selfRef", selfRef, IN | OUT | STRIDED, ANY_DTYPE},
                                {"src", src, IN | STRIDED, ANY_DTYPE}};
    SIM_TRY(sim_op_begin(&op, "aclnnInplaceCopy", operands, SIM_COUNT(operands)));
    SIM_TRY(sim_broadcast(&op.tensors[SRC], &op.tensors[DST]));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnInplaceCopy)

aclnnStatus aclnnCastGetWorkspaceSize(const aclTensor *self, aclDataType dtype, aclTensor *out, uint64_t *workspaceSize,
                                      aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.compute = copy};
    const Operand operands[] = {{"out", out, OUT, ANY_DTYPE}, {"self", self, IN, ANY_DTYPE}};
    SIM_TRY(sim_op_begin(&op, "aclnnCast", operands, SIM_COUNT(operands)));
    const Tensor *t = op.tensors;
    SIM_REQUIRE(t[DST].dtype == dtype, ERR_INVALID, "out is %s, but dtype is %s", sim_dtype_name(t[DST].dtype),
                sim_dtype_name(dtype));
    SIM_REQUIRE(t[SRC].dtype != ACL_BOOL || sim_dense_from(&t[SRC], 0), ERR_INVALID, "a bool self must be contiguous");
    SIM_TRY(sim_op_dims(&op, DST, &t[SRC], ERR_INVALID));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnCast)
