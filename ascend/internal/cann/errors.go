//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

import (
	"errors"
	"fmt"
	"strings"
)

// Error is a failed call of CANN.
type Error struct {
	// Call is the function's name, and Code its result.
	Call string
	Code int
	// Text is CANN's own account on one line, if it gave one.
	Text string
}

// The codes that callers act on.
const (
	Unsupported  = C.ACL_ERROR_RT_FEATURE_NOT_SUPPORT
	OutOfStreams = C.ACL_ERROR_RT_NO_STREAM_RESOURCE
)

// HasCode reports whether err is or wraps an [Error] with that code.
func HasCode(err error, code int) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Code == code
}

// Error returns one line with the call, the code, CANN's text and a remedy.
func (e *Error) Error() string {
	text := ""
	if e.Text != "" {
		text = " (" + e.Text + ")"
	}
	return fmt.Sprintf("%s failed with code %d%s; %s", e.Call, e.Code, text, e.remedy())
}

func (e *Error) remedy() string {
	const setEnv = "source CANN's set_env.sh before starting Belay"
	switch e.Call {
	case "aclsysGetVersionStr":
		return setEnv
	case "aclInit", "aclrtGetSocName", "aclrtGetDeviceCount", "aclrtSetDevice":
		return "check that `npu-smi info` lists the card, and that ASCEND_RT_VISIBLE_DEVICES includes it"
	case "HcclGetRootInfo", "HcclCommInitRootInfo":
		return "check that the cards are free and linked (`npu-smi info -t topo`), and name an interface that is up in HCCL_SOCKET_IFNAME; " +
			"if another program uses these cards, set HCCL_HOST_SOCKET_PORT_RANGE and HCCL_NPU_SOCKET_PORT_RANGE to auto"
	case "aclrtMallocHost":
		return "free some of the host's memory, or lower --max-num-seqs"
	}
	switch e.Code {
	case C.ACL_ERROR_RT_MEMORY_ALLOCATION:
		return "the device is out of memory: lower --gpu-memory-utilization or --max-num-batched-tokens, " +
			"or stop other programs on the card"
	case Unsupported:
		return "upgrade the NPU driver; graphs need 25.0.RC1 or later"
	case OutOfStreams:
		return "the device is out of streams: stop other programs on the card"
	case 561003:
		return "install CANN's operator package for this chip"
	case 561107:
		return setEnv
	case 161002, 561001, 561002:
		return "this CANN release refuses the operator's arguments: report it with the model, the chip and the release"
	}
	if e.Code/1000 == 507 {
		return "the device or its driver failed: check `npu-smi info` and the logs in ~/ascend/log"
	}
	return "run again with ASCEND_GLOBAL_LOG_LEVEL=1, and read the logs in ~/ascend/log"
}

// check turns the status of the call just made into an error.
func (l *Library) check(call string, status C.aclError) error {
	if status == 0 {
		return nil
	}
	return l.failure(call, status)
}

func (l *Library) failure(call string, status C.aclError) error {
	text := C.GoString(C.cann_error_text(l.api))
	return &Error{Call: call, Code: int(status), Text: strings.Join(strings.Fields(text), " ")}
}
