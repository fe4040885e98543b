package machine

import (
	"math"
	"runtime"

	"golang.org/x/sys/unix"
)

// Probe returns this machine as it stands. macOS keeps little memory free, and
// compresses other programs' on demand, so three quarters count as available.
func Probe() Machine {
	model, _ := unix.Sysctl("machdep.cpu.brand_string")
	memory, _ := unix.SysctlUint64("hw.memsize")
	return Machine{
		Model: model, Cores: runtime.NumCPU(), Quota: math.Inf(1),
		Memory: int64(memory), Available: int64(memory / 4 * 3),
	}
}
