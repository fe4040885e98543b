// Graph capture and replay. A graph is its tasks in the order of capture, whichever stream they came from.
#include "runtime.h"

static _Thread_local aclmdlRICaptureMode thread_mode = CAPTURE_GLOBAL;
static int captures; // in progress, in all contexts

aclError capture_forbid(Context *context, aclError code, const char *what) {
    if (context->captures == 0)
        return ACL_OK;
    size_t cursor = 0;
    for (Graph *graph; (graph = object_next(SIM_GRAPH, &cursor));)
        graph->invalidated |= graph->origin && graph->context == context;
    return sim_fail(code, "%s is illegal during a capture", what);
}

static bool bars_this_thread(const Graph *graph) {
    if (!graph->origin || graph->mode == CAPTURE_RELAXED || thread_mode == CAPTURE_RELAXED)
        return false;
    return pthread_equal(graph->thread, pthread_self()) ||
           (graph->mode == CAPTURE_GLOBAL && thread_mode == CAPTURE_GLOBAL);
}

aclError capture_forbid_unsafe(void) {
    size_t cursor = 0;
    for (Graph *graph; captures > 0 && (graph = object_next(SIM_GRAPH, &cursor));)
        if (bars_this_thread(graph))
            return capture_forbid(graph->context, ERR_CAPTURE_MODE, "an immediate copy or fill, unless RELAXED,");
    return ACL_OK;
}

aclError capture_admit(Stream *stream, TaskKind kind) {
    const Graph *graph = stream->capture;
    if (!graph)
        return ACL_OK;
    SIM_REQUIRE(!graph->invalidated, ERR_INVALIDATED, "an earlier error invalidated the capture");
    SIM_REQUIRE(!graph->grouping || (graph->grouping == stream && kind == TASK_KERNEL), ERR_TASK_GROUP,
                "while a task group is open, only its stream may capture, and only operator launches");
    // A record adds no work that the origin would have to wait for.
    if (kind != TASK_RECORD) {
        stream->capture_step++;
        stream->joined = NULL;
    }
    return ACL_OK;
}

static void graph_free(Graph *graph) {
    size_t cursor = 0;
    for (TaskGroup *group; (group = object_next(SIM_TASK_GROUP, &cursor));)
        if (group->graph == graph)
            free(sim_handle_take(group->handle));
    for (size_t i = 0; i < graph->tasks.count; i++)
        task_free(graph->tasks.items[i]);
    free(graph->tasks.items);
    devices[graph->context->device].streams--;
    free(sim_handle_take(graph->handle));
}

void graphs_reclaim(const Context *context) {
    captures -= context->captures;
    size_t cursor = 0;
    for (Graph *graph; (graph = object_next(SIM_GRAPH, &cursor));) {
        if (graph->context == context) {
            leak_note("graphs");
            graph_free(graph);
        }
    }
}

aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode mode) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(!settings.no_capture, ERR_UNSUPPORTED, "this driver cannot capture graphs");
    SIM_REQUIRE(handle, ERR_DEFAULT_STREAM, "the default stream cannot capture");
    SIM_REQUIRE(mode <= CAPTURE_RELAXED, ERR_RT_PARAM, "there is no capture mode %d", mode);
    SIM_REQUIRE(!stream->capture, ERR_CAPTURING, "the stream is already capturing");
    SIM_REQUIRE(!stream->updating, ERR_TASK_GROUP, "the stream is updating a task group");
    SIM_TRY(stream_reserve(stream->context->device));
    Graph *graph = sim_alloc(sizeof *graph);
    *graph = (Graph){.context = stream->context, .origin = stream, .mode = mode, .thread = pthread_self()};
    graph->handle = sim_handle_new(SIM_GRAPH, graph);
    stream->capture = graph;
    stream->context->captures++;
    captures++;
    return ACL_OK;
}

// Takes every stream out of the capture, and says whether the origin had waited for them all.
static bool end_capture(Graph *graph) {
    bool joined = true;
    size_t cursor = 0;
    for (Stream *stream; (stream = object_next(SIM_STREAM, &cursor));) {
        if (stream->capture != graph)
            continue;
        const Stream *last = stream;
        while (last && last != graph->origin)
            last = last->joined;
        joined &= last != NULL;
        stream->capture = NULL;
    }
    graph->origin = NULL;
    graph->context->captures--;
    captures--;
    return joined;
}

