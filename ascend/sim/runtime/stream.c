// Streams and their synchronisation.
#include <inttypes.h>

#include "runtime.h"

// How long a synchronisation without a timeout waits for another thread to record an event. A card would hang.
enum { DEADLOCK_MS = 5000 };

Stream *stream_new(Context *context) {
    Stream *stream = sim_alloc(sizeof *stream);
    stream->handle = sim_handle_new(SIM_STREAM, stream);
    stream->context = context;
    return stream;
}

static void stream_free(Stream *stream) {
    if (stream != stream->context->default_stream)
        devices[stream->context->device].streams--;
    tasks_drop(stream);
    free(stream->queue.items);
    free(sim_handle_take(stream->handle));
}

void streams_reclaim(const Context *context) {
    size_t cursor = 0;
    for (Stream *stream; (stream = object_next(SIM_STREAM, &cursor));) {
        if (stream->context == context && stream != context->default_stream) {
            leak_note("streams");
            stream_free(stream);
        }
    }
    stream_free(context->default_stream);
}

aclError stream_find(aclrtStream handle, Stream **stream) {
    Context *context;
    SIM_TRY(context_current(&context));
    *stream = handle ? sim_handle_get(SIM_STREAM, handle) : context->default_stream;
    SIM_REQUIRE(*stream, ERR_STREAM_CONTEXT, "%p is no live stream", handle);
    SIM_REQUIRE((*stream)->context == context, ERR_STREAM_CONTEXT, "the stream belongs to another context");
    return handle ? ACL_OK : capture_forbid(context, ERR_DEFAULT_STREAM, "the default stream");
}

aclError stream_reserve(int device) {
    SIM_REQUIRE(devices[device].streams < settings.streams, ERR_OUT_OF_STREAMS,
                "streams and graphs hold all %" PRIu64 " streams of device %d", settings.streams, device);
    devices[device].streams++;
    return ACL_OK;
}

aclError aclrtCreateStream(aclrtStream *stream) {
    SIM_ENTER();
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_REQUIRE(stream, ERR_PARAM, "stream is NULL");
    SIM_TRY(stream_reserve(context->device));
    *stream = stream_new(context)->handle;
    return ACL_OK;
}

aclError aclrtDestroyStream(aclrtStream handle) {
    SIM_ENTER();
    Stream *stream;
    SIM_REQUIRE(handle, ERR_PARAM, "the default stream cannot be destroyed");
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(!stream->capture, ERR_CAPTURING, "the stream is capturing");
    SIM_REQUIRE(!stream->updating, ERR_TASK_GROUP, "the stream is updating a task group");
    SIM_REQUIRE(stream->queue.count == 0 || devices[stream->context->device].fault, ERR_RT_PARAM,
                "the stream still has %zu tasks; synchronise it first", stream->queue.count - stream->next);
    stream_free(stream);
    return ACL_OK;
}

aclError aclrtSetStreamFailureMode(aclrtStream handle, uint64_t mode) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(mode <= 1, ERR_RT_PARAM, "there is no failure mode %" PRIu64, mode);
    SIM_REQUIRE(!stream->mode_set, ERR_RT_PARAM, "a stream's failure mode can be set only once");
    stream->mode_set = true;
    stream->stop_on_failure = mode;
    return ACL_OK;
}

static struct timespec deadline_after(int64_t ms) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    int64_t ns = t.tv_nsec + ms * 1000000;
    return (struct timespec){t.tv_sec + ns / 1000000000, ns % 1000000000};
}

static aclError begin_sync(Context *context) {
    SIM_TRY(capture_forbid(context, ERR_CAPTURING, "a synchronisation"));
    aclError injected = count_or_inject(FAULT_SYNC);
    if (injected != ACL_OK)
        devices[context->device].fault = injected;
    return ACL_OK;
}

static aclError finish(Stream *stream, const Event *until, int32_t timeout_ms) {
    const void *handle = stream->handle;
    int device = stream->context->device;
    if (devices[device].fault) {
        tasks_drop(stream);
        return sim_fail(devices[device].fault, "device %d has a fault injected by BELAY_SIM_FAULT", device);
    }
    struct timespec deadline = deadline_after(timeout_ms < 0 ? DEADLOCK_MS : timeout_ms);
    while (!tasks_run(stream, until)) {
        SIM_REQUIRE(yield_until(&deadline), ERR_SYNC_TIMEOUT, "the stream waits for an event that nothing records");
        SIM_REQUIRE(sim_handle_live(handle), ERR_STREAM_CONTEXT, "the stream was destroyed meanwhile");
    }
    aclError fault = stream->fault;
    if (!stream->stopped)
        stream->fault = ACL_OK;
    return fault ? sim_fail(fault, "%s", stream->fault_text) : ACL_OK;
}

aclError stream_synchronize(Stream *stream, const Event *until, int32_t timeout_ms) {
    SIM_TRY(begin_sync(stream->context));
    return finish(stream, until, timeout_ms);
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    return stream_synchronize(stream, NULL, -1);
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t ms) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(ms >= -1, ERR_RT_PARAM, "the timeout is %d ms; use -1 for none", ms);
    return stream_synchronize(stream, NULL, ms);
}

aclError aclrtSynchronizeDevice(void) {
    SIM_ENTER();
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_TRY(begin_sync(context));
    aclError last = ACL_OK;
    size_t cursor = 0;
    for (Stream *stream; (stream = object_next(SIM_STREAM, &cursor));) {
        aclError code = stream->context == context ? finish(stream, NULL, -1) : ACL_OK;
        last = code ? code : last;
    }
    return last;
}
