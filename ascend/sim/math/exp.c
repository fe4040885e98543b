// Exp.
#include "op.h"

static float exponential(const Op *op, float x) {
    (void)op;
    return expf(x);
}

aclnnStatus aclnnExpGetWorkspaceSize(const aclTensor *self, aclTensor *out, uint64_t *workspaceSize,
                                     aclOpExecutor **executor) {
    SIM_ENTER();
    Op op = {.map = exponential};
    SIM_TRY(sim_op_map(&op, "aclnnExp", self, out));
    return sim_op_finish(&op, workspaceSize, executor);
}
SIM_PHASE_2(aclnnExp)