static aclError judge_capture(const Graph *graph, bool joined) {
    SIM_REQUIRE(!graph->invalidated, ERR_INVALIDATED, "an earlier error invalidated the capture");
    SIM_REQUIRE(!graph->grouping, ERR_TASK_GROUP, "a task group is still open");
    SIM_REQUIRE(joined, ERR_UNJOINED, "a side stream has work that the capturing stream did not wait for");
    return ACL_OK;
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI *result) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(result, ERR_PARAM, "the result pointer is NULL");
    Graph *graph = stream->capture;
    SIM_REQUIRE(graph, ERR_NOT_CAPTURING, "the stream is not capturing");
    SIM_REQUIRE(graph->origin == stream, ERR_CAPTURE_UNMATCHED, "the capture began on another stream");
    SIM_REQUIRE(graph->mode == CAPTURE_RELAXED || pthread_equal(graph->thread, pthread_self()), ERR_WRONG_THREAD,
                "the capture began on another thread");
    aclError code = judge_capture(graph, end_capture(graph));
    *result = code == ACL_OK ? graph->handle : NULL;
    if (code != ACL_OK)
        graph_free(graph);
    return code;
}

aclError aclmdlRICaptureGetInfo(aclrtStream handle, aclmdlRICaptureStatus *status, aclmdlRI *result) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    const Graph *graph = stream->capture;
    if (status)
        *status = !graph ? CAPTURE_NONE : graph->invalidated ? CAPTURE_INVALIDATED : CAPTURE_ACTIVE;
    if (result)
        *result = graph ? graph->handle : NULL;
    return ACL_OK;
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode *mode) {
    SIM_ENTER();
    SIM_REQUIRE(mode && *mode <= CAPTURE_RELAXED, ERR_RT_PARAM, "the mode is NULL or unknown");
    aclmdlRICaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return ACL_OK;
}

static aclError find_finished(aclmdlRI handle, Graph **graph) {
    Context *context;
    SIM_TRY(context_current(&context));
    *graph = sim_handle_get(SIM_GRAPH, handle);
    SIM_REQUIRE(*graph, ERR_RT_PARAM, "%p is no live graph", handle);
    SIM_REQUIRE((*graph)->context == context, ERR_GRAPH_CONTEXT, "the graph belongs to another context");
    SIM_REQUIRE(!(*graph)->origin, ERR_GRAPH_CAPTURING, "the graph is still being captured");
    return ACL_OK;
}

aclError aclmdlRIExecuteAsync(aclmdlRI handle, aclrtStream stream_handle) {
    SIM_ENTER();
    Graph *graph;
    Stream *stream;
    SIM_TRY(find_finished(handle, &graph));
    SIM_TRY(stream_find(stream_handle, &stream));
    SIM_REQUIRE(!stream->capture, ERR_CAPTURING, "a replay cannot be captured");
    SIM_REQUIRE(!stream->updating, ERR_TASK_GROUP, "the stream is updating a task group");
    for (size_t i = 0; i < graph->tasks.count; i++)
        task_enqueue(stream, graph->tasks.items[i]);
    graph->replayed_at = timeline_now();
    totals[TOTAL_REPLAYS]++;
    return ACL_OK;
}

aclError require_no_stray_replay(const Context *context) {
    SIM_REQUIRE(!devices[context->device].stray_replay, ERR_GRAPH_RUNNING,
                "an abort does not stop a replay, which may still use the device's graphs and memory");
    return ACL_OK;
}

aclError aclmdlRIDestroy(aclmdlRI handle) {
    SIM_ENTER();
    Graph *graph;
    SIM_TRY(find_finished(handle, &graph));
    SIM_TRY(require_no_stray_replay(graph->context));
    size_t cursor = 0;
    for (Stream *stream; devices[graph->context->device].fault && (stream = object_next(SIM_STREAM, &cursor));)
        if (stream->context == graph->context)
            tasks_drop(stream);
    SIM_REQUIRE(graph->in_use == 0, ERR_GRAPH_RUNNING, "a replay or update of the graph is not done; synchronise");
    graph_free(graph);
    return ACL_OK;
}
