// The time that a stream's work would take if each replay lasted BELAY_SIM_REPLAY_US, and nothing else took any.
// Tasks still run only at a synchronisation. Each then moves its stream's clock on from the time that it was queued.
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "runtime.h"

static aclError log_idle(int device, int64_t ns) {
    FILE *log = fopen(settings.idle_log, "ae");
    SIM_REQUIRE(log, ERR_FILE, "BELAY_SIM_IDLE_LOG: %s", strerror(errno));
    fprintf(log, "%d %" PRId64 "\n", device, ns);
    SIM_REQUIRE(fclose(log) == 0, ERR_FILE, "BELAY_SIM_IDLE_LOG: %s", strerror(errno));
    return ACL_OK;
}

int64_t timeline_now(void) { return settings.replay_us ? clock_ns() : 0; }

aclError timeline_advance(Stream *stream, const Task *task) {
    if (!settings.replay_us)
        return ACL_OK;
    Timeline *t = &stream->timeline;
    t->clock = sim_max(t->clock, task->graph ? task->graph->replayed_at : task->queued_at);
    if (task->kind == TASK_WAIT)
        t->clock = sim_max(t->clock, task->event->reached_at);
    if (task->kind == TASK_RECORD)
        task->event->reached_at = t->clock;
    if (!task->graph)
        return ACL_OK;
    // The tasks share the delay, so a replay stalls where an update comes late.
    int64_t delay = (int64_t)settings.replay_us * 1000, tasks = (int64_t)task->graph->tasks.count;
    t->clock += delay * (t->tasks_done + 1) / tasks - delay * t->tasks_done / tasks;
    if (++t->tasks_done < tasks)
        return ACL_OK;
    int64_t previous = t->replay_ended;
    t->tasks_done = 0;
    t->replay_ended = t->clock;
    return previous && *settings.idle_log ? log_idle(stream->context->device, t->clock - delay - previous) : ACL_OK;
}

void timeline_wait(const Stream *stream) {
    if (settings.replay_us)
        wait_until(stream->timeline.clock, stream->polls);
}
