// Memory, copies and fills.
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness.h"

#define H2D ACL_MEMCPY_HOST_TO_DEVICE
#define D2H ACL_MEMCPY_DEVICE_TO_HOST

TEST(the_host_cannot_read_device_memory) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    CHECK(syscall(SYS_write, ends[1], pinned_bytes(1), 1) == 1);
    CHECK(syscall(SYS_write, ends[1], device_bytes(1), 1) == -1 && errno == EFAULT);
    CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
}

static long resident_bytes(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%*d %ld", &pages) == 1 && fclose(file) == 0);
    return pages * sysconf(_SC_PAGESIZE);
}

TEST(fresh_memory_is_poisoned_and_takes_no_room_until_used) {
    EXPECT(blank(ACL_FLOAT, INTS(3)), 0, NAN);
    EXPECT(blank(ACL_FLOAT16, INTS(3)), 0, NAN);
    EXPECT(blank(ACL_BF16, INTS(3)), 0, NAN);
    long before = resident_bytes();
    size_t size = (size_t)3 << 30;
    char *pool = device_bytes(size);
    OK(aclrtMemset(pool + 100, 1, 5, 1));
    CHECK(first_byte(pool + 100) == 5 && first_byte(pool + size - 1) == (char)0xff);
    CHECK(first_byte(pool + 100 + (8 << 20)) == (char)0xff);
    CHECK(resident_bytes() - before < 64 << 20);
    CHECK((uintptr_t)pool % 128 == 64);
}

TEST(a_zero_fill_takes_no_room_and_keeps_to_its_range) {
    long before = resident_bytes();
    size_t size = (size_t)3 << 30;
    char *pool = device_bytes(size);
    OK(aclrtMemset(pool + (1 << 20), 1, 5, 1));
    OK(aclrtMemset(pool + 1, size - 2, 0, size - 2));
    CHECK(first_byte(pool + 1) == 0 && first_byte(pool + (1 << 20)) == 0 && first_byte(pool + size - 2) == 0);
    CHECK(first_byte(pool) == (char)0xff && first_byte(pool + size - 1) == (char)0xff);
    CHECK(resident_bytes() - before < 64 << 20);
}

TEST(memory_is_limited_and_shared_with_a_neighbour) {
    setenv("BELAY_SIM_OCCUPIED", "1048576", 1);
    restart_with("BELAY_SIM_MEMORY", "4194304");
    size_t available, total;
    void *pointer;
    device_bytes(1);             // 32 bytes and 32 of padding
    device_bytes((1 << 20) + 1); // one huge page
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &available, &total));
    CHECK(total == 4 << 20 && available == (1 << 20) - 64);
    REFUSED(207001, "out of memory", aclrtMalloc(&pointer, 1 << 20, ACL_MEM_MALLOC_NORMAL_ONLY));
    REFUSED(207001, "out of memory", aclrtMalloc(&pointer, SIZE_MAX, ACL_MEM_MALLOC_HUGE_FIRST));
    REFUSED(207001, "out of memory", aclrtMalloc(&pointer, 1, ACL_MEM_MALLOC_HUGE_ONLY));
    REFUSED(107000, "HBM", aclrtGetMemInfo(ACL_DDR_MEM, &available, &total));
    for (int i = 0; i < 2; i++) {
        OK(aclrtMalloc(&pointer, 900000, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtFree(pointer));
    }
}

