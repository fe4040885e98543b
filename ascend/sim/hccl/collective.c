// AllReduce and AllGather. Each rank's stream waits at a collective, and the last to arrive does the work for all.
#include <stdio.h>

#include "group.h"

static aclError check_alike(const Group *group) {
    const Collective *first = &group->members[0].call;
    for (uint32_t rank = 1; rank < group->size; rank++) {
        const Collective *c = &group->members[rank].call;
        SIM_REQUIRE(c->reduces == first->reduces && c->count == first->count && c->dtype == first->dtype, ERR_PARAM,
                    "the ranks differ: 0 has %s of %" PRIu64 " %s, and %u has %s of %" PRIu64 " %s", first->head.name,
                    first->count, sim_dtype_name(first->dtype), rank, c->head.name, c->count, sim_dtype_name(c->dtype));
        SIM_REQUIRE(c->captured == first->captured, ERR_PARAM,
                    "ranks 0 and %u must both run eagerly, or both replay graphs that they captured together", rank);
    }
    return ACL_OK;
}

// Each addition rounds to the type, as it does when the partial sum travels round a ring.
static void add_up(char *result, char *const *sent, uint32_t ranks, const Collective *c) {
    int64_t n = (int64_t)c->count;
    float *sum = sim_floats(2 * n), *term = sum + n;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        sim_load(term, sent[rank], c->dtype, 0, n);
        for (int64_t i = 0; i < n; i++)
            sum[i] += term[i];
        sim_round(sum, c->dtype, n);
    }
    sim_store(result, c->dtype, 0, sum, n);
    free(sum);
}

static aclError exchange(const Group *group) {
    SIM_TRY(check_alike(group));
    const Collective *first = &group->members[0].call;
    size_t share = first->count * sim_dtype_size(first->dtype), total = first->reduces ? share : share * group->size;
    char *sent[MAX_RANKS], *received[MAX_RANKS];
    for (uint32_t rank = 0; rank < group->size; rank++) {
        const Member *m = &group->members[rank];
        SIM_TRY(sim_device_storage(m->device, m->call.send, share, &sent[rank]));
        SIM_TRY(sim_device_storage(m->device, m->call.receive, total, &received[rank]));
    }
    if (sim_no_math())
        return ACL_OK;
    char *result = sim_alloc(total);
    if (first->reduces)
        add_up(result, sent, group->size, first);
    else
        for (uint32_t rank = 0; rank < group->size; rank++)
            memcpy(result + rank * share, sent[rank], share);
    for (uint32_t rank = 0; rank < group->size; rank++)
        memcpy(received[rank], result, total);
    free(result);
    return ACL_OK;
}

static bool all_waiting(const Group *group) {
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (group->members[rank].state != WAITING)
            return false;
    return true;
}

static bool arrive(const SimKernel *head) {
    const Collective *call = (const Collective *)head;
    const Communicator *comm = sim_handle_get(SIM_COMMUNICATOR, call->comm);
    if (!comm)
        return true; // so that it fails
    if (comm->member->state == IDLE) {
        comm->member->state = WAITING;
        comm->member->call = *call;
    }
    Group *group = comm->group;
    if (all_waiting(group)) {
        snprintf(group->failure, sizeof group->failure, "%s", exchange(group) == ACL_OK ? "" : sim_error_text());
        for (uint32_t rank = 0; rank < group->size; rank++)
            group->members[rank].state = SERVED;
        sim_wake();
    }
    return comm->member->state == SERVED;
}

static aclError leave(const SimKernel *head, int device) {
    (void)device;
    const Communicator *comm = sim_handle_get(SIM_COMMUNICATOR, ((const Collective *)head)->comm);
    SIM_REQUIRE(comm, ERR_PARAM, "its communicator was destroyed");
    comm->member->state = IDLE;
    SIM_REQUIRE(!comm->group->failure[0], ERR_PARAM, "%s", comm->group->failure);
    return ACL_OK;
}

static aclError element_type(HcclDataType type, aclDataType *dtype) {
    switch (type) {
    case HCCL_DATA_TYPE_FP16: *dtype = ACL_FLOAT16; return ACL_OK;
    case HCCL_DATA_TYPE_FP32: *dtype = ACL_FLOAT; return ACL_OK;
    case HCCL_DATA_TYPE_BFP16: *dtype = ACL_BF16; return ACL_OK;
    }
    return sim_fail(HCCL_E_NOT_SUPPORT, "HcclDataType %d is not simulated; it is not an aclDataType", type);
}

static aclError enqueue(Collective call, HcclDataType type, aclrtStream stream) {
    SIM_REQUIRE(call.send && call.receive && stream, HCCL_E_PTR, "a buffer or the stream is NULL");
    const Communicator *comm = sim_handle_get(SIM_COMMUNICATOR, call.comm);
    SIM_REQUIRE(comm, HCCL_E_PTR, "%p is no live communicator", call.comm);
    SIM_TRY(element_type(type, &call.dtype));
    SIM_REQUIRE((call.send | call.receive) % sim_dtype_size(call.dtype) == 0, HCCL_E_PARA,
                "the buffers must be aligned to their elements");
    int device;
    if (sim_current_device(&device) != ACL_OK)
        return HCCL_E_RUNTIME;
    SIM_REQUIRE(device == comm->member->device, HCCL_E_PARA, "the communicator is device %d's, and the thread is on %d",
                comm->member->device, device);
    call.captured = sim_capturing(stream) ? ++comm->member->captured : 0;
    call.head.fault = ERR_COLLECTIVE;
    call.head.shape = sim_hash((uintptr_t)call.head.name, call.count);
    call.head.ready = arrive;
    call.head.run = leave;
    Collective *kept = memcpy(sim_alloc(sizeof call), &call, sizeof call);
    return sim_launch(&kept->head, stream) == ACL_OK ? HCCL_SUCCESS : HCCL_E_RUNTIME;
}

static Collective collective(const char *name, void *send, void *receive, uint64_t count, HcclComm comm) {
    return (Collective){
        .head.name = name, .comm = comm, .send = (uintptr_t)send, .receive = (uintptr_t)receive, .count = count};
}

HcclResult HcclAllReduce(void *sendBuf, void *recvBuf, uint64_t count, HcclDataType dataType, HcclReduceOp op,
                         HcclComm comm, aclrtStream stream) {
    SIM_ENTER();
    SIM_REQUIRE(op == HCCL_REDUCE_SUM, HCCL_E_NOT_SUPPORT, "only HCCL_REDUCE_SUM is simulated, not %d", op);
    Collective call = collective(__func__, sendBuf, recvBuf, count, comm);
    call.reduces = true;
    return enqueue(call, dataType, stream);
}

HcclResult HcclAllGather(void *sendBuf, void *recvBuf, uint64_t sendCount, HcclDataType dataType, HcclComm comm,
                         aclrtStream stream) {
    SIM_ENTER();
    return enqueue(collective(__func__, sendBuf, recvBuf, sendCount, comm), dataType, stream);
}
