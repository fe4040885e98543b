// Device and pinned memory.
//
// A device address lies in a reservation that the host cannot touch; the bytes are in a separate mapping.
// Those bytes are poisoned piece by piece at first use, so that memory which is only reserved costs nothing.
// Freed addresses stay reserved until aclFinalize, so a late use is never taken for a newer allocation.
#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

enum {
    ALIGNMENT = 64, // an allocation starts this far into its reservation, so that it has no better alignment
    HUGE_PAGE = 2 << 20,
    POISON_SIZE = 8 << 20,
    UNBACKED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
};

typedef struct {
    char *reservation, *storage; // both of length bytes; the same for pinned memory
    size_t length, size;
    uint64_t charge; // taken from the device's memory
    int device;      // or HOST
    bool *used;      // for each piece of POISON_SIZE bytes, whether it has been poisoned or written
    bool freed;
} Allocation;

static Allocation *allocations; // by address
static size_t count, capacity;

// Returns a file of 0xff bytes, which are NaN in every float type and -1 in every signed one.
static int poison_file(void) {
    static int file = -1;
    static char ones[1 << 16];
    if (file >= 0 || (file = memfd_create("cann-sim-poison", MFD_CLOEXEC)) < 0)
        return file;
    memset(ones, 0xff, sizeof ones);
    for (size_t n = 0; n < POISON_SIZE; n += sizeof ones) {
        if (write(file, ones, sizeof ones) != sizeof ones) {
            close(file);
            return file = -1;
        }
    }
    return file;
}

// Poisons the unused pieces that size bytes at an offset touch, but not those that are about to be overwritten whole.
// Private mappings of the poison file read as poison, and take real memory only where they are written.
static aclError use_pieces(const Allocation *a, size_t offset, size_t size, bool overwrite) {
    for (size_t i = offset / POISON_SIZE; i * POISON_SIZE < offset + size && !settings.no_math; i++) {
        size_t at = i * POISON_SIZE, n = a->length - at < POISON_SIZE ? a->length - at : POISON_SIZE;
        bool needless = a->used[i] || (overwrite && at >= offset && at + n <= offset + size);
        SIM_REQUIRE(needless || mmap(a->storage + at, n, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_file(), 0) != MAP_FAILED,
                    ERR_OUT_OF_MEMORY, "the host cannot map %zu bytes: %s", n, strerror(errno));
        a->used[i] = true;
    }
    return ACL_OK;
}

// Returns how many reservations start at or before the address.
static size_t rank_of(uintptr_t address) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)allocations[middle].reservation <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static Allocation *allocation_at(uintptr_t address) {
    size_t rank = rank_of(address);
    Allocation *a = rank ? &allocations[rank - 1] : NULL;
    return a && address - (uintptr_t)a->reservation < a->length ? a : NULL;
}

static aclError allocate(void **pointer, size_t size, int device, uint64_t charge) {
    Allocation a = {.size = size, .device = device, .charge = charge};
    a.length = sim_align(ALIGNMENT + sim_padded(size), (uint64_t)sysconf(_SC_PAGESIZE));
    a.reservation = a.storage = mmap(NULL, a.length, PROT_READ | PROT_WRITE, UNBACKED, -1, 0);
    if (a.storage != MAP_FAILED && device != HOST) {
        a.reservation = mmap(NULL, a.length, PROT_NONE, UNBACKED, -1, 0);
        if (a.reservation == MAP_FAILED)
            munmap(a.storage, a.length);
    }
    SIM_REQUIRE(a.reservation != MAP_FAILED, ERR_OUT_OF_MEMORY, "the host cannot map %zu bytes: %s", size,
                strerror(errno));
    a.used = sim_alloc((a.length / POISON_SIZE + 1) * sizeof *a.used);
    size_t rank = rank_of((uintptr_t)a.reservation);
    allocations = grow(allocations, count, &capacity, sizeof a);
    memmove(&allocations[rank + 1], &allocations[rank], (count++ - rank) * sizeof a);
    allocations[rank] = a;
    if (device != HOST)
        devices[device].memory += charge;
    *pointer = a.reservation + ALIGNMENT;
    // The host uses pinned memory without telling us.
    return device == HOST ? use_pieces(&a, 0, a.length, false) : ACL_OK;
}