TEST(bad_allocations_and_frees_are_refused) {
    void *pointer;
    REFUSED(100000, "size is 0", aclrtMalloc(&pointer, 0, ACL_MEM_MALLOC_HUGE_FIRST));
    REFUSED(100000, "size is 0", aclrtMallocHost(&pointer, 0));
    REFUSED(100000, "policy", aclrtMalloc(&pointer, 1, 6));
    REFUSED(100000, "NULL", aclrtFree(NULL));
    REFUSED(107000, "did not come", aclrtFree(device_bytes(128) + 64));
    REFUSED(107000, "did not come", aclrtFree(pinned_bytes(1)));
    REFUSED(107000, "did not come", aclrtFreeHost(device_bytes(1)));
    OK(aclrtMalloc(&pointer, 1, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtFree(pointer));
    device_bytes(1);
    REFUSED(107000, "already been freed", aclrtFree(pointer));
    REFUSED(107000, "has been freed", aclrtMemset(pointer, 1, 0, 1));
}

TEST(copies_stay_in_bounds) {
    char *device = device_bytes(100), host[128] = "";
    OK(aclrtMemcpy(device + 90, 10, host, 10, H2D));
    REFUSED(107000, "outside", aclrtMemcpy(device + 90, 11, host, 11, H2D));
    REFUSED(107000, "outside", aclrtMemcpy(host, 128, device - 1, 1, D2H));
    REFUSED(107000, "outside", aclrtMemcpyAsync(pinned_bytes(8), 100, device, 100, D2H, stream));
    REFUSED(107000, "do not fit", aclrtMemcpy(device, 9, host, 10, H2D));
    REFUSED(107000, "do not fit", aclrtMemset(device, 9, 0, 10));
    REFUSED(100000, "NULL", aclrtMemcpy(device, 1, NULL, 1, H2D));
}

TEST(pinned_memory_is_read_and_written_only_at_the_sync) {
    char *device = device_bytes(1), *in = pinned_bytes(1), *out = pinned_bytes(1);
    *in = 1, *out = 0;
    OK(aclrtMemcpyAsync(device, 1, in, 1, H2D, stream));
    OK(aclrtMemcpyAsync(out, 1, device, 1, D2H, stream));
    CHECK(*out == 0 && first_byte(device) == (char)0xff);
    *in = 2;
    OK(sync_stream());
    CHECK(*out == 2);
}

TEST(a_copy_with_pageable_memory_is_a_sync) {
    _Alignas(64) char host[1] = "";
    char *device = device_bytes(1);
    OK(aclrtMemsetAsync(device, 1, 9, 1, stream));
    OK(aclrtMemcpyAsync(host, 1, device, 1, D2H, stream));
    CHECK(host[0] == 9 && belaySimCounter("syncs") == 1);
    REFUSED(107000, "CANN allocated", aclrtMemsetAsync(host, 1, 0, 1, stream));
}

TEST(asynchronous_copies_need_the_right_kind_and_until_9_1_alignment) {
    char *device = device_bytes(128), *host = pinned_bytes(128);
    REFUSED(207000, "host-to-host", aclrtMemcpyAsync(host, 1, host + 64, 1, ACL_MEMCPY_HOST_TO_HOST, stream));
    REFUSED(107000, "the pointers make it 1", aclrtMemcpyAsync(device, 1, host, 1, D2H, stream));
    REFUSED(107008, "64-byte", aclrtMemcpyAsync(device + 32, 1, host, 1, H2D, stream));
    REFUSED(107008, "64-byte", aclrtMemcpyAsync(device, 1, host + 32, 1, H2D, stream));
    restart_with("BELAY_SIM_VERSION", "9.1.0");
    OK(aclrtMemcpyAsync(device_bytes(2) + 1, 1, pinned_bytes(1), 1, H2D, stream));
    OK(sync_stream());
}

TEST(free_does_not_wait_for_queued_work) {
    void *host;
    OK(aclrtMallocHost(&host, 1));
    OK(aclrtMemcpyAsync(device_bytes(1), 1, host, 1, H2D, stream));
    OK(aclrtFreeHost(host));
    REFUSED(507013, "has been freed", sync_stream());
    OK(sync_stream());
}

TEST(a_large_allocation_is_poisoned_wherever_it_is_not_written) {
    const size_t mib = 1 << 20;
    char *device = device_bytes(64 * mib);
    OK(aclrtMemset(device + 3 * mib, 30 * mib, 7, 30 * mib));
    OK(aclrtMemcpy(device + 40 * mib, 20 * mib, device + 20 * mib, 20 * mib, ACL_MEMCPY_DEVICE_TO_DEVICE));
    for (size_t at = 0; at < 64; at++) {
        char want = (at >= 3 && at < 33) || (at >= 40 && at < 53) ? 7 : (char)0xff;
        CHECK(first_byte(device + at * mib) == want && first_byte(device + (at + 1) * mib - 1) == want);
    }
}

// Poisoning all of this at once would take more mappings than Linux allows a process.
TEST(eight_devices_of_64_gib_can_be_filled) {
    restart_with("BELAY_SIM_MEMORY", "68719476736");
    const size_t size = ((size_t)32 << 30) - 64;
    char *weights[8], *cache[8];
    for (int i = 0; i < 8; i++) {
        OK(aclrtSetDevice(i));
        OK(aclrtMalloc((void **)&weights[i], size, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtMalloc((void **)&cache[i], size, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtMemsetAsync(cache[i], size, 0, size, NULL));
    }
    for (int i = 7; i >= 0; i--) {
        OK(aclrtSetDevice(i));
        OK(aclrtSynchronizeDevice());
        CHECK(first_byte(weights[i] + size / 2) == (char)0xff && first_byte(cache[i] + size / 2) == 0);
        OK(aclrtFree(weights[i]));
        OK(aclrtFree(cache[i]));
        OK(aclrtResetDevice(i));
        OK(aclrtResetDevice(i));
    }
    OK(aclrtSetDevice(0));
    OK(aclrtResetDevice(0));
}
