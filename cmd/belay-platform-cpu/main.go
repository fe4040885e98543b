// Command belay-platform-cpu is the CPU plugin, for programs that embed the
// host. The belay command carries its own copy.
package main

import (
	"github.com/belay-engine/belay/cpu"
	"github.com/belay-engine/belay/internal/buildinfo"
	"github.com/belay-engine/belay/plugin/server"
)

func main() { server.Main(cpu.New(buildinfo.Version())) }
