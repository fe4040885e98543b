// Task groups. An update is itself queued work: it takes effect when its stream reaches it.
#include "runtime.h"

aclError aclmdlRICaptureTaskGrpBegin(aclrtStream handle) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    Graph *graph = stream->capture;
    SIM_REQUIRE(graph, ERR_NOT_CAPTURING, "the stream is not capturing");
    SIM_REQUIRE(!graph->grouping, ERR_TASK_GROUP, "a task group is already open");
    graph->grouping = stream;
    graph->group_first = graph->tasks.count;
    return ACL_OK;
}

aclError aclmdlRICaptureTaskGrpEnd(aclrtStream handle, aclrtTaskGrp *result) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(result, ERR_PARAM, "the result pointer is NULL");
    Graph *graph = stream->capture;
    SIM_REQUIRE(graph, ERR_NOT_CAPTURING, "the stream is not capturing");
    SIM_REQUIRE(graph->grouping == stream, ERR_TASK_GROUP, "the stream has no open task group");
    graph->grouping = NULL;
    TaskGroup *group = sim_alloc(sizeof *group);
    *group = (TaskGroup){.graph = graph, .first = graph->group_first, .count = graph->tasks.count - graph->group_first};
    *result = group->handle = sim_handle_new(SIM_TASK_GROUP, group);
    return ACL_OK;
}

aclError aclmdlRICaptureTaskUpdateBegin(aclrtStream handle, aclrtTaskGrp group_handle) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    SIM_REQUIRE(!settings.no_update, ERR_UNSUPPORTED, "this driver cannot update tasks; it needs 25.0.RC1 or later");
    TaskGroup *group = sim_handle_get(SIM_TASK_GROUP, group_handle);
    SIM_REQUIRE(group, ERR_RT_PARAM, "%p is no live task group", group_handle);
    SIM_REQUIRE(!stream->capture, ERR_CAPTURING, "a capturing stream cannot update tasks");
    SIM_REQUIRE(group->graph->context == stream->context, ERR_GRAPH_CONTEXT, "the graph belongs to another context");
    SIM_REQUIRE(!group->graph->origin, ERR_GRAPH_CAPTURING, "the graph is still being captured");
    SIM_REQUIRE(!stream->updating && !group->updating, ERR_TASK_GROUP, "the stream or the group is in an update");
    stream->updating = group;
    stream->updated = 0;
    group->updating = true;
    group->graph->in_use++;
    return ACL_OK;
}

aclError update_admit(Stream *stream, Task *task) {
    const TaskGroup *group = stream->updating;
    SIM_REQUIRE(task->kind == TASK_KERNEL, ERR_TASK_GROUP, "an update holds only operator launches");
    SIM_REQUIRE(stream->updated < group->count, ERR_TASK_GROUP, "the group has only %zu tasks", group->count);
    Task *target = group->graph->tasks.items[group->first + stream->updated];
    SIM_REQUIRE(strcmp(target->kernel->name, task->kernel->name) == 0, ERR_TASK_GROUP, "%s cannot replace %s",
                task->kernel->name, target->kernel->name);
    task->kind = TASK_UPDATE;
    task->target = target;
    stream->updated++;
    return ACL_OK;
}

aclError aclmdlRICaptureTaskUpdateEnd(aclrtStream handle) {
    SIM_ENTER();
    Stream *stream;
    SIM_TRY(stream_find(handle, &stream));
    TaskGroup *group = stream->updating;
    SIM_REQUIRE(group, ERR_TASK_GROUP, "the stream is not updating a task group");
    stream->updating = NULL;
    group->updating = false;
    group->graph->in_use--;
    SIM_REQUIRE(stream->updated == group->count, ERR_TASK_GROUP, "%zu of the group's %zu tasks were updated",
                stream->updated, group->count);
    return ACL_OK;
}
