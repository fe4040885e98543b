// Phase 2: the checks of addresses, the launch, and the running of a kernel.
#include "op.h"

// The device addresses that a tensor or a workspace covers.
typedef struct {
    const char *name;
    uintptr_t base, start, end;
    bool written, dense;
} Extent;

static Extent extent_of(const Op *op, int i) {
    if (i == op->count)
        return (Extent){"the workspace", op->workspace, op->workspace, op->workspace + op->workspace_size, true, true};
    const Tensor *t = &op->tensors[i];
    size_t size = sim_dtype_size(t->dtype);
    uintptr_t start = t->base + (size_t)t->offset * size;
    return (Extent){
        .name = op->operands[i].name,
        .base = t->base,
        .start = start,
        .end = start + (size_t)sim_span(t) * size,
        .written = op->operands[i].use & OUT,
        .dense = sim_dense_from(t, 0),
    };
}

// Strided views may interleave, and views of one storage need no padding between them.
static aclnnStatus check_apart(const Extent *written, const Extent *other) {
    bool overlap = other->start < written->end && written->start < other->end;
    SIM_REQUIRE(!overlap || !(written->dense && other->dense), ERR_INVALID, "%s overlaps %s", written->name,
                other->name);
    SIM_REQUIRE(other->base < written->end || other->base >= sim_padded(written->end), ERR_INVALID,
                "%s starts in the padding of %s; a buffer needs its size rounded up to 32 bytes, plus 32", other->name,
                written->name);
    return ACL_OK;
}

static aclnnStatus check_addresses(const Op *op) {
    Extent extents[MAX_OPERANDS + 1];
    int count = 0;
    for (int i = 0; i <= op->count; i++) {
        Extent e = extent_of(op, i);
        if (e.start == e.end)
            continue;
        SIM_REQUIRE(e.base, ERR_NULL, "the address of %s is NULL", e.name);
        SIM_REQUIRE(e.base % 32 == 0, ERR_INVALID, "%s, at %#" PRIxPTR ", is not 32-byte aligned", e.name, e.base);
        extents[count++] = e;
    }
    for (int i = 0; i < count; i++)
        for (int j = 0; j < count && extents[i].written; j++)
            if (i != j)
                SIM_TRY(check_apart(&extents[i], &extents[j]));
    return ACL_OK;
}

static aclnnStatus check_descriptors(const Op *op) {
    for (int i = 0; i < op->count; i++)
        SIM_REQUIRE(!op->operands[i].handle || sim_handle_live(op->operands[i].handle), ERR_INVALID,
                    "%s was destroyed before phase 2", op->operands[i].name);
    for (size_t i = 0; i < SIM_COUNT(op->others); i++)
        SIM_REQUIRE(!op->others[i] || sim_handle_live(op->others[i]), ERR_INVALID,
                    "a list, array or scalar was destroyed before phase 2");
    return ACL_OK;
}

static aclError find_storage(const Op *op, int i, int device, char **storage) {
    static int64_t nothing;
    Extent e = extent_of(op, i);
    *storage = (char *)&nothing;
    SIM_REQUIRE(e.start == e.end || sim_device_storage(device, e.start, e.end - e.start, storage) == ACL_OK,
                ERR_INVALID, "%s: %s", e.name, sim_error_text());
    return ACL_OK;
}

// Gives the kernel dense copies in the workspace, as CANN does for strided tensors.
static aclError run(const SimKernel *head, int device) {
    const Op *op = (const Op *)head;
    Tensor views[MAX_OPERANDS], dense[MAX_OPERANDS];
    char *workspace;
    SIM_TRY(find_storage(op, op->count, device, &workspace));
    for (int i = 0; i < op->count; i++) {
        views[i] = op->tensors[i];
        SIM_TRY(find_storage(op, i, device, &views[i].data));
    }
    Kernel *kernel = sim_no_math() ? op->placeholder : op->compute;
    if (!kernel)
        return ACL_OK;
    memset(workspace, 0xff, op->workspace_size);
    for (int i = 0; i < op->count; i++) {
        dense[i] = views[i];
        if (!sim_op_staging(op, i))
            continue;
        sim_make_dense(&dense[i]);
        dense[i].data = workspace;
        workspace += sim_op_staging(op, i);
        if (op->operands[i].use & IN)
            sim_copy(&dense[i], &views[i]);
    }
    SIM_TRY(kernel(op, dense));
    for (int i = 0; i < op->count; i++)
        if (op->operands[i].use & OUT && dense[i].data != views[i].data)
            sim_copy(&views[i], &dense[i]);
    return ACL_OK;
}

