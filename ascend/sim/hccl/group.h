// The ranks of a communicator. They are threads of one process, and meet in its memory.
#ifndef SIM_GROUP_H
#define SIM_GROUP_H

#include "hccl.h"
#include "op.h"

enum { MAX_RANKS = 64 };

// One rank's call of a collective.
typedef struct {
    SimKernel head;
    HcclComm comm;
    bool reduces;
    uintptr_t send, receive;
    uint64_t count;
    aclDataType dtype;
    uint64_t captured; // its number among the collectives that its rank has captured, or 0
} Collective;

typedef struct {
    bool joined;
    int device;
    uint64_t captured;
    enum { IDLE, WAITING, SERVED } state;
    Collective call; // unless IDLE
} Member;

typedef struct {
    uint32_t size, joined;
    Member members[MAX_RANKS];
    char failure[512]; // of the last collective, or empty
} Group;

// A group lives until aclFinalize, and so as long as any of these.
typedef struct {
    Group *group;
    Member *member;
} Communicator;

#endif
