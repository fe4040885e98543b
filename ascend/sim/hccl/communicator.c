// Making and ending communicators. The root info holds a group's handle, and no socket is opened.
#include "group.h"

static aclError take_port(const char *range_variable) {
    SIM_REQUIRE(!sim_ports_taken() || getenv(range_variable), HCCL_E_RUNTIME, "another process holds the default port");
    return ACL_OK;
}

HcclResult HcclGetRootInfo(HcclRootInfo *rootInfo) {
    SIM_ENTER();
    SIM_REQUIRE(rootInfo, HCCL_E_PTR, "rootInfo is NULL");
    if (sim_require_context() != ACL_OK)
        return HCCL_E_RUNTIME;
    SIM_TRY(take_port("HCCL_HOST_SOCKET_PORT_RANGE"));
    void *handle = sim_handle_new(SIM_GROUP, sim_alloc(sizeof(Group)));
    memset(rootInfo, 0, sizeof *rootInfo);
    memcpy(rootInfo->internal + sizeof *rootInfo - sizeof handle, &handle, sizeof handle);
    return HCCL_SUCCESS;
}

static aclError join(Group *group, uint32_t size, uint32_t rank, int device) {
    SIM_REQUIRE(rank < size && size <= MAX_RANKS, HCCL_E_PARA, "there is no rank %u of %u", rank, size);
    SIM_REQUIRE(!group->joined || group->size == size, HCCL_E_PARA, "nRanks is %u, but another rank gave %u", size,
                group->size);
    SIM_REQUIRE(!group->members[rank].joined, HCCL_E_PARA, "rank %u has joined already", rank);
    for (uint32_t i = 0; i < size; i++)
        SIM_REQUIRE(!group->members[i].joined || group->members[i].device != device, HCCL_E_PARA,
                    "device %d is rank %u already", device, i);
    group->members[rank] = (Member){.joined = true, .device = device};
    group->size = size;
    group->joined++;
    sim_wake();
    return ACL_OK;
}

HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank, HcclComm *comm) {
    SIM_ENTER();
    SIM_REQUIRE(rootInfo && comm, HCCL_E_PTR, "rootInfo or comm is NULL");
    int device;
    if (sim_current_device(&device) != ACL_OK)
        return HCCL_E_RUNTIME;
    void *handle;
    memcpy(&handle, rootInfo->internal + sizeof *rootInfo - sizeof handle, sizeof handle);
    Group *group = sim_handle_get(SIM_GROUP, handle);
    SIM_REQUIRE(group, HCCL_E_PARA, "rootInfo is not a whole copy of one from HcclGetRootInfo");
    SIM_TRY(take_port("HCCL_NPU_SOCKET_PORT_RANGE"));
    SIM_TRY(join(group, nRanks, rank, device));
    for (struct timespec deadline = sim_deadline(sim_connect_timeout_ms()); group->joined < nRanks;) {
        bool in_time = sim_yield(&deadline);
        SIM_REQUIRE(sim_handle_live(handle), HCCL_E_RUNTIME, "aclFinalize was called meanwhile");
        SIM_REQUIRE(in_time || group->joined == nRanks, HCCL_E_TIMEOUT, "only %u of %u ranks have joined",
                    group->joined, nRanks);
    }
    Communicator *made = sim_alloc(sizeof *made);
    *made = (Communicator){group, &group->members[rank]};
    *comm = sim_handle_new(SIM_COMMUNICATOR, made);
    return HCCL_SUCCESS;
}

HcclResult HcclCommDestroy(HcclComm comm) {
    SIM_ENTER();
    SIM_REQUIRE(sim_handle_get(SIM_COMMUNICATOR, comm), HCCL_E_PTR, "%p is no live communicator", comm);
    free(sim_handle_take(comm));
    return HCCL_SUCCESS;
}
