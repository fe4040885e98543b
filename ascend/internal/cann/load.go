//go:build linux && cgo

// Package cann binds Huawei's CANN libraries, which it loads at run time.
//
// CANN keeps the current device and the last error's text per thread, so a
// goroutine must stay locked to its thread while it uses a [Library].
package cann

/*
#cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "binding.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"
)

// The oldest release whose operators do all that Belay asks.
const (
	MinMajor = 8
	MinMinor = 5
)

// ErrNotFound is the error of [Load] if none of the roots has a CANN runtime.
var ErrNotFound = errors.New("CANN was not found")

// Library is a loaded CANN installation. It stays loaded until the process ends.
type Library struct {
	// Root is the installation's folder.
	Root string
	// Simulated says that the libraries are Belay's stand-in.
	Simulated bool

	api  *C.cann_api
	hccl func() (*C.hccl_api, error)

	// graphs counts those of all streams.
	graphs atomic.Int64

	mu sync.Mutex
	// users counts the calls of Init that Finalize has not undone.
	users     int
	abandoned bool
}

// Roots returns the folders where CANN may be installed, in order of preference.
func Roots() []string {
	roots := []string{"/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"}
	if home := os.Getenv("ASCEND_HOME_PATH"); home != "" {
		return append([]string{home}, roots...)
	}
	return roots
}

// Load loads the first of roots that has a CANN runtime. If that installation
// is broken it tries no other, as part of it may be in the process already.
func Load(roots []string) (*Library, error) {
	var tried []string
	for _, root := range roots {
		dir := filepath.Join(root, "lib64")
		runtimeLibs := firstPresent(dir, []string{"libacl_rt.so"}, []string{"libascendcl.so"})
		if runtimeLibs != nil {
			return load(root, dir, runtimeLibs)
		}
		tried = append(tried, dir)
	}
	return nil, fmt.Errorf("%w: there is no libacl_rt.so or libascendcl.so in %s; "+
		"install CANN %d.%d or later and source its set_env.sh, or set ASCEND_HOME_PATH to its folder",
		ErrNotFound, strings.Join(tried, ", "), MinMajor, MinMinor)
}

func load(root, dir string, runtimeLibs []string) (*Library, error) {
	const baseLib, mathLib = "libnnopbase.so", "libopapi_math.so"
	// The split operator libraries and the combined one must not share a process.
	operatorLibs := firstPresent(dir,
		[]string{mathLib, "libopapi_nn.so", "libopapi_transformer.so"}, []string{"libopapi.so"})
	if operatorLibs == nil {
		return nil, fmt.Errorf("%s has neither libopapi_{math,nn,transformer}.so nor libopapi.so; "+
			"install CANN's operator package for this chip", dir)
	}
	if err := keepSignals(); err != nil {
		return nil, err
	}

	var api C.cann_api
	var simulated C.bool
	for _, name := range slices.Concat(runtimeLibs, []string{baseLib}, operatorLibs) {
		// In early CANN 8.5 the other operator libraries call the math library
		// without a link to it, so it and those below it must be global.
		global := C.bool(name == mathLib || !slices.Contains(operatorLibs, name))
		if err := loadLibrary(root, name, func(path *C.char) *C.char { return C.cann_load(&api, path, global, &simulated) }); err != nil {
			return nil, err
		}
	}
	if name := C.cann_missing(&api); name != nil {
		return nil, lacks(dir, name)
	}
	// Streams in C memory point at the table, so it must be there too.
	l := &Library{Root: root, Simulated: bool(simulated), api: (*C.cann_api)(C.malloc(C.sizeof_cann_api))}
	*l.api, l.hccl = api, sync.OnceValues(l.loadHCCL)
	return l, nil
}

// keepSignals stops CANN from installing signal handlers as it loads, unless the
// user has asked for them. They would run on a goroutine's small stack, and turn
// a recoverable panic or a SIGTERM into a crash.
func keepSignals() error {
	const variable = "ASCEND_COREDUMP_SIGNAL"
	if os.Getenv(variable) != "" {
		return nil
	}
	return os.Setenv(variable, "none")
}

// loadLibrary calls open, which returns dlopen's reason or nil, for the named library.
func loadLibrary(root, name string, open func(path *C.char) *C.char) error {
	runtime.LockOSThread() // dlopen's reason is per thread.
	defer runtime.UnlockOSThread()
	path := filepath.Join(root, "lib64", name)
	cPath := C.CString(path)
	defer C.free(unsafe.Pointer(cPath))
	if reason := open(cPath); reason != nil {
		return fmt.Errorf("cannot load %s: %s; check that the NPU driver is installed, and source %s first",
			path, strings.TrimPrefix(C.GoString(reason), path+": "), filepath.Join(root, "set_env.sh"))
	}
	return nil
}

func lacks(dir string, function *C.char) error {
	return fmt.Errorf("the libraries in %s lack %s; install CANN %d.%d or later with its operator package",
		dir, C.GoString(function), MinMajor, MinMinor)
}

// firstPresent returns the first set whose files are all in dir, or nil.
func firstPresent(dir string, sets ...[]string) []string {
	missing := func(name string) bool {
		_, err := os.Stat(filepath.Join(dir, name))
		return err != nil
	}
	for _, set := range sets {
		if !slices.ContainsFunc(set, missing) {
			return set
		}
	}
	return nil
}