static void release(Allocation *a) {
    a->freed = true;
    free(a->used);
    if (a->device == HOST) {
        mmap(a->storage, a->length, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
        return;
    }
    munmap(a->storage, a->length);
    devices[a->device].memory -= a->charge;
}

static aclError release_pointer(void *pointer, bool pinned) {
    SIM_REQUIRE(pointer, ERR_PARAM, "the pointer is NULL");
    Allocation *a = allocation_at((uintptr_t)pointer);
    SIM_REQUIRE(a && pointer == a->reservation + ALIGNMENT && pinned == (a->device == HOST), ERR_RT_PARAM,
                "%p did not come from %s", pointer, pinned ? "aclrtMallocHost" : "aclrtMalloc");
    SIM_REQUIRE(!a->freed, ERR_RT_PARAM, "%p has already been freed", pointer);
    release(a);
    return ACL_OK;
}

void memory_reclaim(int device) {
    for (size_t i = 0; i < count; i++) {
        if (allocations[i].device == device && !allocations[i].freed) {
            leak_note(device == HOST ? "pinned allocations" : "device allocations");
            release(&allocations[i]);
        }
    }
}

void memory_forget(void) {
    for (; count > 0; count--)
        munmap(allocations[count - 1].reservation, allocations[count - 1].length);
}

aclError memory_find(uintptr_t address, size_t size, Memory *memory) {
    const Allocation *a = allocation_at(address);
    *memory = (Memory){MEMORY_PAGEABLE, HOST, (char *)address};
    if (!a)
        return ACL_OK;
    SIM_REQUIRE(!a->freed, ERR_RT_PARAM, "%#" PRIxPTR " is in memory that has been freed", address);
    size_t offset = address - (uintptr_t)a->reservation - ALIGNMENT;
    SIM_REQUIRE(offset <= a->size && size <= a->size - offset, ERR_RT_PARAM,
                "%zu bytes at offset %td are outside an allocation of %zu bytes", size, (ptrdiff_t)offset, a->size);
    *memory = (Memory){a->device == HOST ? MEMORY_PINNED : MEMORY_DEVICE, a->device, a->storage + ALIGNMENT + offset};
    return ACL_OK;
}

aclError memory_use(uintptr_t address, size_t size, bool overwrite, Memory *memory) {
    SIM_TRY(memory_find(address, size, memory));
    if (memory->kind != MEMORY_DEVICE)
        return ACL_OK;
    const Allocation *a = allocation_at(address);
    return use_pieces(a, address - (uintptr_t)a->reservation, size, overwrite);
}

void memory_fill(const Memory *memory, int value, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), head = -(uintptr_t)memory->storage % page;
    size_t whole = size > head ? (size - head) / page * page : 0;
    if (value != 0 || memory->kind != MEMORY_DEVICE || whole == 0 ||
        mmap(memory->storage + head, whole, PROT_READ | PROT_WRITE, UNBACKED | MAP_FIXED, -1, 0) == MAP_FAILED)
        head = whole = 0;
    memset(memory->storage, value, head);
    memset(memory->storage + head + whole, value, size - head - whole);
}

aclError sim_device_storage(int device, uintptr_t address, size_t size, char **storage) {
    Memory memory;
    SIM_TRY(memory_use(address, size, false, &memory));
    SIM_REQUIRE(memory.device == device, ERR_RT_PARAM, "%#" PRIxPTR " is not memory of device %d", address, device);
    *storage = memory.storage;
    return ACL_OK;
}

static uint64_t available_on(int device) { return settings.memory - settings.occupied - devices[device].memory; }

aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t *available, size_t *total) {
    SIM_ENTER();
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_REQUIRE(available && total, ERR_PARAM, "an argument is NULL");
    SIM_REQUIRE(attr == ACL_HBM_MEM, ERR_RT_PARAM, "only ACL_HBM_MEM is simulated, not %d", attr);
    *available = available_on(context->device);
    *total = settings.memory;
    return ACL_OK;
}

// HUGE_FIRST takes huge pages for more than half of one, and normal pages if the huge ones would not fit.
static uint64_t charge_for(size_t size, aclrtMemMallocPolicy policy, uint64_t available) {
    aclrtMemMallocPolicy pages = policy % ACL_MEM_MALLOC_HUGE_FIRST_P2P;
    uint64_t huge = sim_align(sim_padded(size), HUGE_PAGE);
    bool prefers_huge = pages == ACL_MEM_MALLOC_HUGE_FIRST && size > HUGE_PAGE / 2 && huge <= available;
    return pages == ACL_MEM_MALLOC_HUGE_ONLY || prefers_huge ? huge : sim_align(sim_padded(size), ALIGNMENT);
}

aclError aclrtMalloc(void **pointer, size_t size, aclrtMemMallocPolicy policy) {
    SIM_ENTER();
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_REQUIRE(pointer && size > 0, ERR_PARAM, "the pointer is NULL or the size is 0");
    SIM_REQUIRE(policy <= ACL_MEM_MALLOC_NORMAL_ONLY_P2P, ERR_PARAM, "there is no policy %d", policy);
    SIM_TRY(count_or_inject(FAULT_MALLOC));
    uint64_t available = available_on(context->device), charge = charge_for(size, policy, available);
    SIM_REQUIRE(size <= available && charge <= available, ERR_OUT_OF_MEMORY,
                "out of memory: %zu bytes were asked for, and device %d has %" PRIu64 " free", size, context->device,
                available);
    return allocate(pointer, size, context->device, charge);
}

aclError aclrtFree(void *pointer) {
    SIM_ENTER();
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_TRY(require_no_stray_replay(context));
    return release_pointer(pointer, false);
}

aclError aclrtMallocHost(void **pointer, size_t size) {
    SIM_ENTER();
    SIM_TRY(sim_require_context());
    SIM_REQUIRE(pointer && size > 0, ERR_PARAM, "the pointer is NULL or the size is 0");
    SIM_TRY(count_or_inject(FAULT_MALLOC));
    SIM_REQUIRE(size <= UINT64_C(1) << 38, ERR_OUT_OF_MEMORY, "the host cannot pin %zu bytes", size);
    return allocate(pointer, size, HOST, 0);
}

aclError aclrtFreeHost(void *pointer) {
    SIM_ENTER();
    return release_pointer(pointer, true);
}
