//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

import "cmp"

// Graph is captured work. It freezes addresses, shapes and every other argument,
// except those of the launches that [Stream.Updatable] marked. It lasts as long
// as its stream, and takes at least one of the device's streams itself.
type Graph struct {
	handle C.cann_handle
	tasks  []task
}

// task is a launch that a replay holds back until updated has been recorded.
type task struct {
	group, updated C.cann_handle
	launch         func()
}

// Capture records what enqueue launches, without running it. The workspace must
// be large enough already. The graph is of no use if the next wait fails.
func (s *Stream) Capture(enqueue func()) *Graph {
	g := &Graph{}
	s.graphs = append(s.graphs, g)
	s.lib.graphs.Add(1)
	if s.err == nil && s.c.update_handle == nil {
		s.ok("aclrtCreateStream", C.cann_create_update_stream(s.c))
	}
	if s.err == nil && s.ok("aclmdlRICaptureBegin", C.cann_capture_begin(s.c)) {
		s.capturing = g
		enqueue()
		s.capturing = nil
		s.ok("aclmdlRICaptureEnd", C.cann_capture_end(s.c, &g.handle))
	}
	return g
}

// Capturing reports whether the caller is within [Stream.Capture].
func (s *Stream) Capturing() bool { return s.capturing != nil }

// Updatable captures the one operator that launch enqueues. Each replay calls
// launch again, and runs the operator with those arguments.
func (s *Stream) Updatable(launch func()) {
	t := task{launch: launch}
	if s.err != nil || !s.ok("aclrtCreateEventWithFlag", C.cann_create_event(s.c, &t.updated)) {
		return
	}
	if s.ok("aclrtStreamWaitEvent", C.cann_wait_event(s.c, t.updated)) &&
		s.ok("aclrtResetEvent", C.cann_reset_event(s.c, t.updated)) &&
		s.ok("aclmdlRICaptureTaskGrpBegin", C.cann_group_begin(s.c)) {
		launch()
		s.ok("aclmdlRICaptureTaskGrpEnd", C.cann_group_end(s.c, &t.group))
	}
	s.capturing.tasks = append(s.capturing.tasks, t)
}

// Replay enqueues a graph, and then its updates on a second stream, so that the
// device runs one layer while the host updates the next. The last replay must
// have been waited for, or an update could reach it.
func (s *Stream) Replay(g *Graph) {
	if s.err != nil || !s.ok("aclmdlRIExecuteAsync", C.cann_replay(s.c, g.handle)) {
		return
	}
	for _, t := range g.tasks {
		if s.err == nil && s.ok("aclmdlRICaptureTaskUpdateBegin", C.cann_update_begin(s.c, t.group)) {
			t.launch()
			s.ok("aclmdlRICaptureTaskUpdateEnd", C.cann_update_end(s.c))
		}
		// Even after an error, or the replay would wait for ever.
		s.ok("aclrtRecordEvent", C.cann_record_update(s.c, t.updated))
	}
}

// destroyGraphs takes every step even if one fails, and returns the first error.
func (s *Stream) destroyGraphs() error {
	defer s.lib.graphs.Add(-int64(len(s.graphs)))
	err := s.lib.check("aclrtSynchronizeStream", C.cann_synchronize_update_stream(s.c))
	for _, g := range s.graphs {
		if g.handle != 0 {
			err = cmp.Or(err, s.lib.check("aclmdlRIDestroy", C.cann_destroy_graph(s.c, g.handle)))
		}
		for _, t := range g.tasks {
			err = cmp.Or(err, s.lib.check("aclrtDestroyEvent", C.cann_destroy_event(s.c, t.updated)))
		}
	}
	return cmp.Or(err, s.lib.check("aclrtDestroyStream", C.cann_destroy_update_stream(s.c)))
}
