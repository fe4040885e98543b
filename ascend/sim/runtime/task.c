// Queued work. Nothing runs until a synchronisation needs it, and then no more than it needs.
#include <stdio.h>

#include "runtime.h"

void task_append(TaskList *list, Task *task) {
    list->items = grow(list->items, list->count, &list->capacity, sizeof *list->items);
    list->items[list->count++] = task;
}

void task_free(Task *task) {
    if (task->event)
        event_release(task->event);
    free(task->kernel);
    free(task);
}

static Graph *graph_used_by(const Task *task) { return task->target ? task->target->graph : task->graph; }

void task_enqueue(Stream *stream, Task *task) {
    if (graph_used_by(task))
        graph_used_by(task)->in_use++;
    task_append(&stream->queue, task);
}

static void dequeue(Stream *stream) {
    Task *task = stream->queue.items[stream->next++];
    if (stream->next == stream->queue.count)
        stream->next = stream->queue.count = 0;
    if (graph_used_by(task))
        graph_used_by(task)->in_use--;
    if (!task->graph)
        task_free(task);
}

aclError task_submit(Stream *stream, Task task) {
    aclError code = stream->updating ? update_admit(stream, &task) : capture_admit(stream, task.kind);
    if (code != ACL_OK) {
        free(task.kernel);
        return code;
    }
    Task *kept = sim_alloc(sizeof task);
    *kept = task;
    kept->graph = stream->capture;
    kept->queued_at = timeline_now();
    if (kept->event)
        kept->event->references++;
    if (kept->graph)
        task_append(&kept->graph->tasks, kept);
    else
        task_enqueue(stream, kept);
    return ACL_OK;
}

// CANN loads a kernel at its first launch, and does not say that a capture is a safe place for that.
static void note_launch(const Stream *stream, const SimKernel *kernel) {
    uint64_t bit = kernel->shape >> (64 - SHAPE_BITS);
    uint8_t *launched = &devices[stream->context->device].launched[bit / 8], mask = (uint8_t)(1 << bit % 8);
    if (stream->capture)
        totals[TOTAL_COLD_CAPTURES] += !(*launched & mask);
    else if (!stream->updating)
        *launched |= mask;
}

aclError sim_launch(SimKernel *kernel, aclrtStream handle) {
    Stream *stream;
    aclError code = count_or_inject(FAULT_LAUNCH);
    if (code == ACL_OK && stream_find(handle, &stream) != ACL_OK)
        code = ERR_RUNTIME;
    if (code != ACL_OK) {
        free(kernel);
        return code;
    }
    note_launch(stream, kernel);
    code = task_submit(stream, (Task){.kind = TASK_KERNEL, .kernel = kernel});
    SIM_REQUIRE(code == ACL_OK, ERR_RUNTIME, "runtime error %d: %s", code, sim_error_text());
    return ACL_OK;
}

static void complete_record(const Task *task) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    task->event->ms = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
    task->event->signalled = true;
    if (task->ticket > task->event->completed)
        task->event->completed = task->ticket;
}

static aclError run(Task *task, int device) {
    SIM_REQUIRE(!task->graph || !task->event || !task->event->destroyed, ERR_RT_PARAM, "its event was destroyed");
    switch (task->kind) {
    case TASK_KERNEL: return task->kernel->run(task->kernel, device);
    case TASK_COPY:
    case TASK_FILL: return copy_run(task);
    case TASK_RECORD: complete_record(task); break;
    case TASK_RESET: task->event->signalled = false; break;
    case TASK_UPDATE:
        free(task->target->kernel);
        task->target->kernel = task->kernel;
        task->kernel = NULL;
        break;
    case TASK_WAIT: break;
    }
    return ACL_OK;
}

// Keeps a stream's first fault for its next synchronisation.
static void note_fault(Stream *stream, const Task *task) {
    stream->stopped = stream->stop_on_failure;
    if (stream->fault == ACL_OK) {
        stream->fault = task->graph ? ERR_GRAPH_FAULT : task->kernel ? task->kernel->fault : ERR_DMA_FAULT;
        snprintf(stream->fault_text, sizeof stream->fault_text, "%s failed: %s",
                 task->kernel ? task->kernel->name : "a queued task", sim_error_text());
    }
    error_clear();
}

static bool records(const Task *task, const Event *event) { return task->kind == TASK_RECORD && task->event == event; }

static bool will_record(const Stream *stream, const Event *event) {
    for (size_t i = stream->next; i < stream->queue.count; i++)
        if (records(stream->queue.items[i], event))
            return true;
    return false;
}

static bool wait_over(const Task *wait) {
    const Event *event = wait->event;
    if (event->flags == EVENT_EXTERNAL)
        return event->signalled || (wait->graph && event->destroyed);
    return event->completed >= wait->ticket;
}

// Advances the streams that will record the event until the wait is over.
static bool satisfy(const Task *wait) {
    size_t cursor = 0;
    for (Stream *other; !wait_over(wait) && (other = object_next(SIM_STREAM, &cursor));)
        while (!wait_over(wait) && !other->running && will_record(other, wait->event))
            if (!tasks_run(other, wait->event))
                break;
    return wait_over(wait);
}

static bool may_run(const Task *task) {
    if (task->kind == TASK_WAIT)
        return satisfy(task);
    return task->kind != TASK_KERNEL || !task->kernel->ready || task->kernel->ready(task->kernel);
}

bool tasks_run(Stream *stream, const Event *until) {
    bool blocked = false;
    stream->running = true;
    for (bool reached = false; !reached && stream->queue.count > 0;) {
        Task *task = stream->queue.items[stream->next];
        if ((blocked = !stream->stopped && !may_run(task)))
            break;
        // A stopped stream still completes its records, so that waiters reach the fault.
        if ((!stream->stopped || task->kind == TASK_RECORD) && run(task, stream->context->device) != ACL_OK)
            note_fault(stream, task);
        if (timeline_advance(stream, task) != ACL_OK)
            note_fault(stream, task);
        reached = records(task, until);
        dequeue(stream);
    }
    stream->running = false;
    return !blocked;
}

void tasks_drop(Stream *stream) {
    stream->stopped = true;
    tasks_run(stream, NULL);
}
