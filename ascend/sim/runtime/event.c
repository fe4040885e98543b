// Events. In a capture, an external event's calls become tasks; any other's only link streams.
#include "runtime.h"

enum { ORDINARY_FLAGS = EVENT_SYNC | EVENT_PROGRESS | EVENT_TIME_LINE };

static aclError create(aclrtEvent *handle, uint32_t flags, bool with_flag) {
    Context *context;
    SIM_TRY(context_current(&context));
    SIM_REQUIRE(handle, ERR_PARAM, "event is NULL");
    SIM_REQUIRE((flags && !(flags & ~ORDINARY_FLAGS)) || (with_flag && flags == EVENT_EXTERNAL), ERR_RT_PARAM,
                "this call cannot make an event with flags %#x", flags);
    Event *event = sim_alloc(sizeof *event);
    *event = (Event){.context = context, .flags = flags, .references = 1};
    event->resettable = with_flag && flags & (EVENT_SYNC | EVENT_EXTERNAL);
    *handle = sim_handle_new(SIM_EVENT, event);
    return ACL_OK;
}

aclError aclrtCreateEvent(aclrtEvent *event) {
    SIM_ENTER();
    return create(event, ORDINARY_FLAGS, false);
}

aclError aclrtCreateEventWithFlag(aclrtEvent *event, uint32_t flags) {
    SIM_ENTER();
    return create(event, flags, true);
}

aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flags) {
    SIM_ENTER();
    return create(event, flags, false);
}

void event_release(Event *event) {
    if (--event->references == 0)
        free(event);
}

static void destroy(aclrtEvent handle) {
    Event *event = sim_handle_take(handle);
    event->destroyed = true;
    event_release(event);
}

void events_reclaim(const Context *context) {
    size_t cursor = 0;
    for (void *handle; (handle = handle_next(SIM_EVENT, &cursor));) {
        const Event *event = sim_handle_get(SIM_EVENT, handle);
        if (event->context == context) {
            leak_note("events");
            destroy(handle);
        }
    }
}

static aclError find(aclrtEvent handle, Event **event) {
    SIM_TRY(sim_require_context());
    *event = sim_handle_get(SIM_EVENT, handle);
    SIM_REQUIRE(*event, ERR_RT_PARAM, "%p is no live event", handle);
    return ACL_OK;
}

aclError aclrtDestroyEvent(aclrtEvent handle) {
    SIM_ENTER();
    Event *event;
    SIM_TRY(find(handle, &event));
    destroy(handle);
    return ACL_OK;
}

aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream_handle) {
    SIM_ENTER();
    Event *event;
    Stream *stream;
    SIM_TRY(find(handle, &event));
    SIM_TRY(stream_find(stream_handle, &stream));
    if (stream->capture && event->flags == EVENT_EXTERNAL)
        return task_submit(stream, (Task){.kind = TASK_RECORD, .event = event});
    if (stream->capture) {
        SIM_TRY(capture_admit(stream, TASK_RECORD));
        event->capture = stream->capture->handle;
        event->capture_step = stream->capture_step;
    } else {
        SIM_TRY(task_submit(stream, (Task){.kind = TASK_RECORD, .event = event, .ticket = event->recorded + 1}));
        event->recorded++;
        event->polled = false;
        event->capture = NULL;
    }
    event->stream = stream->handle;
    return ACL_OK;
}

aclError aclrtResetEvent(aclrtEvent handle, aclrtStream stream_handle) {
    SIM_ENTER();
    Event *event;
    Stream *stream;
    SIM_TRY(find(handle, &event));
    SIM_TRY(stream_find(stream_handle, &stream));
    SIM_REQUIRE(event->resettable, ERR_UNSUPPORTED,
                "only a SYNC or EXTERNAL event from aclrtCreateEventWithFlag can be reset");
    return task_submit(stream, (Task){.kind = TASK_RESET, .event = event});
}

