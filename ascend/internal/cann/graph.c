//go:build linux && cgo

#include "binding.h"

aclError cann_create_update_stream(cann_stream *s) {
  return cann_new_handle(s->api, &s->update_handle);
}

aclError cann_synchronize_update_stream(const cann_stream *s) {
  return s->update_handle ? s->api->aclrtSynchronizeStream(s->update_handle) : 0;
}

aclError cann_destroy_update_stream(const cann_stream *s) {
  return s->update_handle ? s->api->aclrtDestroyStream(s->update_handle) : 0;
}

// The other modes bar immediate copies, which CANN may make itself to load a
// kernel at its first launch.
aclError cann_capture_begin(const cann_stream *s) {
  return s->api->aclmdlRICaptureBegin(s->handle, ACL_MODEL_RI_CAPTURE_MODE_RELAXED);
}

aclError cann_capture_end(const cann_stream *s, cann_handle *graph) {
  aclmdlRI made = NULL;
  aclError status = s->api->aclmdlRICaptureEnd(s->handle, &made);
  *graph = (cann_handle)made;
  return status;
}

aclError cann_replay(const cann_stream *s, cann_handle graph) {
  return s->api->aclmdlRIExecuteAsync((aclmdlRI)graph, s->handle);
}

aclError cann_destroy_graph(const cann_stream *s, cann_handle graph) {
  return s->api->aclmdlRIDestroy((aclmdlRI)graph);
}

aclError cann_create_event(const cann_stream *s, cann_handle *event) {
  aclrtEvent made = NULL;
  aclError status = s->api->aclrtCreateEventWithFlag(&made, ACL_EVENT_EXTERNAL);
  *event = (cann_handle)made;
  return status;
}

aclError cann_destroy_event(const cann_stream *s, cann_handle event) {
  return s->api->aclrtDestroyEvent((aclrtEvent)event);
}

aclError cann_wait_event(const cann_stream *s, cann_handle event) {
  return s->api->aclrtStreamWaitEvent(s->handle, (aclrtEvent)event);
}

aclError cann_reset_event(const cann_stream *s, cann_handle event) {
  return s->api->aclrtResetEvent((aclrtEvent)event, s->handle);
}

aclError cann_record_update(const cann_stream *s, cann_handle event) {
  return s->api->aclrtRecordEvent((aclrtEvent)event, s->update_handle);
}

aclError cann_group_begin(const cann_stream *s) {
  return s->api->aclmdlRICaptureTaskGrpBegin(s->handle);
}

aclError cann_group_end(const cann_stream *s, cann_handle *group) {
  aclrtTaskGrp made = NULL;
  aclError status = s->api->aclmdlRICaptureTaskGrpEnd(s->handle, &made);
  *group = (cann_handle)made;
  return status;
}

aclError cann_update_begin(cann_stream *s, cann_handle group) {
  aclError status = s->api->aclmdlRICaptureTaskUpdateBegin(s->update_handle, (aclrtTaskGrp)group);
  s->updating = status == 0;
  return status;
}

aclError cann_update_end(cann_stream *s) {
  s->updating = false;
  return s->api->aclmdlRICaptureTaskUpdateEnd(s->update_handle);
}