static aclnnStatus find(const aclOpExecutor *executor, Op **op) {
    *op = sim_handle_get(SIM_EXECUTOR, executor);
    SIM_REQUIRE(executor, ERR_NULL, "the executor is NULL");
    SIM_REQUIRE(*op, ERR_INVALID, "the executor is used up, destroyed, or from GetMaxWorkspaceSize");
    return ACL_OK;
}

// An executor from GetMaxWorkspaceSize cannot be launched, but it can be disposed of like any other.
static aclnnStatus find_any(const aclOpExecutor *executor, Op **op) {
    *op = sim_handle_get(SIM_SIZING_EXECUTOR, executor);
    return *op ? ACL_OK : find(executor, op);
}

static aclnnStatus check_launch(const Op *op, const char *name, uint64_t workspaceSize) {
    SIM_REQUIRE(strcmp(name, op->head.name) == 0, ERR_INVALID, "the executor is for %s", op->head.name);
    SIM_REQUIRE(workspaceSize >= op->workspace_size, ERR_INVALID,
                "the workspace has %" PRIu64 " bytes, but needs %" PRIu64, workspaceSize, op->workspace_size);
    SIM_TRY(check_descriptors(op));
    return check_addresses(op);
}

static uint64_t shape_of(const Op *op) {
    uint64_t hash = (uintptr_t)op->head.name;
    for (int i = 0; i < op->count; i++)
        for (int dim = 0; dim < op->tensors[i].rank; dim++)
            hash = sim_hash(hash, (uint64_t)op->tensors[i].dims[dim]);
    return hash;
}

aclnnStatus sim_op_launch(const char *name, void *workspace, uint64_t workspaceSize, aclOpExecutor *executor,
                          aclrtStream stream) {
    Op *op;
    SIM_TRY(find(executor, &op));
    size_t size = sizeof *op + (size_t)op->length_count * sizeof *op->lengths;
    op = op->repeatable ? memcpy(sim_alloc(size), op, size) : sim_handle_take(executor);
    op->workspace = (uintptr_t)workspace;
    op->head.run = run;
    op->head.shape = shape_of(op);
    op->head.fault = op->cube ? ERR_CUBE_FAULT : ERR_VECTOR_FAULT;
    aclnnStatus code = check_launch(op, name, workspaceSize);
    if (code == ACL_OK)
        return sim_launch(&op->head, stream);
    free(op);
    return code;
}

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor *executor) {
    SIM_ENTER();
    Op *op;
    SIM_TRY(find_any(executor, &op));
    for (int i = 0; i < op->count; i++)
        SIM_REQUIRE(!sim_op_staging(op, i), ERR_INNER, "%s copies %s internally, so it cannot be repeated",
                    op->head.name, op->operands[i].name);
    op->repeatable = true;
    return ACL_OK;
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor *executor) {
    SIM_ENTER();
    Op *op;
    SIM_TRY(find_any(executor, &op));
    free(sim_handle_take(executor));
    return ACL_OK;
}

// The index counts the tensors of that use that phase 1 was given.
static aclnnStatus set_address(aclOpExecutor *executor, unsigned use, size_t index, aclTensor *tensor, void *address) {
    Op *op;
    SIM_TRY(find(executor, &op));
    SIM_REQUIRE(op->repeatable, ERR_INVALID, "the executor is not repeatable");
    Tensor *descriptor = sim_handle_get(SIM_TENSOR, tensor);
    SIM_REQUIRE(descriptor && address, ERR_NULL, "the tensor is not live or the address is NULL");
    size_t seen = 0;
    for (int i = 0; i < op->count; i++) {
        if (!op->operands[i].handle || !(op->operands[i].use & use) || seen++ != index)
            continue;
        SIM_REQUIRE(op->operands[i].handle == tensor, ERR_INVALID, "index %zu is %s, which is another tensor", index,
                    op->operands[i].name);
        descriptor->base = op->tensors[i].base = (uintptr_t)address;
        return ACL_OK;
    }
    return sim_fail(ERR_INVALID, "index %zu is beyond the %zu such tensors of %s", index, seen, op->head.name);
}

aclnnStatus aclSetInputTensorAddr(aclOpExecutor *executor, size_t index, aclTensor *tensor, void *address) {
    SIM_ENTER();
    return set_address(executor, IN, index, tensor, address);
}

aclnnStatus aclSetOutputTensorAddr(aclOpExecutor *executor, size_t index, aclTensor *tensor, void *address) {
    SIM_ENTER();
    return set_address(executor, OUT, index, tensor, address);
}
