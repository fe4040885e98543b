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

static aclError stream_create(aclrtStream *stream, bool polls) {
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_REQUIRE(stream, ERR_PARAM, "stream is NULL");
    SIM_TRY(stream_reserve(context->device));
    Stream *made = stream_new(context);
    made->polls = polls;
    *stream = made->handle;
    return ACL_OK;
}

aclError aclrtCreateStream(aclrtStream *stream) {
    SIM_ENTER();
    return stream_create(stream, false);
}

// The flags change only how soon a card launches and wakes.
aclError aclrtCreateStreamWithConfig(aclrtStream *stream, uint32_t priority, uint32_t flags) {
    SIM_ENTER();
    SIM_REQUIRE(!sim_lacks("", __func__), ERR_UNSUPPORTED, "this release has no stream flags");
    SIM_REQUIRE(priority == 0 && !(flags & ~(uint32_t)(STREAM_FAST_LAUNCH | STREAM_FAST_SYNC)), ERR_RT_PARAM,
                "only priority 0 and the two flags for speed are simulated");
    return stream_create(stream, flags & STREAM_FAST_SYNC);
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

bool sim_capturing(aclrtStream handle) {
    const Stream *stream = sim_handle_get(SIM_STREAM, handle);
    return stream && stream->capture;
}

aclError aclrtStreamAbort(aclrtStream handle) {
    SIM_ENTER();
    Stream *stream;
    SIM_REQUIRE(handle, ERR_PARAM, "the default stream cannot be aborted");
    SIM_TRY(stream_find(handle, &stream));
    // On a card a replay runs on its graph's own streams, which cannot be aborted.
    for (size_t i = stream->next; i < stream->queue.count; i++)
        if (stream->queue.items[i]->graph)
            devices[stream->context->device].stray_replay = true;
    bool stopped = stream->stopped;
    tasks_drop(stream);
    stream->stopped = stopped;
    stream->aborts++;
    return ACL_OK;
}

static aclError begin_sync(Context *context) {
    SIM_TRY(capture_forbid(context, ERR_CAPTURING, "a synchronisation"));
    aclError injected = count_or_inject(FAULT_SYNC);
    if (injected != ACL_OK)
        devices[context->device].fault = injected;
    return ACL_OK;
}

// Runs the stream, and lets other threads in whenever it is blocked. Without a timeout, each task has its own patience.
static aclError drain(Stream *stream, const Event *until, int32_t timeout_ms) {
    const void *handle = stream->handle;
    uint64_t aborts = stream->aborts;
    struct timespec deadline = sim_deadline(sim_max(timeout_ms, 0));
    for (size_t blocked_at = SIZE_MAX; !tasks_run(stream, until);) {
        const SimKernel *collective = stream->queue.items[stream->next]->kernel;
        if (timeout_ms < 0 && stream->next != blocked_at)
            deadline = sim_deadline(collective ? (int64_t)settings.collective_seconds * 1000 : DEADLOCK_MS);
        blocked_at = stream->next;
        if (!sim_yield(&deadline))
            return collective ? sim_fail(timeout_ms < 0 ? ERR_COLLECTIVE : ERR_SYNC_TIMEOUT,
                                         "a collective waits for another rank")
                              : sim_fail(ERR_SYNC_TIMEOUT, "the stream waits for an event that nothing records");
        SIM_REQUIRE(sim_handle_live(handle), ERR_STREAM_CONTEXT, "the stream was destroyed meanwhile");
        SIM_REQUIRE(stream->aborts == aborts, ERR_ABORTED, "the stream was aborted");
    }
    return ACL_OK;
}

static aclError finish(Stream *stream, const Event *until, int32_t timeout_ms) {
    int device = stream->context->device;
    if (devices[device].fault) {
        tasks_drop(stream);
        return sim_fail(devices[device].fault, "device %d has a fault injected by BELAY_SIM_FAULT", device);
    }
    SIM_TRY(drain(stream, until, timeout_ms));
    aclError fault = stream->fault;
    if (!stream->stopped)
        stream->fault = ACL_OK;
    SIM_REQUIRE(!fault, fault, "%s", stream->fault_text);
    timeline_wait(stream);
    return ACL_OK;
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
