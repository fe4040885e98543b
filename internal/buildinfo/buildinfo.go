// Package buildinfo tells the commands which version they are.
package buildinfo

import "runtime/debug"

// version is set by the linker in builds made with make.
var version string

// Version returns the linker's version, else the module's, else "devel".
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
