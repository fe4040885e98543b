package machine

import (
	"os"
	"runtime"
)

// Probe returns this machine as it stands.
func Probe() Machine { return Linux(os.DirFS("/"), runtime.NumCPU()) }
