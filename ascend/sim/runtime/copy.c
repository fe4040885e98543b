// Copies and fills, immediate and queued.
#include "runtime.h"

// Addresses are looked up when a task runs, since the memory may have been freed while it was queued.
aclError copy_run(const Task *task) {
    Memory dst, src = {0};
    if (task->kind != TASK_FILL)
        SIM_TRY(memory_use(task->src, task->size, false, &src));
    SIM_TRY(memory_use(task->dst, task->size, true, &dst));
    if (task->kind == TASK_FILL) {
        memory_fill(&dst, task->value, task->size);
        return ACL_OK;
    }
    memmove(dst.storage, src.storage, task->size);
    if ((dst.kind == MEMORY_DEVICE) != (src.kind == MEMORY_DEVICE))
        totals[dst.kind == MEMORY_DEVICE ? TOTAL_H2D_BYTES : TOTAL_D2H_BYTES] += task->size;
    return ACL_OK;
}

static aclError check_sizes(const void *dst, size_t dstMax, size_t n) {
    SIM_TRY(sim_require_context());
    SIM_REQUIRE(dst, ERR_PARAM, "the destination is NULL");
    SIM_REQUIRE(n <= dstMax, ERR_RT_PARAM, "%zu bytes do not fit the destination's %zu", n, dstMax);
    return ACL_OK;
}

static aclError check_copy(void *dst, size_t dstMax, const void *src, size_t n, aclrtMemcpyKind kind) {
    SIM_TRY(check_sizes(dst, dstMax, n));
    SIM_REQUIRE(src, ERR_PARAM, "the source is NULL");
    SIM_REQUIRE(kind <= ACL_MEMCPY_DEFAULT, ERR_PARAM, "there is no copy kind %d", kind);
    return ACL_OK;
}

aclError aclrtMemcpy(void *dst, size_t dstMax, const void *src, size_t n, aclrtMemcpyKind kind) {
    SIM_ENTER();
    SIM_TRY(check_copy(dst, dstMax, src, n, kind));
    SIM_TRY(capture_forbid_unsafe());
    return copy_run(&(Task){.kind = TASK_COPY, .dst = (uintptr_t)dst, .src = (uintptr_t)src, .size = n});
}

aclError aclrtMemcpyAsync(void *dst, size_t dstMax, const void *src, size_t n, aclrtMemcpyKind kind,
                          aclrtStream handle) {
    SIM_ENTER();
    SIM_TRY(check_copy(dst, dstMax, src, n, kind));
    Task task = {.kind = TASK_COPY, .dst = (uintptr_t)dst, .src = (uintptr_t)src, .size = n};
    Stream *stream;
    Memory to, from;
    SIM_TRY(stream_find(handle, &stream));
    SIM_TRY(memory_find(task.dst, n, &to));
    SIM_TRY(memory_find(task.src, n, &from));
    aclrtMemcpyKind actual = 2 * (from.kind == MEMORY_DEVICE) + (to.kind == MEMORY_DEVICE);
    SIM_REQUIRE(actual != ACL_MEMCPY_HOST_TO_HOST, ERR_UNSUPPORTED, "there is no asynchronous host-to-host copy");
    SIM_REQUIRE(kind == actual || kind == ACL_MEMCPY_DEFAULT, ERR_RT_PARAM,
                "the kind is %d, but the pointers make it %d", kind, actual);
    SIM_REQUIRE(settings.release >= CANN_9_1 || (task.dst | task.src) % 64 == 0, ERR_UNALIGNED,
                "%p and %p must both be 64-byte aligned", dst, src);
    if (to.kind != MEMORY_PAGEABLE && from.kind != MEMORY_PAGEABLE)
        return task_submit(stream, task);
    if (stream->capture)
        return capture_forbid(stream->context, ERR_RT_PARAM, "a copy with pageable memory");
    SIM_TRY(stream_synchronize(stream, NULL, -1));
    return copy_run(&task);
}

aclError aclrtMemset(void *dst, size_t dstMax, int32_t value, size_t n) {
    SIM_ENTER();
    SIM_TRY(check_sizes(dst, dstMax, n));
    SIM_TRY(capture_forbid_unsafe());
    return copy_run(&(Task){.kind = TASK_FILL, .dst = (uintptr_t)dst, .size = n, .value = value});
}

aclError aclrtMemsetAsync(void *dst, size_t dstMax, int32_t value, size_t n, aclrtStream handle) {
    SIM_ENTER();
    SIM_TRY(check_sizes(dst, dstMax, n));
    Stream *stream;
    Memory to;
    SIM_TRY(stream_find(handle, &stream));
    SIM_TRY(memory_find((uintptr_t)dst, n, &to));
    SIM_REQUIRE(to.kind != MEMORY_PAGEABLE, ERR_RT_PARAM, "%p is not memory that CANN allocated", dst);
    return task_submit(stream, (Task){.kind = TASK_FILL, .dst = (uintptr_t)dst, .size = n, .value = value});
}