// Draws the stream into the event's capture. The order of capture already puts its tasks after the record.
static aclError wait_in_capture(Stream *stream, const Event *event) {
    Graph *graph = sim_handle_get(SIM_GRAPH, event->capture);
    SIM_REQUIRE(graph && graph->origin, ERR_EVENT_CAPTURED, "the event was recorded in a capture that has ended");
    SIM_REQUIRE(graph->context == stream->context, ERR_STREAM_CONTEXT, "the capture is in another context");
    SIM_REQUIRE(!stream->updating, ERR_TASK_GROUP, "the stream is updating a task group");
    SIM_REQUIRE(!stream->capture || stream->capture == graph, ERR_CAPTURE_CONFLICT,
                "the stream and the event are in different captures");
    stream->capture = graph;
    stream->joined = NULL;
    SIM_TRY(capture_admit(stream, TASK_WAIT));
    Stream *recorder = sim_handle_get(SIM_STREAM, event->stream);
    if (recorder != stream && recorder->capture_step == event->capture_step)
        recorder->joined = stream;
    return ACL_OK;
}

aclError aclrtStreamWaitEvent(aclrtStream stream_handle, aclrtEvent handle) {
    SIM_ENTER();
    Event *event;
    Stream *stream;
    SIM_TRY(find(handle, &event));
    SIM_TRY(stream_find(stream_handle, &stream));
    SIM_REQUIRE(event->flags & (EVENT_SYNC | EVENT_EXTERNAL), ERR_UNSUPPORTED,
                "a stream can wait only for a SYNC or EXTERNAL event");
    if (event->capture)
        return wait_in_capture(stream, event);
    if (stream->capture && event->flags != EVENT_EXTERNAL)
        return capture_forbid(stream->context, ERR_CAPTURE_DEPENDENCY, "a wait for an event recorded outside");
    return task_submit(stream, (Task){.kind = TASK_WAIT, .event = event, .ticket = event->recorded});
}

static aclError find_for_host(aclrtEvent handle, Event **event) {
    SIM_TRY(find(handle, event));
    SIM_TRY(capture_forbid((*event)->context, ERR_EVENT_CAPTURED, "asking after an event"));
    SIM_REQUIRE(!(*event)->capture, ERR_EVENT_CAPTURED, "the event was last recorded in a capture");
    return ACL_OK;
}

// Returns the stream that has yet to run the event's last record, or NULL.
static Stream *pending_on(const Event *event) {
    return event->completed < event->recorded ? sim_handle_get(SIM_STREAM, event->stream) : NULL;
}

aclError aclrtSynchronizeEvent(aclrtEvent handle) {
    SIM_ENTER();
    Event *event;
    SIM_TRY(find_for_host(handle, &event));
    while (pending_on(event)) {
        SIM_TRY(stream_synchronize(pending_on(event), event, -1));
        SIM_TRY(find(handle, &event));
    }
    return ACL_OK;
}

// The first query finds the work not done; later ones let it run, so that polling ends.
aclError aclrtQueryEventStatus(aclrtEvent handle, aclrtEventRecordedStatus *status) {
    SIM_ENTER();
    Event *event;
    SIM_TRY(find_for_host(handle, &event));
    SIM_REQUIRE(status, ERR_PARAM, "status is NULL");
    if (event->polled && pending_on(event))
        tasks_run(pending_on(event), event);
    event->polled = true;
    *status = pending_on(event) ? EVENT_NOT_READY : EVENT_COMPLETE;
    return ACL_OK;
}

static bool timed(const Event *event) {
    return event->flags & EVENT_TIME_LINE && event->recorded > 0 && event->completed == event->recorded;
}

aclError aclrtEventElapsedTime(float *ms, aclrtEvent start_handle, aclrtEvent end_handle) {
    SIM_ENTER();
    Event *start, *end;
    SIM_TRY(find_for_host(start_handle, &start));
    SIM_TRY(find_for_host(end_handle, &end));
    SIM_REQUIRE(ms, ERR_PARAM, "ms is NULL");
    SIM_REQUIRE(timed(start) && timed(end), ERR_NO_TIMESTAMP, "both events must have TIME_LINE and be complete");
    *ms = (float)(end->ms - start->ms);
    return ACL_OK;
}
