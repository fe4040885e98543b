package server

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
)

// profileEnv is the environment variable that names a folder for pprof profiles
// of a plugin's whole life. They are plugin-PID.cpu.pprof and
// plugin-PID.heap.pprof, and are complete after a clean shutdown.
const profileEnv = "BELAY_PLUGIN_PROFILE"

// profiled calls serve, under the profiler if profileEnv asks for it.
func profiled(serve func() error) error {
	dir := os.Getenv(profileEnv)
	if dir == "" {
		return serve()
	}
	prefix := filepath.Join(dir, fmt.Sprintf("plugin-%d", os.Getpid()))
	cpu, cpuErr := os.Create(prefix + ".cpu.pprof")
	heap, heapErr := os.Create(prefix + ".heap.pprof")
	if err := cmp.Or(cpuErr, heapErr); err != nil {
		return fmt.Errorf("%s: %w", profileEnv, err)
	}
	if err := pprof.StartCPUProfile(cpu); err != nil {
		return fmt.Errorf("%s: %w", profileEnv, err)
	}
	err := serve()
	pprof.StopCPUProfile()
	runtime.GC() // The heap profile is as of the last collection.
	return errors.Join(err, cpu.Close(), pprof.WriteHeapProfile(heap), heap.Close())
}
